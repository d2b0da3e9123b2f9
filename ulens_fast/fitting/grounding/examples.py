"""From a model's answer to the examples that a grounding learns from."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core.declines import gives_no_value, says_there_is_no_answer
from ...core.flags import WRAPPING_TAGS
from ...core.probe import log_entropy, with_the_next
from ...core.reading import Floats
from ...core.spans import Span, steps_of
from ...core.trace import Trace
from .corpus import Key, Question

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
