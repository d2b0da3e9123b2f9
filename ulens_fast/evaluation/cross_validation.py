"""The combined signal of each answer, from fits that saw no answer to its question."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..core.calibration import Labels, Values
from ..core.signals import Combination
from .bootstrap import numbered

FOLDS, REPEATS = 5, 3


def cross_validated(
    columns: Mapping[str, Values], wrong: Labels, questions: Sequence[str]
) -> Values:
    """The mean over several splits. Raises ValueError where `Combination.fit` does."""
    question_of = numbered(questions)
    random, total = np.random.default_rng(0), np.zeros(len(wrong))
    for _ in range(REPEATS):
        fold_of = random.permutation(question_of.max() + 1)[question_of] % FOLDS
        for held in (fold_of == fold for fold in np.unique(fold_of)):
            taught = {name: column[~held] for name, column in columns.items()}
            total[held] += Combination.fit(taught, wrong[~held])(columns)[held]
    return total / REPEATS
