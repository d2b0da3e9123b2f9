"""How well scores rank wrong answers above right ones."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core.calibration import Labels, Values, checked_labels

METRICS = ("auroc", "auprc", "aurc")
LENGTH_BINS, SMALLEST_BIN = 10, 20


def metrics(
    scores: ArrayLike, wrong: ArrayLike, lengths: ArrayLike | None = None
) -> dict[str, float]:
    """AUROC, AUPRC and AURC from 0 to 1, with wrong answers as the positive class.

    Tied scores count as if in random order, so the order of the rows never matters.

    Args:
        scores: [N], higher for an answer that is more likely wrong.
        wrong: [N], True or False.
        lengths: [N]. With these, each metric is averaged over ten quantile bins of length.

    Raises:
        ValueError: For NaN scores, labels of one class, or too few answers to fill a bin.

    Example:
        metrics([0.2, 1.4, 0.9], wrong=[False, True, False])["auroc"]
    """
    values = checked_numbers(scores, "scores")
    labels = checked_labels(wrong, len(values))
    require_both_classes(labels)
    if lengths is None:
        bins = [np.arange(len(values))]
    else:
        bins = length_bins(checked_numbers(lengths, "lengths", len(values)))
    result = average_over_bins(
        np.array([_metrics(values[rows], labels[rows]) for rows in bins]).reshape(-1, len(METRICS)),
        np.array([len(rows) for rows in bins])[:, None],
    )
    if np.isnan(result).any():
        raise ValueError(
            f"No length bin holds {SMALLEST_BIN} answers with both right and wrong ones among "
            f"them; controlling for length takes about {LENGTH_BINS * SMALLEST_BIN} answers, "
            f"and there are {len(values)}."
        )
    return dict(zip(METRICS, result.tolist(), strict=True))


def length_bins(lengths: Values) -> list[NDArray[np.intp]]:
    """The rows of each quantile bin that is large enough to count."""
    edges = np.quantile(lengths, np.linspace(0, 1, LENGTH_BINS + 1))
    places = np.searchsorted(edges[1:-1], lengths, side="right")
    bins = [np.flatnonzero(places == place) for place in range(LENGTH_BINS)]
    return [rows for rows in bins if len(rows) >= SMALLEST_BIN]


def average_over_bins(values: Values, sizes: NDArray[Any]) -> Values:
    """The mean over the first axis, weighted by size, of the values that are defined."""
    sizes = np.where(np.isnan(values), 0, sizes)
    with np.errstate(invalid="ignore"):
        mean: Values = (np.nan_to_num(values) * sizes).sum(0) / sizes.sum(0)
    return mean


def weighted_metrics(scores: Values, wrong: Labels, copies: NDArray[Any]) -> Values:
    """The metrics [R, 3] of R samples, where sample r has copies[r, i] of answer i.

    One sort serves all the samples, where scikit-learn would take minutes over a report's
    bootstrap. NaN stands where a metric is undefined.
    """
    from scipy.special import digamma

    order = np.argsort(scores)
    starts = np.unique(scores[order], return_index=True)[1]
    # By groups of tied scores, lowest first.
    size = np.add.reduceat(copies[:, order], starts, axis=1, dtype=np.float64)
    errors = np.add.reduceat(copies[:, order] * wrong[order], starts, axis=1, dtype=np.float64)
    size_below, errors_below = size.cumsum(1) - size, errors.cumsum(1) - errors
    total, total_errors = size.sum(1, keepdims=True), errors.sum(1, keepdims=True)

    pairs_in_order = errors * (size_below - errors_below + (size - errors) / 2)
    precision = (total_errors - errors_below) / np.maximum(total - size_below, 1)
    # Within a group, errors come at an even rate. Summing the error rate over its members leaves
    # a difference of harmonic numbers.
    harmonic = digamma(np.arange(total.max() + 1) + 1)
    span = harmonic[(size_below + size).astype(int)] - harmonic[size_below.astype(int)]
    risks = errors + (errors_below - size_below * errors / np.maximum(size, 1)) * span

    sums = np.stack([pairs_in_order.sum(1), (errors * precision).sum(1), risks.sum(1)], axis=1)
    counts = np.hstack([total_errors * (total - total_errors), total_errors, total])
    with np.errstate(invalid="ignore"):
        result: Values = sums / counts
    return result


def errors_among_lowest(scores: Values, wrong: Labels, counts: NDArray[Any]) -> Values:
    """How many of the lowest `counts` scores are of wrong answers, over every order of ties."""
    _, group, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    errors = np.bincount(group, weights=wrong)
    return np.interp(counts, [0, *sizes.cumsum()], [0, *errors.cumsum()])


def _metrics(scores: Values, wrong: Labels) -> list[float]:
    from scipy.stats import rankdata
    from sklearn.metrics import average_precision_score, roc_auc_score

    ranks = rankdata(scores)  # scikit-learn refuses infinite scores
    return [
        roc_auc_score(wrong, ranks) if 0 < wrong.sum() < len(wrong) else np.nan,
        average_precision_score(wrong, ranks) if wrong.any() else np.nan,
        weighted_metrics(scores, wrong, np.ones((1, len(scores))))[0, METRICS.index("aurc")],
    ]


def checked_numbers(given: ArrayLike, name: str, count: int | None = None) -> Values:
    """One float64 for each answer, none of them NaN. Errors call them `name`."""
    values = np.asarray(given, dtype=np.float64)
    if values.ndim != 1 or count not in (None, len(values)):
        raise ValueError(f"{name} needs one number for each answer, not shape {values.shape}.")
    if len(missing := np.flatnonzero(np.isnan(values))):
        raise ValueError(f"{name}[{missing[0]}] is NaN; leave that answer out, or give it a value.")
    return values


def require_both_classes(wrong: Labels) -> None:
    """Raises unless some answers are wrong and some right."""
    if not len(wrong):
        raise ValueError("There are no answers to rank.")
    if wrong.all() or not wrong.any():
        raise ValueError(
            f"All {len(wrong)} answers are {'wrong' if wrong[0] else 'right'}, and ranking errors "
            f"takes both kinds; add {'easier' if wrong[0] else 'harder'} questions."
        )
