"""Wrapping a method on one object, in a way that is undone and never copied."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Method = Callable[..., Any]
Slot = TypeVar("Slot")


class Patch:
    """Makes `owner.name(...)` call `wrapper(original, ...)`.

    This is used instead of a module hook because compiled code checks for a replaced `forward`,
    and recompiles, but does not notice a hook that was added later.
    """

    def __init__(self, owner: object, name: str, wrapper: Method, inside: bool = False) -> None:
        """With `inside`, it goes beneath the patches that are there already."""
        require_attributes(owner, name)
        self._owner, self._name, self._wrapper = owner, name, wrapper
        chain = self._chain()
        above = chain[-1] if inside and chain else None
        self._original: Method = above._original if above else getattr(owner, name)
        self._was_own: bool = above._was_own if above else name in vars(owner)
        self.active = True
        functools.update_wrapper(self, self._original, updated=())
        if above:
            above._call_next(self, True)
        else:
            vars(owner)[name] = self

    def __call__(self, *args: object, **kwargs: object) -> object:
        """Goes through the wrapper, until the patch is removed."""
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

    def _call_next(self, original: Method, was_own: bool) -> None:
        self._original = self.__wrapped__ = original
        self._was_own = was_own

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """A copied or pickled model gets its own plain method, and so is not attached."""
        if self._was_own:
            return operator.getitem, ([self._original], 0)
        return getattr, (self._owner, self._name)


class Patches:
    """Patches that go together, once they are closed and every call that began under them ends."""

    def __init__(self) -> None:
        self.open = True
        self._calls, self._lock, self._undo = 0, threading.RLock(), contextlib.ExitStack()

    def add(self, *patches: Patch) -> None:
        """They are removed in the reverse order."""
        for patch in patches:
            self._undo.callback(patch.remove)

    def on_removal(self, callback: Callable[[], object]) -> None:
        """Has `callback` run when the patches go."""
        self._undo.callback(callback)

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """Keeps the patches in place for one call. Its value is False if they were closed first."""
        with self._lock:
            if began := self.open:
                self._calls += 1
        try:
            yield began
        finally:
            with self._lock:
                if began:
                    self._calls -= 1
                self._remove_if_unused()

    def close(self) -> None:
        """Returns at once, though a running call may keep the patches for a while."""
        with self._lock:
            self.open = False
            self._remove_if_unused()

    def _remove_if_unused(self) -> None:
        if not self.open and not self._calls:
            self._undo.close()


def require_attributes(owner: object, *names: str) -> None:
    """Refuses a release of another library that lacks a private part which this package uses."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        kind = owner if isinstance(owner, type) else type(owner)
        raise NotImplementedError(
            f"ulens_fast relies on {kind.__name__}.{missing[0]}, which the installed release of "
            f"{kind.__module__.partition('.')[0]} does not have. Install a release that "
            "docs/contributing.md lists as tested, or upgrade ulens_fast."
        )


def patch_block(block: object, forward: Method, inside: bool = False) -> list[Patch]:
    """Wraps a decoder block's `forward`, and keeps the wrapper off its replicas."""
    return [
        Patch(block, "forward", forward, inside),
        Patch(block, "_replicate_for_data_parallel", _unpatched_replica),
    ]


def _unpatched_replica(replicate: Callable[[], object]) -> object:
    """A `DataParallel` replica copies the block's attributes, and must run its own weights."""
    replica = replicate()
    for name in ("forward", "_replicate_for_data_parallel"):
        vars(replica).pop(name, None)
    return replica


class PerThread(threading.local, Generic[Slot]):
    """Each thread sees a `slot` of its own, which `make` gives it on first use.

    The slot is a plain object because compiled code loses assignments to a thread-local.
    """

    def __init__(self, make: Callable[[], Slot]) -> None:
        self.slot = make()
