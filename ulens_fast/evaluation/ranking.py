"""How well scores rank wrong answers above right ones, with paired intervals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core.certificate import Labels, Values
from ..core.signals import Combination, checked_labels

METRICS = ("auroc", "auprc", "aurc")
LENGTH_BINS, SMALLEST_BIN = 10, 20
RESAMPLES, CONFIDENCE = 1000, 0.95
FOLDS, REPEATS = 5, 3
_CELLS_AT_ONCE = 2**17  # so that they stay in the processor's cache
_FEWEST_AT_ONCE = 32  # samples, over which each sort is shared

Counts = NDArray[np.intp]


class Estimate(TypedDict):
    """A method's metric, and the first method's lead over it. It is positive if that is better."""

    value: float
    interval: list[float]
    lead: float
    lead_interval: list[float]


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
    values = _checked_numbers(scores, "scores")
    labels = checked_labels(wrong, len(values))
    require_both_classes(labels)
    if lengths is not None:
        lengths = _checked_numbers(lengths, "lengths", len(values))
    once = np.ones((1, len(values)), np.intp)
    [result] = _over_bins(values, labels, once, _bins(len(values), lengths))
    if np.isnan(result).any():
        raise ValueError(
            f"No length bin holds {SMALLEST_BIN} answers with both right and wrong ones among "
            f"them; controlling for length takes about {LENGTH_BINS * SMALLEST_BIN} answers, "
            f"and there are {len(values)}."
        )
    return dict(zip(METRICS, result.tolist(), strict=True))


def length_bins(lengths: Values) -> list[Counts]:
    """The rows of each quantile bin that is large enough to count."""
    edges = np.quantile(lengths, np.linspace(0, 1, LENGTH_BINS + 1))
    places = np.searchsorted(edges[1:-1], lengths, side="right")
    bins = [np.flatnonzero(places == place) for place in range(LENGTH_BINS)]
    return [rows for rows in bins if len(rows) >= SMALLEST_BIN]


def _bins(count: int, lengths: Values | None) -> list[Counts]:
    return [np.arange(count)] if lengths is None else length_bins(lengths)


def _over_bins(scores: Values, wrong: Labels, copies: Counts, bins: list[Counts]) -> Values:
    """`weighted_metrics` of each bin, and then their mean by size where they are defined."""
    total, sizes = np.zeros((2, len(copies), len(METRICS)))
    for rows in bins:
        part = copies[:, rows]
        values = weighted_metrics(scores[rows], wrong[rows], part)
        size = np.where(np.isnan(values), 0, part.sum(1, keepdims=True))
        total += np.nan_to_num(values) * size
        sizes += size
    with np.errstate(invalid="ignore"):
        mean: Values = total / sizes
    return mean


def weighted_metrics(scores: Values, wrong: Labels, copies: Counts) -> Values:
    """The metrics [R, 3] of R samples, where sample r has copies[r, i] of answer i.

    One sort serves all the samples, where scikit-learn would take minutes over a report's
    bootstrap. NaN stands where a metric is undefined.
    """
    order = np.argsort(scores)
    faults = order[wrong[order]]
    levels = np.unique(scores[faults])  # every metric is a sum over the wrong answers, by these

    def below_and_at(rows: Counts) -> tuple[Counts, Counts, Counts]:
        """How many copies of the sorted `rows` lie below each level and at it, and their total."""
        running = np.zeros((len(rows) + 1, len(copies)), np.intp)
        np.cumsum(copies.T[rows], axis=0, out=running[1:])
        below = running[np.searchsorted(scores[rows], levels, "left")]
        return below, running[np.searchsorted(scores[rows], levels, "right")] - below, running[-1]

    below, size, total = below_and_at(order)
    errors_below, errors, total_errors = below_and_at(faults)
    rights_below = below - errors_below + (size - errors) / 2
    precision = (total_errors - errors_below) / np.maximum(total - below, 1)
    # An error after n answers adds 1 / k to the error rate of the first k, for each k above n. That
    # is a difference of harmonic numbers, which is averaged over the places that it ties for.
    harmonic = np.append(0, np.cumsum(1 / np.arange(1, total.max() + 1)))
    summed = np.append(0, np.cumsum(harmonic))
    risk = harmonic[total] - (summed[below + size] - summed[below]) / np.maximum(size, 1)

    sums = [(errors * part).sum(0) for part in (rights_below, precision, risk)]
    with np.errstate(invalid="ignore"):
        result: Values = np.divide(
            sums, [total_errors * (total - total_errors), total_errors, total]
        )
    return result.T


def errors_among_lowest(scores: Values, wrong: Labels, counts: Counts) -> Values:
    """How many of the lowest `counts` scores are of wrong answers, over every order of ties."""
    _, group, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    errors = np.bincount(group, weights=wrong)
    return np.interp(counts, [0, *sizes.cumsum()], [0, *errors.cumsum()])


def _checked_numbers(given: ArrayLike, name: str, count: int | None = None) -> Values:
    """One float64 for each answer, none of them NaN. Errors call them `name`."""
    values = np.asarray(given, dtype=np.float64)
    if values.ndim != 1 or (count is not None and count != len(values)):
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


class Comparison:
    """Several methods' metrics, on some answers and on resamples of them.

    Questions are resampled, each with all its answers, and every method sees the same resamples.
    With `lengths`, the metrics are averaged over bins, which stay those of the whole sample.

    Attributes:
        values: Method -> metric -> its value on all the answers.
    """

    def __init__(
        self,
        scores: Mapping[str, Values],
        wrong: Labels,
        questions: Sequence[str],
        lengths: Values | None = None,
    ) -> None:
        self.values = {name: metrics(column, wrong, lengths) for name, column in scores.items()}
        self._draws = _resample(scores, wrong, _numbered(questions), _bins(len(wrong), lengths))

    def table(self, names: Sequence[str]) -> dict[str, dict[str, Estimate]]:
        """Method -> metric -> its value and interval, and the first method's lead over it.

        For AURC, a lead is the other's less the first's.
        """
        values, draws, first = self.values, self._draws, names[0]
        result: dict[str, dict[str, Estimate]] = {name: {} for name in names}
        for name in names:
            for column, metric in enumerate(METRICS):
                sign = -1 if metric == "aurc" else 1
                leads = sign * (draws[first] - draws[name])[:, column] + 0.0
                result[name][metric] = {
                    "value": values[name][metric],
                    "interval": _interval(draws[name][:, column]),
                    "lead": sign * (values[first][metric] - values[name][metric]) + 0.0,
                    "lead_interval": _interval(leads),
                }
        return result


def compare(
    scores: Mapping[str, Values],
    wrong: Labels,
    questions: Sequence[str],
    lengths: Values | None = None,
) -> dict[str, dict[str, Estimate]]:
    """The table of a `Comparison`, in the order of `scores`."""
    return Comparison(scores, wrong, questions, lengths).table(list(scores))


def _numbered(questions: Sequence[str]) -> Counts:
    """Each answer's question, as a number from 0."""
    # Not np.unique, whose array would give every name the room of the longest.
    numbers = {name: number for number, name in enumerate(sorted(set(questions)))}
    return np.array([numbers[name] for name in questions])


def _resample(
    scores: Mapping[str, Values], wrong: Labels, question_of: Counts, bins: list[Counts]
) -> dict[str, Values]:
    """Each method's metrics [RESAMPLES, 3]."""
    random, count = np.random.default_rng(0), int(question_of.max()) + 1
    parts: dict[str, list[Values]] = {name: [] for name in scores}
    at_once = max(_FEWEST_AT_ONCE, _CELLS_AT_ONCE // len(wrong))
    for start in range(0, RESAMPLES, at_once):
        samples = min(at_once, RESAMPLES - start)
        copies = random.multinomial(count, np.full(count, 1 / count), samples)[:, question_of]
        copies = np.asfortranarray(copies)  # which keeps each answer's counts together
        for name, column in scores.items():
            parts[name].append(_over_bins(column, wrong, copies, bins))
    return {name: np.concatenate(found) for name, found in parts.items()}


def _interval(draws: Values) -> list[float]:
    """Over the resamples in which the metric is defined."""
    tail = (1 - CONFIDENCE) / 2
    return list(np.nanquantile(draws, [tail, 1 - tail]).tolist())


def cross_validated(
    columns: Mapping[str, Values], wrong: Labels, questions: Sequence[str]
) -> Values:
    """The mean over several splits. Raises ValueError where `Combination.fit` does."""
    question_of = _numbered(questions)
    random, total = np.random.default_rng(0), np.zeros(len(wrong))
    for _ in range(REPEATS):
        fold_of = random.permutation(question_of.max() + 1)[question_of] % FOLDS
        for fold in np.unique(fold_of):
            held = fold_of == fold
            taught = {name: column[~held] for name, column in columns.items()}
            total[held] += Combination.fit(taught, wrong[~held])(columns)[held]
    return total / REPEATS
