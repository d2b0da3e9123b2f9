"""How much doubt each token shows, and which spans a view lists."""

from __future__ import annotations

import bisect
import heapq
from typing import NamedTuple

import regex

from ..core.spans import Located, Span, located_spans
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
        """A token with no text, being part of a character, passes its on."""
        shade = min(max((doubt - FAINT) / (FULL - FAINT), 0), 1)
        goes_on = not self._last or _ONE_WORD.fullmatch(self._last + text[:1])
        self._shade, self._last = max(shade, self._shade if goes_on else 0), text[-1:]
        return self._shade


class Listed(NamedTuple):
    """A span as a list shows it, and its most doubtful step."""

    doubt: float
    label: str
    step: int


def most_doubtful(trace: Trace, by: str | None = None) -> list[Listed]:
    """Of the spans that are shaded at all. By default, their form suits the answer."""
    if trace.tokens is None:
        return []
    shaded = _shaded(located_spans(trace, by) if by else _parts(trace))
    worst = heapq.nlargest(_LISTED, shaded, lambda part: part[0].doubt)
    return [Listed(span.doubt, _label(span), step) for span, step in worst]


def _parts(trace: Trace) -> Located:
    """Any JSON values and the sentences around them, or the words of a lone sentence."""
    values, sentences = located_spans(trace, "json"), located_spans(trace, "sentence")
    if not values and len(sentences) == 1:
        return _shaded(located_spans(trace, "word")) or sentences
    starts, ends = [value.start for value, _ in values], [value.end for value, _ in values]
    return values + [
        (sentence, step)
        for sentence, step in sentences
        if bisect.bisect(ends, sentence.start) >= bisect.bisect_left(starts, sentence.end)
        and not sentence.text.startswith("```")
    ]


def _shaded(parts: Located) -> Located:
    return [(span, step) for span, step in parts if span.doubt > FAINT]


def _label(span: Span) -> str:
    key = ".".join(map(str, span.path)) + ": " if span.path else ""
    label = " ".join((key + span.text).split())
    return label if len(label) <= _LONGEST_TEXT else label[: _LONGEST_TEXT - 3] + "..."
