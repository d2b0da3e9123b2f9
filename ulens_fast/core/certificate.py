"""The statistics that give a policy its threshold. docs/certificate.md has the proof."""

from __future__ import annotations

import bisect
import math
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..extras import require_extra

Values = NDArray[np.float64]
Labels = NDArray[np.bool_]
Places = NDArray[np.intp]

ERROR_RATES = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)  # those that a fit reports on
_STARTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # shares of the answers, where tests may begin
_STEPS = 1000  # between the error rates 0 and 1, in the search for the lowest


def first_answers(questions: Sequence[Hashable] | None, count: int) -> Labels:
    """Whether each answer is the first to its question. By default, each has its own question."""
    keys = range(count) if questions is None else list(questions)
    if len(keys) != count:
        raise ValueError(f"questions needs one key for each of {count} answers, not {len(keys)}.")
    firsts: dict[Hashable, int] = {}
    return np.array([firsts.setdefault(key, place) == place for place, key in enumerate(keys)])


def starts_of(count: int, max_error: float, risk: float) -> dict[int, float]:
    """The number of answers at which tests may begin -> the part of `risk` that joins there.

    The lowest starts, at which even one wrong answer would be too many, pass their parts on.
    The halfway start does so only if it cannot pass at all, since the one after it tests every
    answer, and so gains nothing from the signal.
    """
    from scipy.special import bdtr

    starts: dict[int, float] = {}
    part = 0.0
    for share in _STARTS:
        start = int(share * (count - 1))
        part += risk / len(_STARTS)
        errors = 0 if share == 1 / 2 else 1
        may_pass = start > errors and bdtr(errors, start, max_error) <= part
        if starts or share == 1 or may_pass:
            starts[start] = starts.get(start, 0) + part
            part = 0
    return starts


def certified_counts(errors: Places, max_error: float, risk: float) -> Labels:
    """For each k, whether the thresholds that accept the k lowest of N answers are certified.

    Exact binomial tests run upwards from each start, one answer at a time, until one fails. A run
    that reaches the next start goes on at the sum of both levels. This is Learn then Test
    (Angelopoulos et al., arXiv:2110.01052), with the fallback procedure of Wiens (2003).

    Args:
        errors: [N + 1], how many of the k lowest answers are wrong.
        max_error: The share of accepted answers that may be wrong.
        risk: The chance that any certified threshold may break that bound.
    """
    from scipy.special import bdtr

    count = len(errors) - 1
    certified, level = np.zeros(count + 1, bool), 0.0
    starts = starts_of(count, max_error, risk) if count else {}
    for start, end in zip(starts, [*starts, count][1:], strict=True):
        if not level and bdtr(errors[start], start, max_error) > starts[start]:
            continue
        level += starts[start]
        tested = np.arange(start + 1, end + 1)
        passes = bdtr(errors[tested], tested, max_error) <= level
        certified[tested] = np.logical_and.accumulate(passes)
        if not certified[end]:
            level = 0
    return certified


class Certifier:
    """Finds the thresholds that some labelled answers certify.

    A question that repeats may be a popular one, and then all the answers are independent draws of
    the traffic. Or it may have been sampled again, and then only the first answers are. So a
    threshold must be certified in both ways.
    """

    def __init__(self, values: Values, wrong: Labels, is_first: Labels, confidence: float) -> None:
        require_extra("eval", "scipy")
        self._risk, self._distinct = 1 - confidence, np.unique(values)
        self._samples = [self._ranked(values, wrong)]
        if not is_first.all():
            self._samples.append(self._ranked(values[is_first], wrong[is_first]))

    def threshold(self, max_error: float) -> float:
        """The highest that is certified, or -inf. It lies just below the first value left out."""
        passes = [
            certified_counts(errors, max_error, self._risk)[counts]
            for errors, counts in self._samples
        ]
        places = np.flatnonzero(np.all(passes, 0))
        if not len(places):
            return -math.inf
        if places[-1] == len(self._distinct) - 1:
            return float(self._distinct[-1])
        return math.nextafter(self._distinct[places[-1] + 1], -math.inf)

    def lowest_max_error(self) -> float:
        """A rate in thousandths that is certified where the one below it is not, or else 1."""
        steps = range(_STEPS)
        step = bisect.bisect(steps, False, 1, key=lambda n: self.threshold(n / _STEPS) > -math.inf)
        return step / _STEPS

    def _ranked(self, values: Values, wrong: Labels) -> tuple[Places, Places]:
        """The errors among the k lowest answers, and the k of each distinct value.

        Tied answers are shuffled, in a way that does not depend on the order that they came in.
        """
        shuffled = np.random.default_rng(0).permutation(np.lexsort((wrong, values)))
        order = shuffled[np.argsort(values[shuffled], kind="stable")]
        errors = np.concatenate([[0], wrong[order].cumsum()])
        return errors, np.searchsorted(values[order], self._distinct, "right")


def certified_threshold(
    values: Values, wrong: Labels, is_first: Labels, max_error: float, confidence: float
) -> tuple[float, dict[str, object]]:
    """The highest threshold within `max_error` or -inf, and the counts that a policy keeps."""
    certifier = Certifier(values, wrong, is_first, confidence)
    thresholds = {rate: certifier.threshold(rate) for rate in sorted({*ERROR_RATES, max_error})}
    counts = {
        "usable_wrong": int(wrong.sum()),
        "accepted_wrong": int(wrong[values <= thresholds[max_error]].sum()),
        "lowest_max_error": certifier.lowest_max_error(),
        "candidates": [[int((values <= top).sum()), rate] for rate, top in thresholds.items()],
    }
    return thresholds[max_error], counts


def threshold_accepting(scores: Values, count: int) -> float:
    """The one that accepts `count` of the scores, or as near to that as their ties allow."""
    distinct, sizes = np.unique(scores, return_counts=True)
    between = distinct[:-1] / 2 + distinct[1:] / 2
    thresholds, accepted = [-math.inf, *between, distinct[-1]], np.r_[0, sizes.cumsum()]
    return float(thresholds[abs(accepted - count).argmin()])


def error_curve(scores: Values, wrong: Labels) -> dict[str, list[float]]:
    """The "score" and "probability" of error at the knots of a centred isotonic regression.

    One wrong answer is added at the lowest score and one right one at the highest, so that no
    run of luck at either end is reported as certainty.
    """
    from scipy.optimize import isotonic_regression

    scores = np.concatenate([scores, [scores.min(), scores.max()]])
    distinct, places, counts = np.unique(scores, return_inverse=True, return_counts=True)
    rates = np.bincount(places, np.concatenate([wrong, [1, 0]])) / counts
    fit = isotonic_regression(rates, weights=counts)
    starts, ends = fit.blocks[:-1], fit.blocks[1:]
    knots = distinct[(starts + ends - 1) // 2]
    return {"score": knots.tolist(), "probability": fit.x[starts].tolist()}
