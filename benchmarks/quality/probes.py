"""Do probes trained on one benchmark carry over? python -m benchmarks.quality.probes RUN RUN...

The runs must share a model and a block. Each probe is trained on the states that the U-lens
read, with one run's labels, and tested on every other run. On its own run it is cross-validated.
Only mass-mean and logistic regression are known to be among the paper's five probes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ulens_fast.evaluation.ranking import compare
from ulens_fast.evaluation.run_folder import RunFolder
from ulens_fast.files.formats import unpack_floats
from ulens_fast.view.report_text import estimate

Probe = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # states, wrong, new states


def mass_mean(states: np.ndarray, wrong: np.ndarray, new: np.ndarray) -> np.ndarray:
    return (new - states.mean(0)) @ (states[wrong].mean(0) - states[~wrong].mean(0))


def _standardised(classifier: Any) -> Probe:
    def probe(states: np.ndarray, wrong: np.ndarray, new: np.ndarray) -> np.ndarray:
        fit = make_pipeline(StandardScaler(), classifier).fit(states, wrong)
        # Probabilities saturate on another benchmark's states, which would make ties.
        if hasattr(fit, "decision_function"):
            return fit.decision_function(new)
        return fit.predict_proba(new)[:, 1]

    return probe


PROBES: dict[str, Probe] = {
    "mass-mean": mass_mean,
    "logistic": _standardised(LogisticRegression(C=0.01, max_iter=1000)),
    "ridge": _standardised(RidgeClassifier(alpha=1000.0)),
    "25 neighbours": _standardised(KNeighborsClassifier(25, metric="cosine", weights="distance")),
    "MLP": _standardised(MLPClassifier((64,), alpha=1.0, early_stopping=True, random_state=0)),
}


def main(folders: list[Path]) -> None:
    if len({RunFolder(folder).header["settings"]["space_id"] for folder in folders}) != 1:
        sys.exit("Give runs that were read through the same space.")
    runs = {folder.name: _load(folder) for folder in folders}
    for tested, (new, labels, ids, ulens) in runs.items():
        scores = {"U-lens, untrained": ulens}
        for trained, (states, wrong, *_) in runs.items():
            for name, probe in PROBES.items():
                scores[f"{name}, trained on {trained}"] = (
                    _cross_validated(probe, new, labels)
                    if trained == tested
                    else probe(states, wrong, new)
                )
        print(f"AUROC on {tested}")
        for name, found in compare(scores, labels, ids).items():
            print(f"  {name}: {estimate(found['auroc']['value'], found['auroc']['interval'])}")


def _load(folder: Path) -> tuple[np.ndarray, np.ndarray, list[str], np.ndarray]:
    """The graded answers of the run's first seed."""
    seed = RunFolder(folder).header["settings"]["seeds"][0]
    records = [
        r for _, r in RunFolder(folder).records() if r["wrong"] is not None and r["seed"] == seed
    ]
    records.sort(key=lambda record: record["id"])
    states = np.array([unpack_floats(record["state"]) for record in records], dtype=np.float64)
    wrong, ids, scores = ([r[name] for r in records] for name in ("wrong", "id", "score"))
    return states, np.array(wrong), ids, np.array(scores)


def _cross_validated(probe: Probe, states: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    scores = np.empty(len(wrong))
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(states, wrong):
        scores[test] = probe(states[train], wrong[train], states[test])
    return scores


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
