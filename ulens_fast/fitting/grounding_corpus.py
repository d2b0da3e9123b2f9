"""The questions that a grounding learns from, and the examples that a model's answers give."""

from __future__ import annotations

import itertools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..core.flags import WRAPPING_TAGS
from ..core.grounding import gives_no_value, log_entropy, says_there_is_no_answer, with_the_next
from ..core.reading import Floats
from ..core.spans import steps_of
from ..core.trace import Span, Trace
from ..files.text import read_yaml
from ..models.chat import Message
from .corpus import DATA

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


_STEM = 4  # characters; a key of so many also matches a longer word, as "fjord" does "fjords"
_DENIAL = re.compile(r"(?i)\b(no|not|never|neither|nobody)\b|n['\u2019]t\b")
_YES_OR_NO = (("yes",), ("no",))


class Example(NamedTuple):
    """A whole answer, or one of its sentences or values.

    Attributes:
        text: As in `Question`.
        kind: "answer", "sentence" or "value".
        stated: Whether the sources hold an answer.
        wrong: None if it only declines, or if it cannot be told.
        entropy: Its `log_entropy`.
        states: [3, D], of unit length before pooling: their mean, the last and the first.
    """

    text: str
    kind: str
    stated: bool
    wrong: bool | None
    entropy: float
    states: Floats


def examples_in(question: Question, trace: Trace, response: str, states: Floats) -> list[Example]:
    """`response` is the text after any thinking, and `states` [T, D] has every step's."""
    if trace.flags or trace.has_nan:
        return []
    units = states / np.linalg.norm(states, axis=1, keepdims=True)
    examples = []
    for kind, steps, said, key in _parts(question, trace, response):
        read, entropy = units[with_the_next(steps)], log_entropy(trace.entropy[steps])
        pooled, wrong = np.stack([read.mean(0), read[-1], read[0]]), is_wrong(said, key)
        examples.append(Example(question.text, kind, bool(key), wrong, entropy, pooled))
    return [example for example in examples if np.isfinite(example.states).all()]


def is_wrong(said: str, key: Key) -> bool | None:
    """Whether `said` misses the key, or answers where there is none. None leaves it out."""
    if gives_no_value(said):
        return None
    if says_there_is_no_answer(said):
        return None if key else False
    words = _words(WRAPPING_TAGS.sub("", said))
    if not key and _DENIAL.search(said):  # it may be correcting the question
        return None
    if key in _YES_OR_NO:
        first = tuple(words.split()[:1])
        return first != key if first in _YES_OR_NO else None
    stems = [_words(one).rstrip() if len(one) >= _STEM else _words(one) for one in key]
    return not any(stem in words for stem in stems)


def _words(text: str) -> str:
    """In lower case, each between spaces."""
    words = re.findall(r"\w+", text.lower().replace(",", ""))
    return f" {' '.join(words)} "


def _parts(
    question: Question, trace: Trace, response: str
) -> Iterator[tuple[str, slice, str, Key]]:
    """The kind, the steps, the text and the key of each part that has a key."""
    if isinstance(keys := question.key, tuple):
        yield "answer", slice(0, len(trace)), response, keys
    elif isinstance(keys, list):
        if len(sentences := trace.spans("sentence")) == len(keys):
            for sentence, key in zip(sentences, keys, strict=True):
                yield "sentence", _steps(trace, sentence), sentence.text, key
    else:
        for value in trace.spans("json"):
            if value.path and (field := str(value.path[-1])) in keys:
                yield "value", _steps(trace, value), value.text, keys[field]


def _steps(trace: Trace, span: Span) -> slice:
    return steps_of(trace.tokens or [], [(span.start, span.end)])[0]
