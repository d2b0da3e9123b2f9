"""The page for one trace or several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.reading import AnswerReading, Floats, Reading, shares_of
from ..core.spans import doubts_of
from ..core.trace import SMOOTHING, Trace
from ..files.formats import plain_values
from ..files.tensors import pack_floats
from .captions import answer_shares, score_line, standing_line, warnings_about, where_shares_are
from .doubt import Shading, most_doubtful
from .page import page
from .text import printable

MAX_TOKENS = 2**20


def trace_page(titled: Sequence[tuple[str, Trace]]) -> str:
    """The HTML for some (title, trace) pairs."""
    require_few_enough(sum(len(trace) for _, trace in titled))
    traces = [_data(title, trace) for title, trace in titled]
    title = titled[0][0] if len(titled) == 1 else ""
    data = {"traces": traces, "smoothing": SMOOTHING}
    return page("trace", ["tokens", "simplex", "trace"], title[:200] or "U-lens trace", data)


def require_few_enough(tokens: int) -> None:
    """Raises for more tokens than a page can hold."""
    if tokens > MAX_TOKENS:
        raise ValueError(
            f"A page holds up to {MAX_TOKENS:,} tokens, and these traces have more. "
            "Choose some of them, as with view --id."
        )


def _data(title: str, trace: Trace) -> dict[str, Any]:
    texts = trace.tokens or [f"{token} " for token in trace.token_ids.tolist()]
    own = Reading(trace.names, trace.space_id, trace.alignment)
    shades = map(Shading().next, texts, doubts_of(trace).tolist())
    return {
        "title": printable(title),
        "standing": printable(standing_line(trace)),
        "score": score_line(trace),
        "warnings": [*map(printable, warnings_about(trace))]
        + ["It was saved with ids only."] * (not trace.tokens),
        "where": where_shares_are(trace),
        "thinking": trace.thinking_steps,
        "texts": [printable(text) for text in _with_plain_line_ends(texts)],
        "shade": pack_floats(np.fromiter(shades, np.float32)),
        "judged": bool(trace.tokens) and not trace.flags,
        "doubtful": [
            {"label": printable(label), "doubt": f"{doubt:.1f}", "token": step}
            for doubt, label, step in most_doubtful(trace)
        ],
        "entropy": pack_floats(trace.entropy),
        "logprob": pack_floats(trace.logprob),
        "spaces": [
            _space("scored", own, [*answer_shares(trace).values()], trace.readout_alignment),
            *(_further_space(label, reading, trace) for label, reading in trace.extra.items()),
        ],
    }


def _further_space(label: str, reading: AnswerReading, trace: Trace) -> dict[str, Any]:
    readout = reading.readout_alignment
    overall = shares_of(readout) if trace.thinking_steps else reading.shares.mean(0)
    return _space(label, reading, overall.tolist(), readout)


def _space(label: str, reading: Reading, overall: list[float], readout: Floats) -> dict[str, Any]:
    """Its series are by token read: a step later than the reading's own, with NaN at the end."""

    def by_token(steps: Floats) -> str:
        return pack_floats(np.append(steps[1:], np.nan))

    return {
        "label": printable(label),
        "names": [printable(name) for name in reading.names],
        "shares": [by_token(column) for column in reading.shares.T],
        "alignment": [by_token(column) for column in reading.alignment.T],
        "cone": by_token(reading.cone),
        "overall": plain_values(overall),
        "readout": plain_values(shares_of(readout)),
    }


def _with_plain_line_ends(texts: list[str]) -> list[str]:
    """A Windows line end may be split over two tokens."""
    return [
        text.removesuffix("\r") if after.startswith("\n") else text
        for text, after in zip(texts, [*texts[1:], ""], strict=True)
    ]
