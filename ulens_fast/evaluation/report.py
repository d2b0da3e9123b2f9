"""The report on a set of scored answers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.baselines import BASELINES
from ..extras import require_extra
from ..files.formats import Format
from .bootstrap import CONFIDENCE, RESAMPLES, compare
from .labelled import LabelledAnswer, read_labelled
from .ranking import Values, length_bins, require_both_classes
from .run_folder import RunFolder

FORMAT = Format("report", 1)
METHOD_NAMES = {
    "ulens": "U-lens",
    "cone": "cone alone",
    "entropy": "entropy alone",
    "random_basis": "random basis",
    "random_cone": "random cone alone",
    **{name: baseline.title for name, baseline in BASELINES.items()},
}


def report_for(source: Path) -> dict[str, Any]:
    """The report on a run's folder, with its settings, or on a table of labelled scores."""
    require_extra("eval", "scipy", "sklearn")
    report = report_on(read_labelled(source))
    return (
        {**report, "settings": RunFolder(source).header["settings"]} if source.is_dir() else report
    )


def report_on(answers: Sequence[LabelledAnswer]) -> dict[str, Any]:
    """Plain values that make strict JSON. Raises if the labels are all of one class."""
    finished = [answer for answer in answers if answer.finish_reason == "stop"]
    graded = list(filter(is_graded, answers))
    if not graded:
        raise ValueError(
            f"None of the {len(answers)} answers has a label to rank by: "
            f"{len(answers) - len(finished)} did not finish, and {len(finished)} are ungraded."
        )
    require_both_classes(np.array([counts_as_wrong(answer) for answer in answers]))
    rivals = [name for name in answers[0].rivals if all(name in a.rivals for a in answers)]
    if not any(answer.rivals.get("thinking_length") for answer in answers):
        rivals = [name for name in rivals if name != "thinking_length"]
    flags = Counter(flag for answer in answers for flag in answer.flags)
    left_out = _view(graded, rivals)
    return {
        **FORMAT.stamp,
        "answers": len(answers),
        "questions": len({answer.question for answer in answers}),
        "cut_off": len(answers) - len(finished),
        "ungradable": len(finished) - len(graded),
        "looping": flags["looping"],
        "flags": dict(sorted(flags.items())),
        "nan_scores": sum(math.isnan(answer.score) for answer in answers),
        "readout_at": dict(Counter(a.readout_at for a in answers if a.readout_at)),
        "incomplete_methods": sorted(
            name
            for name, n in Counter(n for a in answers for n in a.rivals).items()
            if n < len(answers)
        ),
        "dominant": _dominant(graded),
        "tokens_per_answer": _mean([answer.rivals.get("length") for answer in answers]),
        "seconds_per_answer": _mean([answer.seconds for answer in answers]),
        "confidence": CONFIDENCE,
        "resamples": RESAMPLES,
        "left_out": left_out,
        "counted_wrong": left_out if len(graded) == len(answers) else _view(answers, rivals),
    }


def is_graded(answer: LabelledAnswer) -> bool:
    """Whether it finished and has a label."""
    return answer.finish_reason == "stop" and answer.wrong is not None


def counts_as_wrong(answer: LabelledAnswer) -> bool:
    """True unless it finished and is known to be right."""
    return answer.finish_reason != "stop" or answer.wrong is not False


def scores_of(answers: Sequence[LabelledAnswer], methods: Iterable[str]) -> dict[str, Values]:
    """A NaN is never accepted, so it ranks as the most doubtful."""
    columns = {
        name: [answer.score if name == "ulens" else answer.rivals[name] for answer in answers]
        for name in methods
    }
    return {name: np.where(np.isnan(column), np.inf, column) for name, column in columns.items()}


def _view(answers: Sequence[LabelledAnswer], rivals: list[str]) -> dict[str, Any]:
    """Where a table cannot be made, it is None and "note" says why."""
    wrong = np.array([counts_as_wrong(answer) for answer in answers])
    scores = scores_of(answers, ["ulens", *rivals])
    questions = [answer.question for answer in answers]
    view: dict[str, Any] = {"answers": len(answers), "wrong": int(wrong.sum())}
    view |= dict.fromkeys(("raw", "length_controlled", "answers_in_bins", "note"))
    try:
        view["raw"] = compare(scores, wrong, questions)
        if "length" in scores:
            view["length_controlled"] = compare(scores, wrong, questions, scores["length"])
            view["answers_in_bins"] = sum(map(len, length_bins(scores["length"])))
        else:
            view["note"] = 'Controlling for length takes a "length" in every record.'
    except ValueError as error:
        view["note"] = str(error)
    return view


def _dominant(graded: Sequence[LabelledAnswer]) -> dict[str, dict[str, int]]:
    counts = Counter(answer.dominant for answer in graded if answer.dominant)
    return {
        kind: {"answers": count, "wrong": sum(a.dominant == kind and bool(a.wrong) for a in graded)}
        for kind, count in counts.most_common()
    }


def _mean(values: list[Any]) -> float | None:
    mean = float(np.array(values, dtype=np.float64).mean())
    return mean if math.isfinite(mean) else None
