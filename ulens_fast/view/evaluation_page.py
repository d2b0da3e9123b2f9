"""The page for an evaluation: what deferring the highest scores gains."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..evaluation.labelled import LabelledAnswer
from ..evaluation.ranking import Labels, Values, errors_among_lowest, length_bins, weighted_metrics
from ..evaluation.report import METHOD_NAMES, counts_as_wrong, is_graded, report_on, scores_of
from ..files.formats import plain_values
from .page import page
from .report_text import flag_counts
from .text import printable


def evaluation_page(title: str, answers: Sequence[LabelledAnswer]) -> str:
    """The page's HTML. Raises ValueError for labels of one class."""
    report = report_on(answers)
    views = {"left out": (list(filter(is_graded, answers)), report["left_out"])}
    if report["left_out"]["answers"] < len(answers):
        views["counted wrong"] = list(answers), report["counted_wrong"]
    data: dict[str, object] = {
        "counts": f"{len(answers):,} answers to {report['questions']:,} questions, with "
        f"{report['cut_off']:,} cut off and {report['ungradable']:,} ungradable. "
        + printable(flag_counts(report)),
        "excludes": len(views) > 1,
        "views": [_view(label, *view) for label, view in views.items() if view[1]["raw"]],
    }
    return page("evaluation", ["evaluation"], title, data)


def _view(
    label: str, answers: Sequence[LabelledAnswer], reported: Mapping[str, Any]
) -> dict[str, Any]:
    wrong = np.array([counts_as_wrong(answer) for answer in answers])
    scores = scores_of(answers, reported["raw"])
    controlled = reported["length_controlled"] or {}
    bins = length_bins(scores["length"]) if controlled else []
    kept = len(answers) - np.arange(100) * len(answers) // 100  # with 0% to 99% deferred
    return {
        "label": label,
        "note": reported["note"],
        "kept": kept.tolist(),
        "bins": [
            {"size": len(rows), "lengths": [lengths.min(), lengths.max()]}
            for rows in bins
            for lengths in [scores["length"][rows]]
        ],
        "best": (np.maximum(kept - (~wrong).sum(), 0) / kept).tolist(),
        "methods": [
            {
                "name": printable(METHOD_NAMES.get(name, name)),
                "risk": (errors_among_lowest(column, wrong, kept) / kept).tolist(),
                "threshold": plain_values(np.sort(column)[kept - 1]),
                "by_bin": plain_values([_auroc(column[rows], wrong[rows]) for rows in bins]),
                "auroc": reported["raw"][name]["auroc"],
                "controlled": controlled[name]["auroc"] if controlled else None,
            }
            for name, column in scores.items()
        ],
    }


def _auroc(scores: Values, wrong: Labels) -> float:
    return float(weighted_metrics(scores, wrong, np.ones((1, len(scores))))[0, 0])
