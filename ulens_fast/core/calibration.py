"""The statistics behind a policy: a certified threshold, and a probability of error."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..extras import require_extra

Values = NDArray[np.float64]
Labels = NDArray[np.bool_]
Places = NDArray[np.intp]

CANDIDATES = 20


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
    """For `count` answers. By default, each is to a question of its own."""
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
) -> tuple[float, dict[str, list[float]], dict[str, Any]]:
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
