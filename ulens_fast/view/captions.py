"""What every view of a trace shares: safe text, colours, captions and each token's doubt."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence
from typing import NamedTuple

import regex

from ..core.flags import FLAGS, why_unranked
from ..core.spans import Located, Span, located_spans
from ..core.trace import Trace

# Chosen to stay apart under the three kinds of dichromacy, on white and on black. The first four
# are the farthest apart. Beyond eight, they repeat with another line style.
COLOURS = ("#0078f0", "#c38700", "#c32d4b", "#785a96", "#e1784b", "#9687e1", "#b487a5", "#a54b00")
# The manual's limits on a sentence's doubt, a value's doubt and a value's `ungrounded`. Below the
# first, a right answer has as many hesitant tokens as a wrong one, so those are not shaded.
DOUBTFUL, _DOUBTFUL_VALUE, _UNGROUNDED_VALUE = 3.0, 1.5, -2.0
_FULL = 5.0  # the doubt that gets the strongest shade
FAINTEST = 0.4
LISTED, _LONGEST_TEXT = 8, 160
_ONE_WORD = regex.compile(r"\w\B\w", regex.WORD)
_ENDS_A_SENTENCE = re.compile(r"(^|[.!?\n\u3002])[\s#*-]*$")
_HELD_BACK = {
    "above threshold": "The answer is more doubtful than the policy allows.",
    "unfinished": "The answer was cut off before its end.",
    "no score": "The answer could not be scored.",
    "other rule": "The policy is only for answers that follow a thinking, or only for the others.",
    "other model": "The policy was fitted on another model.",
    "adapter": "The answer is from an adapter, which the policy was not fitted on.",
    **FLAGS,
}
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters, which a terminal would obey, are spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def answer_shares(trace: Trace) -> dict[str, float]:
    """At the readout if the model thought, since those at the prompt's end say little."""
    if trace.readout_at == "think_end":
        return trace.readout_shares
    return dict(zip(trace.names, trace.shares.mean(0).tolist(), strict=True))


def why_held_back(reason: str, signal: str | None = None) -> str:
    """A decision's `reason`, as a sentence for any reader. `signal` is the policy's, if known."""
    if reason == "above threshold" and signal == "ungrounded":
        return "The sources do not seem to support the answer well enough."
    unusual = f"The policy was not fitted on answers that were decoded under {reason!r}."
    return _HELD_BACK.get(reason, unusual)


def headline(trace: Trace, parts: Sequence[Listed]) -> str:
    """The policy's decision, or else whether any of the answer's `parts` is doubtful."""
    if trace.decision is not None:
        reason = trace.decision.reason
        return "Served." if reason is None else f"Held back. {why_held_back(reason)}"
    if parts:
        return f"{len(parts):,} {'parts are' if len(parts) > 1 else 'part is'} doubtful."
    if trace.tokens is None or why_unranked(trace.flags, trace.has_nan):
        return "This answer cannot be judged."
    return "No part stands out as doubtful, though a model can be sure and wrong."


def kind_line(trace: Trace) -> str:
    """The kind of doubt that stands out, or "" if none does."""
    if trace.dominant is None or trace.kinds is None:
        return ""
    above = trace.kinds[trace.dominant]
    return f"Kind of doubt: {trace.dominant}, {above:.1f} deviations above the usual."


def standing_line(trace: Trace) -> str:
    """The percentile, or why there is none. What a flag means is left to the warnings."""
    if why_unranked(trace.flags, has_nan=False):
        return "No percentile, since the answer is flagged."
    if trace.percentile is None:
        return f"No percentile. {trace.why_no_percentile}"
    return f"Of this model's usual answers, {trace.percentile:.0%} score lower than this one."


def score_line(trace: Trace) -> str:
    """The score with its two factors."""
    steps = f"{trace.thinking_steps} thinking" if trace.thinking_steps else len(trace)
    return (
        f"Score {trace.score:.2f} = cone {trace.readout_cone:.2f} x mean entropy "
        f"{trace.mean_entropy:.2f} over {steps} steps. Higher means more likely wrong."
    )


def sources_line(trace: Trace) -> str:
    """The answer's `ungrounded`, or "" without a grounding."""
    if trace.ungrounded is None:
        return ""
    rank = trace.ungrounded_percentile
    usual = "" if rank is None else f", above {rank:.0%} of the usual answers"
    return (
        f"Ungrounded {trace.ungrounded:+.1f}{usual}. Higher means that the prompt's sources less "
        "likely support it."
    )


def where_shares_are(trace: Trace) -> str:
    """Where `answer_shares` took them, in words."""
    return "where the thinking ends" if trace.thinking_steps else "averaged over the answer"


def warnings_about(trace: Trace) -> list[str]:
    """A cut-off and each flag, but for the one that the headline gives as a decision's reason."""
    warnings = {}
    if trace.finish_reason in ("length", "aborted"):
        warnings["unfinished"] = _HELD_BACK["unfinished"]
    for flag in trace.flags:
        warnings[flag] = f"Flagged {flag}: {FLAGS.get(flag, 'see the manual.')}"
    given = None if trace.decision is None else trace.decision.reason
    return [warning for cause, warning in warnings.items() if cause != given]


class Shading:
    """Gives each token in turn its shade, from 0 to 1.

    The rest of a word is near-certain once its start is chosen, so it keeps the start's shade.
    """

    def __init__(self) -> None:
        self._shade, self._last, self._before = 0.0, "", ""

    def next(self, text: str, doubt: float) -> float:
        """A token with no text, being part of a character, passes its on."""
        if _ENDS_A_SENTENCE.search(self._before) and not text[:1].isdigit():
            doubt /= 2  # as in a span, since how a sentence opens is mostly style
        shade = 0.0
        if doubt > DOUBTFUL:
            shade = min(FAINTEST + (1 - FAINTEST) * (doubt - DOUBTFUL) / (_FULL - DOUBTFUL), 1)
        goes_on = not self._last or _ONE_WORD.fullmatch(self._last + text[:1])
        self._shade, self._last = max(shade, self._shade if goes_on else 0), text[-1:]
        self._before = (self._before + text)[-16:]
        return self._shade


class Listed(NamedTuple):
    """A doubtful span as a list shows it, and its most doubtful step."""

    span: Span
    label: str
    step: int


def doubtful_parts(trace: Trace, by: str | None = None) -> list[Listed]:
    """The spans over their limit, the worst first. By default, their form suits the answer."""
    if trace.tokens is None:
        return []
    parts = located_spans(trace, by) if by else _parts(trace)
    found = [Listed(span, _label(span), step) for span, step in parts if _is_doubtful(span, trace)]
    return sorted(found, key=lambda part: -part.span.doubt)


def _parts(trace: Trace) -> Located:
    """Any JSON values, and the sentences around them."""
    values, sentences = located_spans(trace, "json"), located_spans(trace, "sentence")
    starts, ends = [value.start for value, _ in values], [value.end for value, _ in values]
    return values + [
        (sentence, step)
        for sentence, step in sentences
        if bisect.bisect(ends, sentence.start) >= bisect.bisect_left(starts, sentence.end)
        and not sentence.text.startswith("```")
    ]


def _is_doubtful(span: Span, trace: Trace) -> bool:
    if span.path is None:
        return span.doubt > DOUBTFUL
    if span.ungrounded is None or trace.thinking_steps:  # no limit is known after a thinking
        return span.doubt > _DOUBTFUL_VALUE
    return span.ungrounded > _UNGROUNDED_VALUE


def _label(span: Span) -> str:
    key = ".".join(map(str, span.path)) + ": " if span.path else ""
    label = " ".join((key + span.text).split())
    return label if len(label) <= _LONGEST_TEXT else label[: _LONGEST_TEXT - 3] + "..."
