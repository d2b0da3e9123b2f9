"""The parts of a server that a plugin wraps. Each plugin lists them in one table."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

# Calls the wrapped function with the arguments that it was given, but for any that are named.
Proceed = Callable[..., object]


class Part(NamedTuple):
    """A function or method of another library.

    Attributes:
        path: Such as "package.module:Class.method".
        takes: The names of those of its arguments that the wrapper is given, in that order.
    """

    path: str
    takes: tuple[str, ...] = ()

    def fault(self) -> str | None:
        """How the installed release differs from what is listed, if it does."""
        try:
            parameters = inspect.signature(pkgutil.resolve_name(self.path)).parameters
        except (ImportError, AttributeError):
            return f"it has no {self.path}"
        missing = [name for name in self.takes if name not in parameters]
        return f"its {self.path} has no argument {missing[0]}" if missing else None

    def wrap(self, wrapper: Callable[..., object], instance: object = None) -> None:
        """Makes each call go to `wrapper(proceed, *taken)`: on one `instance`, or else on all."""
        owner, name = self._place(instance)
        setattr(owner, name, self._wrapped(getattr(owner, name), wrapper))

    def hook(self, wrapper: Callable[..., object]) -> Callable[..., object]:
        """As `wrap`, for a server's own registry, which calls `hook(original, *arguments)`."""
        wrapped = functools.cache(lambda original: self._wrapped(original, wrapper))
        return lambda original, /, *args, **kwargs: wrapped(original)(*args, **kwargs)

    @contextlib.contextmanager
    def wrapping(self, wrapper: Callable[..., object]) -> Iterator[None]:
        """Does as `wrap` does for all calls, until the block ends."""
        original = pkgutil.resolve_name(self.path)
        self.wrap(wrapper)
        try:
            yield
        finally:
            setattr(*self._place(None), original)

    def replace(self, function: Callable[..., object], instance: object = None) -> None:
        """Puts `function` in its place, where a call is too frequent to pay for `wrap`.

        Raises:
            SelfCheckError: Unless it has the part's own arguments, by name and in their order.
        """
        theirs, ours = _arguments_of(pkgutil.resolve_name(self.path)), _arguments_of(function)
        if theirs != ours:
            raise SelfCheckError(f"its {self.path} takes {theirs}, and not {ours}")
        owner, name = self._place(instance)
        setattr(owner, name, functools.wraps(getattr(owner, name))(function))

    def _wrapped(
        self, original: Callable[..., object], wrapper: Callable[..., object]
    ) -> Callable[..., object]:
        signature = inspect.signature(original)
        getters = [_getter(signature, taken) for taken in self.takes]

        @functools.wraps(original)
        def wrapped(*args: object, **kwargs: object) -> object:
            def proceed(**changed: object) -> object:
                if not changed:
                    return original(*args, **kwargs)
                bound = signature.bind(*args, **kwargs)
                bound.arguments.update(changed)
                return original(*bound.args, **bound.kwargs)

            if not getters:
                return wrapper(proceed)
            return wrapper(proceed, *[get(args, kwargs) for get in getters])

        return wrapped

    def _place(self, instance: object) -> tuple[object, str]:
        owner_path, _, name = self.path.replace(":", ".").rpartition(".")
        return pkgutil.resolve_name(owner_path) if instance is None else instance, name


class SelfCheckError(Exception):
    """A reading that a plugin made at start-up is not what it must be."""


def require_parts(parts: Iterable[Part], release: str) -> None:
    """Refuses a `release`, such as "vLLM 0.40.0", by the name of each part that differs."""
    if faults := list(filter(None, map(Part.fault, parts))):
        raise _refusal(release, "; ".join(faults))


@contextlib.contextmanager
def checking(what: str, release: str) -> Iterator[None]:
    """Refuses a `release` if a self-check fails in the block, or if something is not as it was."""
    try:
        yield
    except (SelfCheckError, AttributeError, ImportError, TypeError) as error:
        raise _refusal(release, f"in the check of {what}, {error}") from error


def _refusal(release: str, fault: str) -> NotImplementedError:
    return NotImplementedError(
        f"ulens_fast cannot serve with {release}: {fault}. Upgrade ulens_fast, or install a "
        "release that docs/engines.md lists as tested."
    )


def _arguments_of(function: Callable[..., object]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name != "self"]


def _getter(
    signature: inspect.Signature, name: str
) -> Callable[[tuple[object, ...], dict[str, object]], object]:
    """Finds one argument of a call, in far less time than `Signature.bind` takes."""
    parameter, place = signature.parameters[name], list(signature.parameters).index(name)
    may_be_positional = parameter.kind is not parameter.KEYWORD_ONLY

    def get(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if may_be_positional and place < len(args):
            return args[place]
        return kwargs.get(name, parameter.default)

    return get
