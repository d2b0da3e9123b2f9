"""The stored samples of one part, as arrays, and means over their questions."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ulens_fast.evaluation.ranking import RESAMPLES
from ulens_fast.view.report_text import estimate

from ..answering import read_table
from .sets import SAMPLES


def results_of(name: str) -> Path:
    return Path(__file__).parent / "results" / f"{name}.csv"


@dataclass(frozen=True)
class Samples:
    """Each array is [questions, SAMPLES + 1], with the greedy answer last.

    Attributes:
        votes: Equal answers to a question have the same number, and -1 is no vote.
        columns: The table's numbers, such as "right", "length" and each signal.
    """

    votes: np.ndarray
    columns: dict[str, np.ndarray]

    @classmethod
    def load(cls, name: str, part: str) -> Samples:
        rows = [row for row in read_table(results_of(name)) if row["part"] == part]
        texts = np.reshape([row["vote"] for row in rows], (-1, SAMPLES + 1))
        votes = np.where(texts == "", -1, (texts[:, :, None] == texts[:, None]).argmax(2))
        columns = {n: np.array([row[n] for row in rows], float) for n in list(rows[0])[4:]}
        return cls(votes, {name: column.reshape(votes.shape) for name, column in columns.items()})


def mean(values: np.ndarray, sign: str = "", of: np.ndarray | None = None) -> str:
    """Of each question's value, or their share `of` some counts, with a bootstrap interval."""
    of = np.ones(len(values)) if of is None else of
    if of.sum() < 10:
        return "too few"
    drawn = np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))
    interval = np.quantile(values[drawn].sum(1) / of[drawn].sum(1), [0.025, 0.975])
    return estimate(values.sum() / of.sum(), interval.tolist(), sign)
