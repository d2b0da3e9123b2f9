"""Replays votes on the stored samples, drawn one at a time in many random orders."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.stats import beta, rankdata

from .samples import Samples
from .sets import SAMPLES

ORDERS = np.random.default_rng(0).permuted(np.tile(np.arange(SAMPLES), (40, 1)), axis=1)


@dataclass(frozen=True)
class Outcome:
    """For each question, the mean over the orders."""

    right: np.ndarray
    tokens: np.ndarray


@dataclass(frozen=True)
class Poll:
    """The state after each draw. Every array is [questions, orders, SAMPLES]."""

    right: np.ndarray
    tokens: np.ndarray
    first: np.ndarray  # the leading answer's weight
    second: np.ndarray

    @classmethod
    def of(cls, samples: Samples, weights: np.ndarray | None = None, greedy: bool = False) -> Poll:
        """With `greedy`, that answer takes the first sample's place. Ties go to the earlier."""
        orders = np.c_[np.full(len(ORDERS), SAMPLES), ORDERS[:, 1:]] if greedy else ORDERS
        weights = np.ones(samples.votes.shape) if weights is None else weights
        cast = samples.votes[:, orders, None] == np.arange(SAMPLES + 1)
        tallies = (cast * weights[:, orders, None]).cumsum(2)
        earliest = cast.argmax(2, keepdims=True) / SAMPLES
        winners = np.where(tallies > 0, tallies * (1 - 1e-9 * earliest), -1).argmax(3)
        second, first = np.moveaxis(np.sort(tallies)[..., -2:], 3, 0)
        right = samples.columns["right"][np.arange(len(winners))[:, None, None], winners]
        return cls(
            right * (first > 0), samples.columns["length"][:, orders].cumsum(2), first, second
        )

    def after(self, count: int) -> Outcome:
        return Outcome(self.right[..., count - 1].mean(1), self.tokens[..., count - 1].mean(1))

    def until_lead(self, lead: float) -> Outcome:
        return self._until(self.first - self.second >= lead)

    def until_likely(self, chance: float) -> Outcome:
        """The Beta criterion of Adaptive-Consistency (Aggarwal et al. 2023), on plain counts."""
        counts = np.arange(SAMPLES + 1) + 1
        table = beta.sf(0.5, counts[:, None], counts)
        return self._until(table[self.first.astype(int), self.second.astype(int)] >= chance)

    def _until(self, enough: np.ndarray) -> Outcome:
        enough[..., -1] = True
        last = enough.argmax(2, keepdims=True)
        right, tokens = (
            np.take_along_axis(a, last, 2).mean((1, 2)) for a in (self.right, self.tokens)
        )
        return Outcome(right, tokens)


def percentiles(signal: np.ndarray) -> np.ndarray:
    """Each sample's rank among all of the part's, as a reference with no labels would give it."""
    return (rankdata(signal).reshape(signal.shape) - 0.5) / signal.size


def auroc_within(samples: Samples, signal: np.ndarray) -> np.ndarray:
    """For each question that has both right and wrong samples."""
    right, signal = samples.columns["right"][:, :SAMPLES] > 0, signal[:, :SAMPLES]
    pairs = ~right[:, :, None] & right[:, None]
    in_order = (np.sign(signal[:, :, None] - signal[:, None]) + 1) / 2
    mixed = pairs.any((1, 2))
    return (in_order * pairs)[mixed].sum((1, 2)) / pairs[mixed].sum((1, 2))
