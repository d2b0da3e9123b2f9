"""The page for an evaluation: what deferring the highest scores gains."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..evaluation.labelled import LabelledAnswer
from ..evaluation.ranking import Labels, Values, errors_among_lowest, length_bins, weighted_metrics
from ..evaluation.report import METHOD_NAMES, report_on, rivals_of, scores_of
from ..files.formats import plain_values
from .captions import printable
from .pages import page
from .report_text import flag_counts, verdict_lines

_MOST_EXAMPLES = 1000


def evaluation_page(title: str, answers: Sequence[LabelledAnswer]) -> str:
    """The page's HTML. Raises ValueError for labels of one class."""
    report, rivals = report_on(answers), rivals_of(answers)
    views = {"counted wrong": (answers, report["counted_wrong"])}
    if report["left_out"] and report["left_out"]["answers"] < len(answers):
        views = {"left out": ([a for a in answers if a.is_graded], report["left_out"]), **views}
    data: dict[str, object] = {
        "verdict": [*map(printable, verdict_lines(report))],
        "best": _name(report["verdict"]["best"] if report["verdict"] else "ulens"),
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
    return page("evaluation", ["evaluation"], title, data)


def _view(
    answers: Sequence[LabelledAnswer],
    scores: Mapping[str, Values],
    reported: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """With no labels nothing is `reported`, and there is only the slider with its examples."""
    kept = len(answers) - np.arange(100) * len(answers) // 100  # with 0% to 99% deferred
    readable = [place for place, answer in enumerate(answers) if any(answer.texts)]
    shown = readable[:: 1 + len(readable) // _MOST_EXAMPLES]
    methods = [
        {
            "name": _name(name),
            "threshold": plain_values(np.sort(column)[kept - 1]),
            "ranks": column.argsort(kind="stable").argsort()[shown].tolist(),
        }
        for name, column in scores.items()
    ]
    view = {"kept": kept.tolist(), "examples": [_example(answers[place]) for place in shown]}
    if reported is None:
        return {**view, "methods": methods}
    wrong = np.array([answer.counts_as_wrong for answer in answers])
    controlled = reported["length_controlled"] or {}
    bins = length_bins(scores["length"]) if controlled else []
    for method, (name, column) in zip(methods, scores.items(), strict=True):
        method["risk"] = (errors_among_lowest(column, wrong, kept) / kept).tolist()
        method["by_bin"] = plain_values([_auroc(column[rows], wrong[rows]) for rows in bins])
        method["auroc"] = reported["raw"][name]["auroc"]
        method["controlled"] = controlled[name]["auroc"] if controlled else None
    return {
        **view,
        "methods": methods,
        "note": reported["note"],
        "bins": [
            {"size": len(rows), "lengths": [lengths.min(), lengths.max()]}
            for rows in bins
            for lengths in [scores["length"][rows]]
        ],
        "best": (np.maximum(kept - (~wrong).sum(), 0) / kept).tolist(),
    }


def _example(answer: LabelledAnswer) -> dict[str, Any]:
    label = {True: "wrong", False: "right", None: "no label" * answer.has_key}[answer.wrong]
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


def _name(method: str) -> str:
    return printable(METHOD_NAMES.get(method, method))


def _auroc(scores: Values, wrong: Labels) -> float:
    return float(weighted_metrics(scores, wrong, np.ones((1, len(scores))))[0, 0])
