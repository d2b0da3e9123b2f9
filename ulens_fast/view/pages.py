"""Self-contained pages. Their data goes in as JSON, and their scripts only ever set it as text."""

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
from ..core.spans import doubts_of
from ..core.trace import SMOOTHING, Trace
from ..evaluation.run_folder import RunFolder
from ..files.formats import pack_floats, plain_values
from ..files.text import Place, read_records
from .captions import (
    COLOURS,
    Shading,
    answer_shares,
    most_doubtful,
    printable,
    score_line,
    standing_line,
    warnings_about,
    where_shares_are,
)

_WEB = Path(__file__).parent / "web"
_GENERATOR = b'<meta name="generator" content="ulens_fast">'


def page(template: str, scripts: list[str], title: str, data: dict[str, object]) -> str:
    """HTML from a template and scripts in web/, with `data` for the scripts."""
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_WEB), autoescape=True)
    script = "\n".join((_WEB / f"{name}.js").read_text("utf-8") for name in ("chart", *scripts))
    return environment.get_template(f"{template}.html").render(
        title=printable(title),
        # With no "<" in it, nothing in the data can end its element.
        data=json.dumps({**data, "colours": COLOURS}, allow_nan=False).replace("<", r"\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def is_ours(path: Path) -> bool:
    """Whether a file is a page that `page` made."""
    with path.open("rb") as file:
        return _GENERATOR in file.read(512)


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


def read_traces(source: Path, ids: Sequence[str] | None = None) -> list[tuple[str, Trace]]:
    """Each trace with a title: its id and question, where the file has them."""
    titled, found, tokens, run = [], set(), 0, RunFolder.at(source)
    for place, record in run.records(whole=False) if run else read_records(source):
        name = str(record.get("line", "") if record.get("id") is None else record["id"])
        if "refused" in record or (ids is not None and name not in ids):
            continue
        trace = _trace_in(record, place)
        require_few_enough(tokens := tokens + len(trace))
        found.add(name)
        seed = f", seed {record['seed']}" if "seed" in record else ""
        parts = [name + seed, str(record.get("question") or "")]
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
            "and view --scored makes the evaluation page."
        )
    if isinstance(saved, Mapping) and saved.get("format") == "ulens_fast.report":
        raise ValueError(f"{place} is a report; view the run's folder instead.")
    try:
        return Trace.from_dict(saved)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
