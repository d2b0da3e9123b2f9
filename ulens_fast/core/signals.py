"""The signals that a policy can judge by, and the statistics that give its threshold."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..extras import require_extra
from .reading import BASELINES
from .summary import Judged, Summary

Values = NDArray[np.float64]
Labels = NDArray[np.bool_]
Places = NDArray[np.intp]

COMBINED, UNGROUNDED = "combined", "ungrounded"
SIGNALS = ("score", "cone", "entropy", UNGROUNDED, *BASELINES, COMBINED)
# Answers in a server's log may lack these, so the combined signal does without them.
_NOT_COMBINED = [name for name, rival in BASELINES.items() if "logprob" in rival.reads]

_REMEDIES = {
    "deepconf": "; it takes deepconf=True, or score --deepconf",
    UNGROUNDED: "; it takes a grounding for its readout rule, from grounding= or --grounding",
}

FEWEST_OF_A_CLASS = 5  # right answers, and wrong ones, to learn from
_KNOTS = np.linspace(0, 1, 21)
# With a few hundred labels, a free regression loses about three points of AUROC to the best single
# reading. So all weights are held close to 0, and that reading's nine times less firmly.
_INVERSE_PENALTY, _HEAD_START = 0.01, 3.0

CANDIDATES = 20  # thresholds that are tested


class Candidate(NamedTuple):
    """A threshold, how many answers it accepts, and the error rate that is certified for it."""

    threshold: float
    accepted: int
    bound: float


class Repeats(NamedTuple):
    """Which answers are to one question, in a set where some question has several."""

    questions: Places  # a number for each answer's question
    is_first: Labels  # whether it is the first answer to that question


def first_answers(questions: Sequence[Hashable] | None, count: int) -> Repeats:
    """Finds the repeats among `count` answers. By default, each is to a question of its own."""
    keys = range(count) if questions is None else list(questions)
    if len(keys) != count:
        raise ValueError(f"questions needs one key for each of {count} answers, not {len(keys)}.")
    firsts: dict[Hashable, int] = {}
    numbers = np.array([firsts.setdefault(key, place) for place, key in enumerate(keys)], np.intp)
    return Repeats(numbers, numbers == np.arange(count))


def certify(scores: Values, wrong: Labels, confidence: float) -> list[Candidate]:
    """Learn then Test (Angelopoulos et al., arXiv:2110.01052), with Bonferroni's correction.

    All the bounds hold at once. Candidates lie just below fixed order statistics of the scores.
    Given such a statistic, the answers below it are an independent sample of all answers below it,
    so their count of errors is exactly binomial although the grid comes from the same scores.
    """
    order = np.argsort(scores)
    scores, errors_below = scores[order], np.concatenate([[0], wrong[order].cumsum()])
    edges = scores[np.arange(1, CANDIDATES + 1) * (len(scores) - 1) // CANDIDATES]
    accepted = np.searchsorted(scores, edges)
    bounds = _upper_bounds(errors_below[accepted], accepted, confidence)
    return _candidates(np.nextafter(edges, -math.inf), accepted, bounds)


def certify_with_repeats(
    scores: Values, wrong: Labels, confidence: float, repeats: Repeats
) -> list[Candidate]:
    """As `certify`, where a question that repeats may be popular, or may have been sampled again.

    If it is popular, the answers are independent draws of the traffic, and all of them count. If it
    was sampled again, only the first answers are independent. Each candidate gets the larger of the
    two bounds. No order statistic suits both samples, so the candidates are the scores of answers
    that are picked at random, and each is tested without that answer, or without its question.
    """
    picked = np.random.default_rng(0).permutation(len(scores))[:CANDIDATES]
    picked = picked[np.argsort(scores[picked])]
    below = scores <= scores[picked, None]  # [candidates, answers]
    as_traffic = below & (np.arange(len(scores)) != picked[:, None])
    as_questions = below & repeats.is_first & (repeats.questions != repeats.questions[picked, None])
    bounds = [
        _upper_bounds((counted & wrong).sum(1), counted.sum(1), confidence)
        for counted in (as_traffic, as_questions)
    ]
    return _candidates(scores[picked], below.sum(1), np.maximum(*bounds))


def _upper_bounds(errors: Places, counted: Places, confidence: float) -> Values:
    """Clopper and Pearson's, for one of the candidates. It is 1 where no answer is right."""
    from scipy.stats import beta

    bounds = beta.isf((1 - confidence) / CANDIDATES, errors + 1, counted - errors)
    return np.asarray(np.nan_to_num(bounds, nan=1.0))


def _candidates(thresholds: Values, accepted: Places, bounds: Values) -> list[Candidate]:
    return list(map(Candidate, thresholds.tolist(), accepted.tolist(), bounds.tolist()))


def certified_threshold(
    values: Values, wrong: Labels, max_error: float, confidence: float, repeats: Repeats | None
) -> tuple[float, dict[str, list[float]], dict[str, object]]:
    """The highest threshold within `max_error` or -inf, a policy's curve, and its counts."""
    require_extra("eval", "scipy")
    if repeats is None:
        candidates = certify(values, wrong, confidence)
    else:
        candidates = certify_with_repeats(values, wrong, confidence, repeats)
    threshold = max((c.threshold for c in candidates if c.bound <= max_error), default=-math.inf)
    knots, probabilities = error_curve(values, wrong)
    counts = {
        "usable_wrong": int(wrong.sum()),
        "accepted_wrong": int(wrong[values <= threshold].sum()),
        "lowest_max_error": min(candidate.bound for candidate in candidates),
        "candidates": [[candidate.accepted, candidate.bound] for candidate in candidates],
    }
    return threshold, {"score": knots.tolist(), "probability": probabilities.tolist()}, counts


def threshold_accepting(scores: Values, count: int) -> float:
    """The one that accepts `count` of the scores, or as near to that as their ties allow."""
    distinct, sizes = np.unique(scores, return_counts=True)
    between = distinct[:-1] / 2 + distinct[1:] / 2
    thresholds, accepted = [-math.inf, *between, distinct[-1]], np.r_[0, sizes.cumsum()]
    return float(thresholds[abs(accepted - count).argmin()])


def error_curve(scores: Values, wrong: Labels) -> tuple[Values, Values]:
    """Knots (score, probability of error) of a centred isotonic regression.

    One wrong answer is added at the lowest score and one right one at the highest, so that no
    run of luck at either end is reported as certainty.
    """
    from scipy.optimize import isotonic_regression

    scores = np.concatenate([scores, [scores.min(), scores.max()]])
    distinct, places, counts = np.unique(scores, return_inverse=True, return_counts=True)
    rates = np.bincount(places, np.concatenate([wrong, [1, 0]])) / counts
    fit = isotonic_regression(rates, weights=counts)
    starts, ends = fit.blocks[:-1], fit.blocks[1:]
    return distinct[(starts + ends - 1) // 2], fit.x[starts]


def checked_labels(given: ArrayLike, count: int) -> Labels:
    """`count` labels as bools. Raises ValueError for any other shape or value."""
    labels = np.asarray(given)
    if labels.shape != (count,):
        raise ValueError(f"wrong needs one label for each of {count} answers, not {labels.shape}.")
    if odd := [label for label in labels.tolist() if label not in (0, 1)]:
        raise ValueError(f"Each label in wrong must be True or False, not {odd[0]!r:.60}.")
    return labels.astype(bool)


def single_signal(answer: Judged, name: str) -> float:
    """Any of `SIGNALS` but the combined one. Raises ValueError if the answer lacks it."""
    if name == "score":
        return answer.score
    if name not in (signals := answer.signals):
        remedy = _REMEDIES.get(name, "")
        has = ", ".join(known for known in SIGNALS if known in {"score", *signals})
        raise ValueError(f"An answer does not have the signal {name}, only {has}{remedy}.")
    return signals[name]


def features_of(answer: Judged) -> dict[str, float]:
    """What the combined signal may learn from."""
    signals = {**answer.signals, "score": answer.score}
    return {
        **{n: signals[n] for n in SIGNALS if n in signals and n not in _NOT_COMBINED},
        **{f"peak_alignment.{name}": value for name, value in answer.peak_alignment.items()},
        **{f"readout_shares.{name}": value for name, value in answer.readout_shares.items()},
    }


def columns_of(features: Sequence[Mapping[str, float]]) -> dict[str, Values]:
    """Name -> [N], for the features that all the answers have as numbers."""
    columns = {name: np.array([f.get(name, math.nan) for f in features]) for name in features[0]}
    return {name: column for name, column in columns.items() if np.isfinite(column).all()}


@dataclass(frozen=True)
class Combination:
    """A sum of one curve for each feature. It is data, and is applied with NumPy alone.

    Attributes:
        curves: Feature -> its rising knots, and what it adds at each. It is level beyond them.
    """

    curves: Mapping[str, Sequence[Sequence[float]]]

    @classmethod
    def fit(cls, columns: Mapping[str, Values], wrong: Labels) -> Combination:
        """A logistic regression on each feature's normal score, which no outlier can sway."""
        from scipy.stats import norm, percentileofscore
        from sklearn.linear_model import LogisticRegression

        if min(wrong.sum(), (~wrong).sum()) < FEWEST_OF_A_CLASS:
            raise ValueError(
                f"The combined signal learns from {len(wrong)} of the answers, of which "
                f"{wrong.sum()} are wrong. It needs {FEWEST_OF_A_CLASS} right ones and as many "
                "wrong ones; label more, or choose a single signal."
            )
        normal = {}
        for name, column in columns.items():
            if len(knots := np.unique(np.quantile(column, _KNOTS))) > 1:
                ranks = percentileofscore(column, knots, "mean") / 100
                normal[name] = knots, norm.ppf(0.01 + 0.98 * ranks)
        if len(normal) < 2:
            raise ValueError(
                f"There is nothing to combine: of these answers' readings, {list(normal)} vary."
            )
        table = np.array([np.interp(columns[name], *curve) for name, curve in normal.items()]).T
        strengths = abs((wrong - wrong.mean()) @ table) / table.std(0)
        scales = np.where(np.arange(len(normal)) == strengths.argmax(), _HEAD_START, 1)
        [weights] = LogisticRegression(C=_INVERSE_PENALTY).fit(table * scales, wrong).coef_ * scales
        return cls(
            {
                name: [knots.tolist(), (weight * scores).tolist()]
                for (name, (knots, scores)), weight in zip(normal.items(), weights, strict=True)
            }
        )

    def __call__(self, features: Mapping[str, float] | Mapping[str, Values]) -> Values:
        """The signal of one answer's features, or of columns of them. NaN in any gives NaN."""
        if missing := [name for name in self.curves if name not in features]:
            raise ValueError(f"The combined signal reads {missing[0]}, which this answer lacks.")
        total: Values = np.sum(
            [np.interp(features[n], x, y) for n, (x, y) in self.curves.items()], 0
        )
        return total

    def __post_init__(self) -> None:
        for curve in dict(self.curves).values():
            knots, added = np.array(curve, dtype=float)
            if not (len(knots) > 1 and (np.diff(knots) > 0).all() and np.isfinite(added).all()):
                raise ValueError("each curve of combination must pair rising knots with numbers.")
        if not self.curves:
            raise ValueError("combination is empty.")


class Number(Summary):
    """A plain number that was given in place of a trace."""


def as_judged(given: Any, signal: str | None) -> Judged:
    """A trace or a summary as it is, and a plain number as a `Number`."""
    if isinstance(given, Judged):
        return given
    number = given.item() if getattr(given, "ndim", None) == 0 else given
    if not isinstance(number, numbers.Real):
        raise TypeError(f"An answer must be a Trace or a score, not {given!r:.60}.")
    if signal == COMBINED:
        raise TypeError("The combined signal takes traces, since it reads more than one number.")
    return Number(score=float(number), has_nan=not math.isfinite(number))


def signal_of(answer: Judged, signal: str | None, combination: Combination | None) -> float:
    """What a policy with this signal, and with any combination, holds against its threshold."""
    if combination is not None:
        return float(combination(features_of(answer)))
    return single_signal(answer, "score" if isinstance(answer, Number) else signal or "score")


def reads_grounding(signal: str | None, combination: Combination | None) -> bool:
    """Whether a policy with this signal, and with any combination, needs `ungrounded`."""
    return signal == UNGROUNDED or (combination is not None and UNGROUNDED in combination.curves)


def learn_from_half(
    answers: Sequence[Judged], wrong: Labels, usable: Places, is_first: Labels
) -> tuple[Combination, Places]:
    """The combination, and the other half of the `usable` places. The split looks at no label.

    It learns only from first answers, so that it has seen no question whose first answer is left.
    """
    require_extra("eval", "sklearn")
    half, rest = np.array_split(np.random.default_rng(0).permutation(len(usable)), 2)
    taught = half[is_first[usable[half]]]
    columns = columns_of([features_of(answers[place]) for place in usable])
    of_the_taught = {name: column[taught] for name, column in columns.items()}
    return Combination.fit(of_the_taught, wrong[usable[taught]]), usable[rest]
