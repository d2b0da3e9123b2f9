"""What an evaluation needs from an engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ...core.grounding import Grounding
from ...core.reading import Floats
from ...core.space import Space
from ...core.trace import Trace
from ...files.tensors import digest
from ...models.chat import Message
from ..run_folder import Key

Chats = Mapping[str, Sequence[Message]]  # by the question's id


@dataclass(frozen=True)
class Outcome:
    """What came of asking one question with one seed."""

    key: Key
    trace: Trace
    response: str  # the text after any thinking
    state: Floats | None  # [D], the one that the score read; a server does not give it
    prompt_tokens: int | None  # None if a server does not say
    seconds: float


@dataclass(frozen=True)
class Refusal:
    """A question that a server would not take, though it takes others."""

    key: Key
    reason: str


class Engine(Protocol):
    """It is made for a set of chats, and refuses there and then any that it knows it cannot ask."""

    @property
    def space(self) -> Space:
        """The space that it scores through."""

    @property
    def grounding(self) -> Grounding | None:
        """The one that it reads, if that is at hand."""

    @property
    def identity(self) -> dict[str, Any]:
        """Whatever else decides its answers, as JSON values. A run resumes only under the same."""

    def answer(
        self, keys: Sequence[Key], on_tokens: Callable[[int], object]
    ) -> Iterator[Outcome | Refusal]:
        """Yields the outcomes in any order, and tells `on_tokens` how many it has generated."""

    def close(self) -> None:
        """Lets go of the model."""


def seed_of(key: Key) -> int:
    """For an engine that takes a number, so that no two answers share their random draws."""
    return int(digest(key, {})[:7], 16)
