"""Wrapping a method on a class, or on one object in a way that is undone and never copied."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


class Patch:
    """Makes `owner.name(...)` call `wrapper(original, ...)`.

    This is used instead of a module hook because compiled code checks for a replaced `forward`,
    and recompiles, but does not notice a hook that was added later.
    """

    def __init__(
        self, owner: Any, name: str, wrapper: Callable[..., Any], inside: bool = False
    ) -> None:
        """With `inside`, it goes beneath the patches that are there already."""
        self._owner, self._name, self._wrapper = owner, name, wrapper
        above = self._chain()[-1:] if inside else []
        self._original: Any = above[0]._original if above else getattr(owner, name)
        self._was_own: bool = above[0]._was_own if above else name in vars(owner)
        self.active = True
        functools.update_wrapper(self, self._original, updated=())
        if above:
            above[0]._call_next(self, True)
        else:
            vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active:
            return self._wrapper(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)

    def remove(self) -> None:
        """If other code has wrapped this patch since, it stays there and passes calls through."""
        self.active = False
        chain = self._chain()
        if self not in chain:
            return
        if place := chain.index(self):
            chain[place - 1]._call_next(self._original, self._was_own)
        elif self._was_own:
            vars(self._owner)[self._name] = self._original
        else:
            del vars(self._owner)[self._name]

    def _chain(self) -> list[Patch]:
        """The patches that a call meets first, outermost first."""
        chain, method = [], vars(self._owner).get(self._name)
        while isinstance(method, Patch):
            chain.append(method)
            method = method._original
        return chain

    def _call_next(self, original: Any, was_own: bool) -> None:
        self._original = self.__wrapped__ = original
        self._was_own = was_own

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copied or pickled model gets its own plain method, and so is not attached."""
        if self._was_own:
            return operator.getitem, ([self._original], 0)
        return getattr, (self._owner, self._name)


def patch_block(block: Any, forward: Method, inside: bool = False) -> list[Patch]:
    return [
        Patch(block, "forward", forward, inside),
        Patch(block, "_replicate_for_data_parallel", _unpatched_replica),
    ]


def _unpatched_replica(replicate: Callable[[], Any]) -> Any:
    """A `DataParallel` replica copies the block's attributes, and must run its own weights."""
    replica = replicate()
    for name in ("forward", "_replicate_for_data_parallel"):
        vars(replica).pop(name, None)
    return replica


def wrap_class(owner: type, name: str) -> Callable[[Method], None]:
    """A decorator that does as `Patch` does for every instance of a class, and for good."""

    def install(wrapper: Method) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, method)

    return install
