"""What every view of a trace shares: safe text, colours, captions and each token's doubt."""

from __future__ import annotations

import bisect
import heapq
import re
from typing import NamedTuple

import regex

from ..core.flags import FLAGS
from ..core.spans import Located, Span, located_spans
from ..core.trace import Trace

# Chosen to stay apart under the three kinds of dichromacy, on white and on black. The first four
# are the farthest apart. Beyond eight, they repeat with another line style.
COLOURS = ("#0078f0", "#c38700", "#c32d4b", "#785a96", "#e1784b", "#9687e1", "#b487a5", "#a54b00")
# In nats, and the same for every answer, so that a sure one stays pale.
FAINT, FULL = 0.75, 3.75
_LISTED, _LONGEST_TEXT = 4, 160
_ONE_WORD = regex.compile(r"\w\B\w", regex.WORD)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters, which a terminal would obey, are spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def answer_shares(trace: Trace) -> dict[str, float]:
    """At the readout if the model thought, since those at the prompt's end say little."""
    if trace.readout_at == "think_end":
        return trace.readout_shares
    return dict(zip(trace.names, trace.shares.mean(0).tolist(), strict=True))


def standing_line(trace: Trace) -> str:
    """The percentile, and after a thinking the kind of doubt. A view opens with it."""
    if trace.percentile is None or trace.kinds is None:
        if trace.flags or trace.has_nan:
            return "No percentile, since the score does not describe this answer."
        return "No percentile without a reference; `ulens-fast fit --reference` makes one."
    line = f"As a whole, more doubtful than {trace.percentile:.0%} of this model's usual answers."
    if (kind := trace.dominant) is not None:
        return f"{line} Kind of doubt: {kind}, {trace.kinds[kind]:.1f} deviations above the usual."
    return f"{line} No kind of doubt stands out." if trace.thinking_steps else line


def score_line(trace: Trace) -> str:
    """The score with its two factors, and any `ungrounded`, as sentences."""
    steps = f"{trace.thinking_steps} thinking" if trace.thinking_steps else len(trace)
    return (
        f"Score {trace.score:.2f} = cone {trace.readout_cone:.2f} x mean entropy "
        f"{trace.mean_entropy:.2f} over {steps} steps. Higher means more likely wrong."
    ) + _on_the_sources(trace)


def _on_the_sources(trace: Trace) -> str:
    if trace.ungrounded is None:
        return ""
    rank = trace.ungrounded_percentile
    usual = "" if rank is None else f", above {rank:.0%} of the usual answers"
    return (
        f" Ungrounded {trace.ungrounded:+.1f}{usual}. Higher means that the prompt's sources less "
        "likely support it."
    )


def where_shares_are(trace: Trace) -> str:
    """Where `answer_shares` took them, in words."""
    return "where the thinking ends" if trace.thinking_steps else "averaged over the answer"


def warnings_about(trace: Trace) -> list[str]:
    """What a reader must know before trusting the score: a cut-off, and each flag."""
    flagged = [f"Flagged {flag}: {FLAGS.get(flag, 'see the manual.')}" for flag in trace.flags]
    if trace.finish_reason in ("length", "aborted"):
        return ["The answer was cut off before its end.", *flagged]
    return flagged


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
    """The worst of the spans that are shaded. By default, their form suits the answer."""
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
