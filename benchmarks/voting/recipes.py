"""Ways to decide when enough samples have been drawn, and a fair choice among them."""

from __future__ import annotations

import itertools

import numpy as np

from .samples import Samples
from .votes import Outcome, Poll, percentiles

LEADS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.25, 1.5, 2, 3)
_SIGNALS = ("score", "mean_nll", "self_certainty", "deepconf")
_FOLDS, _SPLITS = 5, 20


def by_doubt(samples: Samples, name: str = "score", power: int = 1, greedy: bool = False) -> Poll:
    return Poll.of(samples, (1 - percentiles(samples.columns[name])) ** power, greedy)


def stopped_early(samples: Samples) -> Samples:
    """As under `StopWhenUncertain` at the usual limit. A sample that it stops has no vote."""
    allowed = samples.columns["stop_usual"]
    votes = np.where(allowed < samples.columns["length"], -1, samples.votes)
    return Samples(votes, samples.columns | {"length": allowed})


def by_agreement(samples: Samples) -> list[Outcome]:
    polls = [Poll.of(samples, greedy=greedy) for greedy in (False, True)]
    leads = [poll.until_lead(lead) for poll in polls for lead in range(1, 9)]
    return leads + [poll.until_likely(p) for poll in polls for p in (0.8, 0.9, 0.95, 0.99)]


def by_doubt_too(samples: Samples) -> list[Outcome]:
    settings = itertools.product(_SIGNALS, (1, 3), (False, True))
    polls = (by_doubt(stopped_early(samples), *setting) for setting in settings)
    return [poll.until_lead(lead) for poll in polls for lead in LEADS]


def cross_validated(recipes: list[Outcome], full: Outcome) -> Outcome:
    """Each question gets the cheapest recipe that was as accurate as `full` on the other folds."""
    right = np.array([recipe.right for recipe in (*recipes, full)])
    tokens = np.array([recipe.tokens for recipe in (*recipes, full)])
    random, count = np.random.default_rng(0), len(full.right)
    chosen = np.empty((_SPLITS, count), int)
    for choices in chosen:
        for held in np.array_split(random.permutation(count), _FOLDS):
            accuracy, cost = (np.delete(table, held, 1).mean(1) for table in (right, tokens))
            choices[held] = np.where(accuracy >= accuracy[-1], cost, np.inf).argmin()
    return Outcome(*(table[chosen, np.arange(count)].mean(0) for table in (right, tokens)))
