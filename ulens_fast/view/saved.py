"""Finding the traces in what `ask --json`, `score --trace`, `eval --trace` or `to_dict` saved."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.trace import Trace
from ..evaluation.run_folder import Run
from ..files.text import parse_json, read_text
from .trace_page import require_few_enough


def read_traces(source: Path, ids: Sequence[str] | None = None) -> list[tuple[str, Trace]]:
    """Each trace with a title: its id and question, where the file has them."""
    titled, found, tokens, run = [], set(), 0, Run.at(source)
    for place, record in run.records(whole=False) if run else _records(source):
        if not isinstance(record, Mapping):
            raise ValueError(f"{place} is not a saved trace: it is {record!r:.60}.")
        name = str(record.get("line", "") if record.get("id") is None else record["id"])
        if ids is not None and name not in ids:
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


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """One JSON value, a list of them, or one on each line."""
    with path.open("rb") as file:
        if b"\0" in file.read(16):
            raise ValueError(f"{path} is not a saved trace, which is JSON in UTF-8.")
    text = read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    try:
        json.loads(lines[0][1] if lines else "0")
    except (ValueError, RecursionError):  # the first line is no value, so the whole must be one
        values = [(str(path), parse_json(text, str(path)))]
    else:
        places = [f"{path}, line {number}" for number, _ in lines]
        values = [(at, parse_json(line, at)) for at, (_, line) in zip(places, lines, strict=True)]
    for place, value in values:
        if isinstance(value, list):
            yield from ((f"{place}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield place, value


def _trace_in(record: Mapping[str, Any], place: str) -> Trace:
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
