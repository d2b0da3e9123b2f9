"""What every engine's lens has."""

from __future__ import annotations

import abc
from typing import TypeVar

from .grounding import Grounding
from .rule import Rule
from .space import Space

_Lens = TypeVar("_Lens", bound="BaseLens")


class BaseLens(abc.ABC):
    """As a context manager, it detaches on exit."""

    _rule: Rule

    @property
    def space(self) -> Space:
        """The space that is scored."""
        return self._rule.space

    @property
    def grounding(self) -> Grounding | None:
        """The one that gives `ungrounded`, if any does."""
        return self._rule.grounding

    @property
    def think_end(self) -> list[int] | None:
        """The marker's usual token ids, or None if neither the caller nor the tokenizer has one."""
        marker = self._rule.thinking.marker
        return None if marker is None else list(marker.ids)

    @abc.abstractmethod
    def detach(self) -> None:
        """Leaves the model as it was found."""

    def __enter__(self: _Lens) -> _Lens:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()
