"""Finding the traces in what `ask --json`, `score --trace`, `eval --trace` or `to_dict` saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.trace import Trace
from ..evaluation.run_folder import RunFolder
from ..files.text import Place, read_records
from .trace_page import require_few_enough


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
