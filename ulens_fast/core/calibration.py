"""The statistics behind a policy: a certified threshold, and a probability of error."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..extras import require_extra

Values = NDArray[np.float64]
Labels = NDArray[np.bool_]

CANDIDATES = 20


class Candidate(NamedTuple):
    """A threshold, how many answers it accepts, and the error rate that is certified for it."""

    threshold: float
    accepted: int
    bound: float


def certify(scores: Values, wrong: Labels, confidence: float) -> list[Candidate]:
    """Learn then Test (Angelopoulos et al., arXiv:2110.01052), with Bonferroni's correction.

    All the bounds hold at once. Candidates lie just below fixed order statistics of the scores.
    Given such a statistic, the answers below it are an independent sample of all answers below it,
    so their count of errors is exactly binomial although the grid comes from the same scores.
    """
    from scipy.stats import beta

    order = np.argsort(scores)
    scores, errors_below = scores[order], np.concatenate([[0], wrong[order].cumsum()])
    edges = scores[np.arange(1, CANDIDATES + 1) * (len(scores) - 1) // CANDIDATES]
    accepted = np.searchsorted(scores, edges)
    errors = errors_below[accepted]
    # Clopper and Pearson's upper bound. It is NaN where no accepted answer is right.
    bounds = beta.isf((1 - confidence) / CANDIDATES, errors + 1, accepted - errors)
    columns = np.nextafter(edges, -math.inf), accepted, np.nan_to_num(bounds, nan=1.0)
    return list(map(Candidate, *(column.tolist() for column in columns)))


def certified_threshold(
    values: Values, wrong: Labels, max_error: float, confidence: float
) -> tuple[float, dict[str, list[float]], dict[str, Any]]:
    """The highest threshold within `max_error` or -inf, a policy's curve, and its counts."""
    require_extra("eval", "scipy")
    candidates = certify(values, wrong, confidence)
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
    return float(
        [-math.inf, *between, distinct[-1]][abs(np.r_[0, sizes.cumsum()] - count).argmin()]
    )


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
