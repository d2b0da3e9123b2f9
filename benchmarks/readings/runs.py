"""A stored run as the tables use it, and their intervals."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ulens_fast import Trace
from ulens_fast.core.reading import Reading
from ulens_fast.core.summary import why_not_judged
from ulens_fast.evaluation.ranking import RESAMPLES
from ulens_fast.evaluation.running import random_basis
from ulens_fast.view.report_text import estimate

from .stored import RANDOM, Stored, load

Rows = Iterator[tuple[str, str]]  # each row's title, and one run's cell


@dataclass(frozen=True)
class Run:
    name: str
    answers: list[Stored]
    rule: str  # the commoner one

    @classmethod
    def named(cls, name: str) -> Run:
        answers = load(name)
        [(rule, _)] = Counter(answer.trace.readout_at for answer in answers).most_common(1)
        return cls(name, answers, rule)

    def part(self, part: str) -> list[Stored]:
        """Its usable answers: finished, unflagged, and read by the run's rule."""
        return [
            a
            for a in self.answers
            if (a.part, a.trace.readout_at) == (part, self.rule) and not why_not_judged(a.trace, ())
        ]


def at_random(answer: Stored, seed: int) -> Trace:
    """The trace as one of the random bases would have read its readout and its peaks."""
    trace, [state, _] = answer.trace, answer.states
    readout = state @ random_basis(len(state), len(trace.names), seed).numpy()
    return dataclasses.replace(
        trace,
        readout_alignment=readout,
        readout_cone=float(Reading(trace.names, "", readout).cone),
        alignment=np.array([answer.others[RANDOM[seed]]], np.float32),
    )


def share(answers: Sequence[Stored], holds: Sequence[bool] | np.ndarray) -> str:
    """With an interval from resampling whole groups."""
    if not len(answers):
        return "none"
    _, group = np.unique([answer.group for answer in answers], return_inverse=True)
    hits, sizes = np.bincount(group, np.array(holds, float)), np.bincount(group)
    drawn = np.random.default_rng(0).integers(len(sizes), size=(RESAMPLES, len(sizes)))
    interval = np.quantile(hits[drawn].sum(1) / sizes[drawn].sum(1), [0.025, 0.975])
    return estimate(float(np.mean(holds)), interval.tolist())


def spread(values: Sequence[float]) -> str:
    """Over the random bases: the mean, and the range."""
    return f"{100 * np.mean(values):.1f} ({100 * min(values):.1f} to {100 * max(values):.1f})"
