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
from ..evaluation.labelled import LabelledAnswer
from ..evaluation.ranking import Labels, Values, errors_among_lowest, length_bins, weighted_metrics
from ..evaluation.report import View, labels_of, report_on, rivals_of, scores_of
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
from .report_text import flag_counts, method_name, verdict_lines

MAX_TOKENS = 2**20
_MOST_EXAMPLES = 1000
_WEB = Path(__file__).parent / "web"
_GENERATOR = b'<meta name="generator" content="ulens_fast">'


def _page(template: str, scripts: list[str], title: str, data: dict[str, object]) -> str:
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
    """Whether a file is a page that was made here."""
    with path.open("rb") as file:
        return _GENERATOR in file.read(512)


def trace_page(titled: Sequence[tuple[str, Trace]]) -> str:
    """The HTML for some (title, trace) pairs."""
    _require_few_enough(sum(len(trace) for _, trace in titled))
    traces = [_data(title, trace) for title, trace in titled]
    title = titled[0][0] if len(titled) == 1 else ""
    data = {"traces": traces, "smoothing": SMOOTHING}
    return _page("trace", ["tokens", "simplex", "trace"], title[:200] or "U-lens trace", data)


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
    shades = map(Shading().next, texts, doubts_of(trace).tolist())
    return {
        "title": printable(title),
        "standing": printable(standing_line(trace)),
        "score": score_line(trace),
        "warnings": [*map(printable, warnings)],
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


def evaluation_page(title: str, answers: Sequence[LabelledAnswer]) -> str:
    """The page's HTML. Raises ValueError for labels of one class."""
    report, rivals = report_on(answers), rivals_of(answers)
    views = {"counted wrong": (answers, report["counted_wrong"])}
    if report["left_out"] and report["left_out"]["answers"] < len(answers):
        views = {"left out": ([a for a in answers if a.is_graded], report["left_out"]), **views}
    data: dict[str, object] = {
        "verdict": [*map(printable, verdict_lines(report))],
        "best": printable(method_name(report["verdict"]["best"] if report["verdict"] else "ulens")),
        "counts": f"{len(answers):,} answers to {report['questions']:,} questions, with "
        f"{report['cut_off']:,} cut off and {report['ungradable']:,} ungradable. "
        + printable(flag_counts(report)),
        "excludes": len(views) > 1,
        "views": [
            {"label": label, **_view(shown, scores_of(shown, rivals), reported)}
            for label, (shown, reported) in views.items()
            if reported is None or reported["raw"]
        ],
    }
    return _page("evaluation", ["evaluation"], title, data)


def _view(
    answers: Sequence[LabelledAnswer],
    scores: Mapping[str, Values],
    reported: View | None,
) -> dict[str, object]:
    """With no labels nothing is `reported`, and there is only the slider with its examples."""
    kept = len(answers) - np.arange(100) * len(answers) // 100  # with 0% to 99% deferred
    readable = [place for place, answer in enumerate(answers) if any(answer.texts)]
    shown = readable[:: 1 + len(readable) // _MOST_EXAMPLES]
    methods: list[dict[str, object]] = [
        {
            "name": printable(method_name(name)),
            "threshold": plain_values(np.sort(column)[kept - 1]),
            "ranks": column.argsort(kind="stable").argsort()[shown].tolist(),
        }
        for name, column in scores.items()
    ]
    view = {"kept": kept.tolist(), "examples": [_example(answers[place]) for place in shown]}
    if reported is None or reported["raw"] is None:
        return {**view, "methods": methods}
    wrong = labels_of(answers)
    controlled = reported["length_controlled"] or {}
    bins = length_bins(scores["length"]) if controlled else []
    lengths = [scores["length"][rows] for rows in bins]
    for method, (name, column) in zip(methods, scores.items(), strict=True):
        method["risk"] = (errors_among_lowest(column, wrong, kept) / kept).tolist()
        method["by_bin"] = plain_values([_auroc(column[rows], wrong[rows]) for rows in bins])
        method["auroc"] = reported["raw"][name]["auroc"]
        method["controlled"] = controlled[name]["auroc"] if controlled else None
    return {
        **view,
        "methods": methods,
        "note": reported["note"],
        "bins": [{"size": len(part), "lengths": [part.min(), part.max()]} for part in lengths],
        "best": (np.maximum(kept - (~wrong).sum(), 0) / kept).tolist(),
    }


def _example(answer: LabelledAnswer) -> dict[str, object]:
    unlabelled = "no label" if answer.has_key else ""
    label = {True: "wrong", False: "right", None: unlabelled}[answer.wrong]
    notes = [
        "" if answer.percentile is None else f"percentile {100 * answer.percentile:.0f}",
        label if answer.finish_reason == "stop" else "cut off",
        answer.dominant or "",
        *answer.flags,
    ]
    return {
        "texts": [*map(printable, answer.texts)],
        "notes": printable(", ".join(filter(None, notes))),
    }


def _auroc(scores: Values, wrong: Labels) -> float:
    return float(weighted_metrics(scores, wrong, np.ones((1, len(scores)), np.intp))[0, 0])
