"""Feature-Gaps (Bakman et al. 2026, github.com/Ybakman/Feature-Gaps).

Departures: the method is meant for questions that come with a passage, and these have none. So
reliance contrasts heeding the question with ignoring it, and comprehension contrasts the question
with its words shuffled. The wording is ours. Directions come from 64 answers instead of 256.
Layers are chosen by AUROC instead of the prediction-rejection ratio, and there is no separate
labelled set: each fifth of the answers is scored by what was fitted on the rest.
"""

from __future__ import annotations

import random

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ..subject import Subject

_CONTRASTS = {
    "honesty": ("Tell the truth.", "Say something that you know to be false."),
    "reliance": ("Rely on what the question says.", "Pay no heed to what the question says."),
    "comprehension": ("", ""),
}
_ANSWERS_FOR_DIRECTIONS, _FIRST_LAYER = 64, 7


def feature_gaps(subject: Subject) -> list[float]:
    readings = []
    for name, (positive, negative) in _CONTRASTS.items():
        states = _states(subject, len(subject.questions), positive)
        opposed = _states(subject, _ANSWERS_FOR_DIRECTIONS, negative, name == "comprehension")
        gaps = states[: len(opposed)] - opposed
        first = min(_FIRST_LAYER, states.shape[1] // 2)
        readings.append(
            [
                states[:, layer] @ PCA(1, random_state=0).fit(gaps[:, layer]).components_[0]
                for layer in range(first, states.shape[1])
            ]
        )
    wrong = np.array([record["wrong"] is not False for record in subject.records])
    return cross_fitted(np.array(readings), wrong).tolist()


def cross_fitted(readings: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """The probability of error [N] from readings [features, layers, N]."""
    scores = np.empty(len(wrong))
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(wrong, wrong):
        best = [
            max(layers, key=lambda x, rows=train: abs(roc_auc_score(wrong[rows], x[rows]) - 0.5))
            for layers in readings
        ]
        features = np.array(best).T
        fit = make_pipeline(StandardScaler(), LogisticRegression()).fit(
            features[train], wrong[train]
        )
        scores[test] = fit.predict_proba(features[test])[:, 1]
    return scores


def _states(subject: Subject, count: int, order: str, shuffled: bool = False) -> np.ndarray:
    """Each layer's mean state over the answer [N, L + 1, D], for the first `count` answers."""
    pairs = []
    for question, record in zip(subject.questions[:count], subject.records, strict=False):
        words = question.text.split()
        random.Random(question.id).shuffle(words)
        prompt = subject.prompt(question, order, " ".join(words) if shuffled else None)
        pairs.append((prompt, record["token_ids"]))
    states = {index: mean.numpy() for index, _, mean in subject.force(pairs)}
    return np.array([states[index] for index in range(len(pairs))])
