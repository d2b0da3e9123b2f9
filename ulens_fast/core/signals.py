"""The signals that a policy can judge by."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..extras import require_extra
from .certificate import Labels, Places, Values
from .reading import BASELINES
from .summary import Judged, Summary

COMBINED, UNGROUNDED = "combined", "ungrounded"
SIGNALS = ("score", "cone", "entropy", UNGROUNDED, *BASELINES, COMBINED)
# Answers in a server's log may lack these, so the combined signal does without them.
_NOT_COMBINED = [name for name, rival in BASELINES.items() if "logprob" in rival.reads]

_REMEDIES = {
    "deepconf": "; it takes deepconf=True, or score --deepconf",
    UNGROUNDED: "; score it again with a grounding for its readout rule, as attach(grounding=True) "
    "and score --grounding do",
}

FEWEST_OF_A_CLASS = 5  # right answers, and wrong ones, to learn from
_KNOTS = np.linspace(0, 1, 21)
# With a few hundred labels, a free regression loses about three points of AUROC to the best single
# reading. So all weights are held close to 0, and that reading's nine times less firmly.
_INVERSE_PENALTY, _HEAD_START = 0.01, 3.0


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
        from scipy.special import ndtri

        if min(wrong.sum(), (~wrong).sum()) < FEWEST_OF_A_CLASS:
            raise ValueError(
                f"The combined signal learns from {len(wrong)} of the answers, of which "
                f"{wrong.sum()} are wrong. It needs {FEWEST_OF_A_CLASS} right ones and as many "
                "wrong ones; label more, or choose a single signal."
            )
        normal = {}
        for name, column in columns.items():
            if len(knots := np.unique(np.quantile(column, _KNOTS))) > 1:
                ranks = np.mean([column < knots[:, None], column <= knots[:, None]], axis=(0, 2))
                normal[name] = knots, ndtri(0.01 + 0.98 * ranks)
        if len(normal) < 2:
            raise ValueError(
                f"There is nothing to combine: of these answers' readings, {list(normal)} vary."
            )
        table = np.array([np.interp(columns[name], *curve) for name, curve in normal.items()]).T
        strengths = abs((wrong - wrong.mean()) @ table) / table.std(0)
        scales = np.where(np.arange(len(normal)) == strengths.argmax(), _HEAD_START, 1)
        weights = logistic_weights(table * scales, wrong) * scales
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


def logistic_weights(table: Values, wrong: Labels) -> Values:
    """The weights [F] of a ridge logistic regression on `table` [N, F], with a free intercept.

    Importing scikit-learn for it would take longer than the whole of a report.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    def loss(parameters: Values) -> tuple[float, Values]:
        weights, intercept = parameters[:-1], parameters[-1]
        odds, pull = table @ weights + intercept, weights / _INVERSE_PENALTY
        errors = expit(odds) - wrong
        value = np.sum(np.logaddexp(0, odds) - wrong * odds) + pull @ weights / 2
        return value, np.append(errors @ table + pull, errors.sum())

    best: Values = minimize(loss, np.zeros(table.shape[1] + 1), jac=True, method="BFGS").x
    return best[:-1]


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
    require_extra("eval", "scipy")
    half, rest = np.array_split(np.random.default_rng(0).permutation(len(usable)), 2)
    taught = half[is_first[usable[half]]]
    columns = columns_of([features_of(answers[place]) for place in usable])
    of_the_taught = {name: column[taught] for name, column in columns.items()}
    return Combination.fit(of_the_taught, wrong[usable[taught]]), usable[rest]
