"""The report on a set of scored answers, and the verdict that it comes to.

The controls do not compete, and "combined" must lead by a point, since a policy spends half its
labels on it. The best signal beats guessing by Mann and Whitney's test at 2.5% over the number of
signals tried, with ten right and ten wrong answers at least. The policy is for the lowest of five
error rates that accepts a quarter of the answers, or else the most that any does. Where none
accepts any, or there are no labels, it is `--defer 0.2`.

The report's `verdict` is a `Verdict`, and `left_out` and `counted_wrong` are each a `View`. With no
labels, all three are null. `calibrate` has the options of the next command, and `flags` counts the
answers that have each.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any, TypedDict

import numpy as np

from ..core.certificate import Labels, Values
from ..core.reading import BASELINES
from ..core.signals import COMBINED, SIGNALS, UNGROUNDED, columns_of, features_of
from ..extras import require_extra
from ..files.formats import Format
from .calibrating import Aim, calibration_set, policy_for, rules_of, shares_accepted
from .labelled import LabelledAnswer, labelled_sample, read_labelled
from .ranking import (
    CONFIDENCE,
    RESAMPLES,
    Comparison,
    Estimate,
    compare,
    cross_validated,
    length_bins,
    require_both_classes,
)
from .run_folder import RunFolder

FORMAT = Format("report", 2)
METHOD_NAMES = {
    "ulens": "U-lens",
    COMBINED: "combined",
    UNGROUNDED: "ungrounded",
    "cone": "cone alone",
    "entropy": "entropy alone",
    "random_basis": "random basis",
    "random_cone": "random cone alone",
    **{name: baseline.title for name, baseline in BASELINES.items()},
}
_CONTROLS = ("random_basis", "random_cone")
_COMBINED_MUST_LEAD_BY = 0.01  # since a policy spends half its labels on learning it
_FEWEST_OF_A_CLASS = 10  # with fewer right or wrong answers, the bootstrap's intervals collapse
_WORTH_ACCEPTING, _DEFERRED = 0.25, 0.2
_OFFERED_RATES = (0.05, 0.1, 0.2, 0.3, 0.5)

Table = dict[str, dict[str, Estimate]]  # method -> metric; a lead is the U-lens's


class View(TypedDict):
    """The tables for one way of treating the answers that are cut off or ungradable."""

    answers: int
    wrong: int
    raw: Table | None
    length_controlled: Table | None
    answers_in_bins: int | None
    note: str | None  # why a table cannot be computed


class Verdict(TypedDict):
    """The best method, with its AUROC."""

    best: str
    auroc: float
    interval: list[float]
    beats_chance: bool
    leads: dict[str, dict[str, Any]]  # "lead" and "lead_interval" over each, the nearest first


def report_for(source: Path) -> dict[str, Any]:
    """The report on a run's folder, with its settings, or on a table of labelled scores."""
    answers = read_labelled(source)
    report = report_on(labelled_sample(answers))
    report["not_sampled"] = len(answers) - report["answers"]
    if source.is_dir():
        report["settings"] = RunFolder(source).header["settings"]
    return report


def report_on(answers: Sequence[LabelledAnswer]) -> dict[str, Any]:
    """Plain values that make strict JSON. Raises if there are labels, all of one class."""
    require_extra("eval", "scipy")
    finished = [answer for answer in answers if answer.finish_reason == "stop"]
    graded, has_keys = [a for a in answers if a.is_graded], any(a.has_key for a in answers)
    left_out = counted_wrong = verdict = None
    if has_keys:
        if not graded:
            raise ValueError(
                f"None of the {len(answers)} answers has a label to rank by: "
                f"{len(answers) - len(finished)} did not finish, and {len(finished)} are ungraded."
            )
        require_both_classes(labels_of(answers))
        rivals = rivals_of(answers)
        left_out, raw = _view(graded, scores_of(graded, rivals))
        counted_wrong, verdict = left_out, None if raw is None else _verdict(graded, raw)
        if len(graded) < len(answers):
            counted_wrong, _ = _view(answers, scores_of(answers, rivals))
    ranked = [verdict["best"], *verdict["leads"]] if verdict else []
    flags, read = Counter(flag for answer in answers for flag in answer.flags), _read(answers)
    methods = Counter(name for answer in read for name in answer.signals)
    percentiles = [answer.percentile for answer in answers if answer.percentile is not None]
    return {
        **FORMAT.stamp,
        "verdict": verdict,
        "calibrate": _next_aim(answers, ranked),
        "answers": len(answers),
        "questions": len({answer.question for answer in answers}),
        "cut_off": len(answers) - len(finished),
        "ungradable": len(finished) - len(graded) if has_keys else 0,
        "looping": flags["looping"],
        "flags": dict(sorted(flags.items())),
        "nan_scores": sum(math.isnan(answer.score) for answer in answers),
        "readout_at": dict(Counter(a.readout_at for a in answers if a.readout_at)),
        "incomplete_methods": sorted(name for name, n in methods.items() if n < len(read)),
        "median_percentile": float(np.median(percentiles)) if percentiles else None,
        "dominant": _dominant(graded if has_keys else answers),
        "tokens_per_answer": _mean([answer.signals.get("length") for answer in read]),
        "seconds_per_answer": _mean([answer.seconds for answer in read]),
        "confidence": CONFIDENCE,
        "resamples": RESAMPLES,
        "left_out": left_out,
        "counted_wrong": counted_wrong,
    }


def rivals_of(answers: Sequence[LabelledAnswer]) -> list[str]:
    """The methods beside the score that every answer has, if it has any tokens."""
    read = _read(answers)
    thinks = any(answer.signals.get("thinking_length") for answer in read)
    shared = [name for name in read[0].signals if all(name in a.signals for a in read)]
    return [name for name in shared if thinks or name != "thinking_length"]


def _read(answers: Sequence[LabelledAnswer]) -> Sequence[LabelledAnswer]:
    """Leaves out those with no token and no score, such as a server's refusals, unless all are."""
    return [a for a in answers if a.signals.get("length") != 0 or not a.has_nan] or answers


def labels_of(answers: Sequence[LabelledAnswer]) -> Labels:
    """Whether each counts as wrong."""
    return np.array([answer.counts_as_wrong for answer in answers])


def scores_of(answers: Sequence[LabelledAnswer], rivals: Iterable[str]) -> dict[str, Values]:
    """Method -> [N], with the combined signal where there is enough to learn it from.

    A NaN is never accepted, so it ranks as the most doubtful.
    """
    columns = {"ulens": np.array([answer.score for answer in answers])}
    if any(read := [not answer.has_nan for answer in answers]):
        known = list(itertools.compress(answers, read))
        features, combined = columns_of(list(map(features_of, known))), np.full(len(read), np.nan)
        wrong, questions = labels_of(known), [a.question for a in known]
        with contextlib.suppress(ValueError):
            combined[read] = cross_validated(features, wrong, questions)
            columns[COMBINED] = combined
    columns |= {name: np.array([a.signals.get(name, np.nan) for a in answers]) for name in rivals}
    return {name: np.where(np.isnan(column), np.inf, column) for name, column in columns.items()}


def _view(
    answers: Sequence[LabelledAnswer], scores: Mapping[str, Values]
) -> tuple[View, Comparison | None]:
    """The view, and the comparison behind its raw table."""
    wrong, questions = labels_of(answers), [answer.question for answer in answers]
    view = View(
        answers=len(answers),
        wrong=int(wrong.sum()),
        raw=None,
        length_controlled=None,
        answers_in_bins=None,
        note=None,
    )
    raw = None
    try:
        raw = Comparison(scores, wrong, questions)
        view["raw"] = raw.table(list(scores))
        if "length" in scores:
            view["length_controlled"] = compare(scores, wrong, questions, scores["length"])
            view["answers_in_bins"] = sum(map(len, length_bins(scores["length"])))
        else:
            view["note"] = 'Controlling for length takes a "length" in every record.'
    except ValueError as error:
        view["note"] = str(error)
    return view, raw


def _dominant(graded: Sequence[LabelledAnswer]) -> dict[str, dict[str, int]]:
    counts = Counter(answer.dominant for answer in graded if answer.dominant)
    return {
        kind: {"answers": count, "wrong": sum(a.dominant == kind and bool(a.wrong) for a in graded)}
        for kind, count in counts.most_common()
    }


def _mean(values: list[float | None]) -> float | None:
    mean = float(np.array(values, dtype=np.float64).mean())
    return mean if math.isfinite(mean) else None


def _verdict(answers: Sequence[LabelledAnswer], raw: Comparison) -> Verdict:
    wrong, questions = labels_of(answers), [answer.question for answer in answers]
    merits = {
        name: found["auroc"] - (_COMBINED_MUST_LEAD_BY if name == COMBINED else 0)
        for name, found in raw.values.items()
        if name not in _CONTROLS
    }
    ranked = sorted(merits, key=lambda name: -round(merits[name], 9))
    paired = raw.table(ranked)
    best, *others = (paired[name]["auroc"] for name in ranked)
    return {
        "best": ranked[0],
        "auroc": best["value"],
        "interval": best["interval"],
        "beats_chance": _beats_chance(best["value"], wrong, len(set(questions)), len(ranked)),
        "leads": {
            name: {"lead": found["lead"], "lead_interval": found["lead_interval"]}
            for name, found in zip(ranked[1:], others, strict=True)
        },
    }


def _beats_chance(auroc: float, wrong: Labels, questions: int, tried: int) -> bool:
    """Mann and Whitney's test, for the best of `tried` signals. A question counts once."""
    errors, rights = questions * wrong.mean(), questions * (1 - wrong.mean())
    if min(errors, rights) < _FEWEST_OF_A_CLASS:
        return False
    by_luck = NormalDist(0.5, math.sqrt((questions + 1) / (12 * errors * rights)))
    return by_luck.cdf(auroc) > 1 - (1 - CONFIDENCE) / 2 / tried


def _next_aim(answers: Sequence[LabelledAnswer], ranked: list[str]) -> dict[str, object] | None:
    """The options of a `calibrate` that accepts something, or None if no answer can be judged.

    Args:
        answers: All those of the report.
        ranked: Its methods, the best first. It is empty if there are no labels.
    """
    rules = Counter(rules_of(answers))
    if not rules:
        return None
    rule = {"readout_at": rules.most_common(1)[0][0]} if len(rules) > 1 else {}
    signals = [name for name in ("score" if n == "ulens" else n for n in ranked) if name in SIGNALS]
    # The signal and the rate are chosen on the answers that will certify them. With the usual 10%
    # of risk shared among all that might have been chosen, the bound holds with 90% confidence.
    choices = max(len(signals), 1) * len(_OFFERED_RATES)
    aim = {"confidence": math.ceil(10_000 - 1000 / choices) / 10_000}
    for signal in signals:
        try:
            chosen = calibration_set(answers, rule.get("readout_at"))
            shares = shares_accepted(policy_for(chosen, Aim(max_error=0.5, signal=signal, **aim)))
        except ValueError:  # such as for a combined signal that cannot be learned here
            continue
        enough = min(_WORTH_ACCEPTING, max(shares[rate] for rate in _OFFERED_RATES))
        if enough:
            rate = next(rate for rate in _OFFERED_RATES if shares[rate] >= enough)
            return {**_named(answers, signal), "max_error": rate, **aim, **rule}
        if signal != COMBINED:
            return {**_named(answers, signal), "defer": _DEFERRED, **rule}
    return {"defer": _DEFERRED, **rule}


def _named(answers: Sequence[LabelledAnswer], signal: str) -> dict[str, str]:
    """Naming a bare column "score" would claim that it is the U-lens."""
    return {} if signal == "score" and not all(a.is_ours for a in answers) else {"signal": signal}
