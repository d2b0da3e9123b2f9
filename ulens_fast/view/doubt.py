"""How much doubt each token shows, and which spans a view lists."""

from __future__ import annotations

import heapq
import math
from typing import NamedTuple

import regex

from ..core.spans import Span
from ..core.trace import Trace

# In nats, and the same for every answer, so that a sure one stays pale.
FAINT, FULL = 0.75, 3.75
_LISTED, _LONGEST_TEXT = 4, 160
_ONE_WORD = regex.compile(r"\w\B\w", regex.WORD)


class Shading:
    """Gives each token in turn its shade, from 0 to 1.

    The rest of a word is near-certain once its start is chosen, so it keeps the start's shade.
    """

    def __init__(self) -> None:
        self._shade, self._last = 0.0, ""

    def next(self, text: str, doubt: float) -> float:
        """NaN is full doubt. A token with no text, being part of a character, passes its on."""
        shade = 1 if math.isnan(doubt) else min(max((doubt - FAINT) / (FULL - FAINT), 0), 1)
        goes_on = not self._last or _ONE_WORD.fullmatch(self._last + text[:1])
        self._shade, self._last = max(shade, self._shade if goes_on else 0), text[-1:]
        return self._shade


class Listed(NamedTuple):
    """A span, and what a list calls it."""

    span: Span
    label: str


def most_doubtful(trace: Trace, by: str | None = None) -> list[Listed]:
    """Of those that are shaded at all: JSON values, or else sentences, or one sentence's words."""
    if trace.tokens is None:
        return []
    spans = trace.spans(by or "json")
    if not (by or spans) and len(spans := trace.spans("sentence")) < 2:
        spans = trace.spans("word")
    shaded = (span for span in spans if span.doubt > FAINT)
    return [Listed(s, _label(s)) for s in heapq.nlargest(_LISTED, shaded, lambda s: s.doubt)]


def _label(span: Span) -> str:
    key = ".".join(map(str, span.path)) + ": " if span.path else ""
    label = " ".join((key + span.text).split())
    return label if len(label) <= _LONGEST_TEXT else label[: _LONGEST_TEXT - 3] + "..."
