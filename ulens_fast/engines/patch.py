"""Wrapping a method on one object, in a way that can be undone and is never copied, or on a class."""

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

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self._original = getattr(owner, name)
        self._was_own = name in vars(owner)
        self.active = True
        functools.update_wrapper(self, self._original, updated=())
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active:
            return self._wrapper(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)

    def remove(self) -> None:
        """If other code has wrapped this patch since, it stays there and passes calls through."""
        self.active = False
        if vars(self._owner).get(self._name) is self:
            if self._was_own:
                vars(self._owner)[self._name] = self._original
            else:
                del vars(self._owner)[self._name]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copied or pickled model gets its own plain method, and so is not attached."""
        if self._was_own:
            return operator.getitem, ([self._original], 0)
        return getattr, (self._owner, self._name)


def wrap_class(owner: type, name: str) -> Callable[[Method], None]:
    """A decorator that does as `Patch` does for every instance of a class, and for good."""

    def install(wrapper: Method) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, method)

    return install
