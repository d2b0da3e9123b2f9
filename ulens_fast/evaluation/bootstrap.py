"""Paired bootstrap intervals for the metrics of several scores on the same answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .ranking import (
    METRICS,
    Labels,
    Values,
    average_over_bins,
    length_bins,
    metrics,
    weighted_metrics,
)

RESAMPLES, CONFIDENCE = 1000, 0.95
_CELLS_AT_ONCE = 2**20


def compare(
    scores: Mapping[str, Values],
    wrong: Labels,
    questions: Sequence[str],
    lengths: Values | None = None,
) -> dict[str, dict[str, Any]]:
    """method -> metric -> its value and interval, and the first method's lead over it.

    Questions are resampled, each with all its answers, and every method sees the same resamples.
    Length bins stay those of the whole sample. A lead is positive where the first method is
    better, so for AURC it is the other's value less the first's.
    """
    values = {name: metrics(column, wrong, lengths) for name, column in scores.items()}
    bins = [np.arange(len(wrong))] if lengths is None else length_bins(lengths)
    draws = _resample(scores, wrong, numbered(questions), bins)
    first = next(iter(scores))
    result: dict[str, dict[str, Any]] = {name: {} for name in scores}
    for name in scores:
        for column, metric in enumerate(METRICS):
            sign = -1 if metric == "aurc" else 1
            result[name][metric] = {
                "value": values[name][metric],
                "interval": _interval(draws[name][:, column]),
                "lead": sign * (values[first][metric] - values[name][metric]) + 0.0,
                "lead_interval": _interval(sign * (draws[first] - draws[name])[:, column] + 0.0),
            }
    return result


def numbered(questions: Sequence[str]) -> NDArray[np.intp]:
    """Each answer's question, as a number from 0."""
    # Not np.unique, whose array would give every name the room of the longest.
    numbers = {name: number for number, name in enumerate(sorted(set(questions)))}
    return np.array([numbers[name] for name in questions])


def _resample(
    scores: Mapping[str, Values],
    wrong: Labels,
    question_of: NDArray[np.intp],
    bins: list[NDArray[np.intp]],
) -> dict[str, Values]:
    """Each method's metrics [RESAMPLES, 3]."""
    random, count = np.random.default_rng(0), int(question_of.max()) + 1
    parts: dict[str, list[Values]] = {name: [] for name in scores}
    at_once = max(1, _CELLS_AT_ONCE // len(wrong))
    for start in range(0, RESAMPLES, at_once):
        drawn = random.multinomial(
            count, np.full(count, 1 / count), min(at_once, RESAMPLES - start)
        )
        copies = [drawn[:, question_of[rows]] for rows in bins]
        sizes = np.array([part.sum(1, keepdims=True) for part in copies])
        for name, column in scores.items():
            by_bin = [
                weighted_metrics(column[rows], wrong[rows], part)
                for rows, part in zip(bins, copies, strict=True)
            ]
            parts[name].append(average_over_bins(np.array(by_bin), sizes))
    return {name: np.concatenate(found) for name, found in parts.items()}


def _interval(draws: Values) -> list[float]:
    """Over the resamples in which the metric is defined."""
    tail = (1 - CONFIDENCE) / 2
    return list(np.nanquantile(draws, [tail, 1 - tail]).tolist())
