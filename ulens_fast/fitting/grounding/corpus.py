"""The questions that a grounding learns from. Their right answers follow from how they are made."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...files.text import read_yaml
from ...models.messages import Message
from ..corpus import DATA

FOLDER = DATA / "grounding"

Key = tuple[str, ...]  # a right answer holds one of these; there is none if the text does not say


@dataclass(frozen=True)
class Question:
    """One prompt, with what a right answer to it holds.

    Attributes:
        text: Names the text that it is about. Cross-validation keeps a text's questions together.
        chat: The prompt.
        key: That of a single question, a list of one for each sentence, or a mapping of one for
            each JSON field.
    """

    text: str
    chat: list[Message]
    key: Key | list[Key] | dict[str, Key]


class _Text(NamedTuple):
    name: str
    text: str
    keys: dict[str, Key]  # by question, or by field
    tool: str


@dataclass(frozen=True)
class Frame:
    """One way of asking. frames.yaml explains the fields."""

    asks: str
    texts: Sequence[float]
    tokens: int
    user: str
    system: str = ""
    examples: Sequence[Sequence[str]] = ()
    sources: Sequence[int] = (1,)
    questions: int | None = None
    batch: int = 1

    def batches(self) -> Iterator[list[Question]]:
        """Yields the questions that are asked together."""
        by_sources = self._by_sources()
        while together := list(itertools.islice(by_sources, self.batch)):
            yield list(itertools.chain(*together))

    def _by_sources(self) -> Iterator[list[Question]]:
        texts = _texts(self.asks)
        first, last = (round(share * len(texts)) for share in self.texts)
        waiting, sizes = iter(texts[first:last]), itertools.cycle(self.sources)
        while together := list(itertools.islice(waiting, next(sizes))):
            numbered = (f"Document {n}: {one.text}" for n, one in enumerate(together, 1))
            sources = "\n\n".join(numbered) if len(together) > 1 else together[0].text
            yield [
                Question(text.name, self._chat(sources, question), key)
                for text in together
                for question, key in self._asked(text)
            ]

    def _asked(self, text: _Text) -> Iterator[tuple[str, Key | list[Key] | dict[str, Key]]]:
        draws = random.Random(text.name + self.user)
        names = draws.sample(list(text.keys), len(text.keys))[: self.questions]
        if self.asks == "record":
            yield ", ".join(names), text.keys
        elif self.asks == "call":
            yield f"{text.tool}({', '.join(names)})", text.keys
        elif self.asks == "several":
            for first, second in zip(names[::2], names[1::2], strict=False):
                yield f"1. {first}\n2. {second}", [text.keys[first], text.keys[second]]
        else:
            yield from ((name, text.keys[name]) for name in names)

    def _chat(self, sources: str, question: str) -> list[Message]:
        chat = [{"role": "system", "content": self.system.format(sources=sources)}]
        for text, asked, answer in self.examples:
            chat.append({"role": "user", "content": self.user.format(sources=text, question=asked)})
            chat.append({"role": "assistant", "content": answer})
        chat.append(
            {"role": "user", "content": self.user.format(sources=sources, question=question)}
        )
        return chat if self.system else chat[1:]


def frames(rule: str) -> list[Frame]:
    """Those for the answers of one readout rule."""
    return [Frame(**fields) for fields in read_yaml(FOLDER / "frames.yaml")[rule]]


def _texts(asks: str) -> list[_Text]:
    """Those that can be asked about in this way, in a fixed random order."""
    files = ["records"] if asks in ("record", "call") else ["articles", "notes"]
    texts = [
        _text(f"{file} {number}", entry)
        for file in files
        for number, entry in enumerate(read_yaml(FOLDER / f"{file}.yaml", only_text=True))
        if ("tool" in entry) == (asks == "call")
    ]
    random.Random(0).shuffle(texts)
    return texts


def _text(name: str, entry: Mapping[str, Any]) -> _Text:
    keys = {
        question: tuple(filter(None, key.split(" | ")))
        for question, key in (entry.get("asks") or entry["fields"]).items()
    }
    return _Text(name, entry["text"], keys, entry.get("tool", ""))
