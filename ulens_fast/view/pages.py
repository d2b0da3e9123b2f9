"""The trace page, and what makes any page. Scripts only ever set a page's data as text."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ..core.reading import AnswerReading, Floats, Reading, shares_of
from ..core.spans import answer_start, doubts_of, special_steps, steps_of
from ..core.trace import SMOOTHING, Trace
from ..evaluation.run_folder import RunFolder
from ..files.formats import pack_floats, plain_values
from ..files.text import Place, read_records
from .captions import (
    COLOURS,
    FAINTEST,
    LISTED,
    Listed,
    Shading,
    answer_shares,
    doubtful_parts,
    headline,
    kind_line,
    printable,
    score_line,
    sources_line,
    standing_line,
    warnings_about,
    where_shares_are,
)

MAX_TOKENS = 2**20
_WEB = Path(__file__).parent / "web"
_GENERATOR = b'<meta name="generator" content="ulens_fast">'


def page(
    template: str, scripts: list[str], title: str, data: dict[str, object], **shown: object
) -> str:
    """HTML from a template in web/, which gets `shown`, and its scripts, which get `data`."""
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_WEB), autoescape=True)
    script = "\n".join((_WEB / f"{name}.js").read_text("utf-8") for name in ("chart", *scripts))
    return environment.get_template(f"{template}.html").render(
        title=printable(title),
        # With no "<" in it, nothing in the data can end its element.
        data=json.dumps({**data, "colours": COLOURS}, allow_nan=False).replace("<", r"\u003c"),
        **shown,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def is_ours(path: Path) -> bool:
    """Whether a file is a page that was made here."""
    with path.open("rb") as file:
        return _GENERATOR in file.read(512)


def trace_page(titled: Sequence[tuple[str, Trace]]) -> str:
    """The HTML for some (title, trace) pairs."""
    _require_few_enough(sum(len(trace) for _, trace in titled))
    traces = [_data(title, trace) for title, trace in titled]
    title = titled[0][0] if len(titled) == 1 else ""
    data = {"traces": traces, "smoothing": SMOOTHING}
    return page("trace", ["tokens", "simplex", "trace"], title[:200] or "U-lens trace", data)


def _require_few_enough(tokens: int) -> None:
    """Raises for more tokens than a page can hold."""
    if tokens > MAX_TOKENS:
        raise ValueError(
            f"A page holds up to {MAX_TOKENS:,} tokens, and these traces have more. "
            "Choose some of them, as with view --id."
        )


def _data(title: str, trace: Trace) -> dict[str, object]:
    texts = trace.tokens or [f"{token} " for token in trace.token_ids.tolist()]
    own = Reading(trace.names, trace.space_id, trace.alignment)
    warnings = warnings_about(trace)
    if not trace.tokens:
        warnings.append("It was saved with ids only.")
    special = {step: printable(texts[step]) for step in special_steps(trace)}
    texts = ["" if step in special else text for step, text in enumerate(texts)]
    parts = doubtful_parts(trace)
    return {
        "title": printable(title),
        "headline": printable(headline(trace, parts)),
        "alarming": bool(parts) if trace.decision is None else not trace.decision,
        "kind": printable(kind_line(trace)),
        "special": special,
        "standing": printable(standing_line(trace)),
        "score": f"{score_line(trace)} {sources_line(trace)}".strip(),
        "warnings": [*map(printable, warnings)],
        "where": where_shares_are(trace),
        "thinking": trace.thinking_steps,
        "texts": [printable(text) for text in _with_plain_line_ends(texts)],
        "shade": pack_floats(_shades(trace, texts, parts)),
        "doubtful": [{"label": printable(p.label), "token": p.step} for p in parts[:LISTED]],
        "entropy": pack_floats(trace.entropy),
        "logprob": pack_floats(trace.logprob),
        "spaces": [
            _space("scored", own, [*answer_shares(trace).values()], trace.readout_alignment),
            *(_further_space(label, reading, trace) for label, reading in trace.extra.items()),
        ],
    }


def _shades(trace: Trace, texts: list[str], parts: list[Listed]) -> Floats:
    """[T]. In the answer, only the doubtful parts are shaded.

    A value is shaded whole, since the model may have been sure of each of its tokens.
    """
    of_tokens = np.fromiter(map(Shading().next, texts, doubts_of(trace).tolist()), np.float32)
    if trace.tokens is None or "unclosed_thinking" in trace.flags:
        return of_tokens
    shades, first = of_tokens.copy(), answer_start(trace)[0]
    shades[first:] = 0
    ranges = [(part.span.start, part.span.end) for part in parts]
    for part, steps in zip(parts, steps_of(trace.tokens, ranges, first), strict=True):
        is_value = part.span.path is not None
        shades[steps] = max(of_tokens[steps].max(), FAINTEST) if is_value else of_tokens[steps]
        shades[part.step] = max(shades[part.step], FAINTEST)
    return shades


def _further_space(label: str, reading: AnswerReading, trace: Trace) -> dict[str, object]:
    readout = reading.readout_alignment
    overall = shares_of(readout) if trace.thinking_steps else reading.shares.mean(0)
    return _space(label, reading, overall.tolist(), readout)


def _space(
    label: str, reading: Reading, overall: list[float], readout: Floats
) -> dict[str, object]:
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


def read_traces(source: Path, ids: Sequence[str] | None = None) -> list[tuple[str, Trace]]:
    """Each trace with a title: its id and question, where the file has them."""
    titled, found, tokens, run = [], set(), 0, RunFolder.at(source)
    for place, record in run.records(whole=False) if run else read_records(source):
        name = str(record.get("line", "") if record.get("id") is None else record["id"])
        if "refused" in record or (ids is not None and name not in ids):
            continue
        trace = _trace_in(record, place)
        _require_few_enough(tokens := tokens + len(trace))
        found.add(name)
        seed = f", seed {record['seed']}" if "seed" in record else ""
        parts = [name + seed, str(record.get("question") or record.get("prompt") or "")]
        titled.append((": ".join(filter(None, parts)), trace))
    if missing := [name for name in ids or () if name not in found]:
        raise ValueError(f"{source} has no trace with the id {missing[0]!r:.60}.")
    if not titled:
        raise ValueError(f"{source} holds no traces.")
    return titled


def _trace_in(record: Mapping[str, Any], place: Place) -> Trace:
    saved = record.get("trace", record)
    if "format" not in record and "trace" not in record and record.keys() & {"score", "ulens"}:
        raise ValueError(
            f"{place} has a score but no trace. score and eval keep one with --trace, "
            "and view --scored makes the page of scored answers."
        )
    if isinstance(saved, Mapping) and saved.get("format") == "ulens_fast.report":
        raise ValueError(f"{place} is a report; view the run's folder instead.")
    try:
        return Trace.from_dict(saved)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
