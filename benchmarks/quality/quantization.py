"""One model at several quantizations: python -m benchmarks.quality.quantization [RUN...]

It prints the table in docs/comparisons.md. Given `eval` runs on the same questions, the unquantized
one first, it stores their scores beforehand.
"""

from __future__ import annotations

import csv
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from ulens_fast.evaluation.run_folder import RunFolder
from ulens_fast.files.formats import digest

STORED = Path(__file__).parent / "results" / "quantization.csv"
SIGNALS = {"U-lens": "score", "entropy alone": "mean_entropy", "random basis": "random_score"}
RESAMPLES = 1000


def store(folders: Sequence[str]) -> None:
    with STORED.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["quantization", "id", "tokens", "wrong", *SIGNALS.values()])
        for folder in folders:
            for _, record in RunFolder(Path(folder)).records():
                record["random_score"] = record["random_cone"] * record["mean_entropy"]
                wrong = np.nan if record["wrong"] is None else int(record["wrong"])
                row = [
                    record.get("quantization", "none"),
                    record["id"],
                    "t" + digest(record["token_ids"], {})[:8],
                ]
                table.writerow([*row, wrong, *(f"{record[name]:.5g}" for name in SIGNALS.values())])


def aurocs(run: np.ndarray, name: str, samples: np.ndarray) -> np.ndarray:
    graded = (drawn[~np.isnan(drawn["wrong"])] for drawn in run[samples])
    return 100 * np.array([roc_auc_score(drawn["wrong"], drawn[name]) for drawn in graded])


def shown(values: np.ndarray, form: str = ".1f") -> str:
    """The first is of the questions themselves, and the rest of resamples."""
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return f"{values[0]:{form}} [{low:{form}}, {high:{form}}]"


def main() -> None:
    if sys.argv[1:]:
        store(sys.argv[1:])
    rows = np.genfromtxt(STORED, delimiter=",", names=True, dtype=None, encoding="utf-8")
    names = dict.fromkeys(rows["quantization"].tolist())
    runs = {name: np.sort(rows[rows["quantization"] == name], order="id") for name in names}
    first = next(iter(runs.values()))
    drawn = np.random.default_rng(0).integers(len(first), size=(RESAMPLES, len(first)))
    samples = np.vstack([np.arange(len(first)), drawn])
    base = aurocs(first, "score", samples)
    for name, run in runs.items():
        assert (run["id"] == first["id"]).all()
        each = {title: aurocs(run, column, samples) for title, column in SIGNALS.items()}
        same = run["tokens"] == first["tokens"]
        moved = np.quantile(abs(run["score"] / first["score"] - 1)[same], [0.5, 0.95])
        print(f"{name}: {np.nansum(run['wrong']):.0f} wrong of {np.isfinite(run['wrong']).sum()}")
        print(*(f"  {title}: {shown(values)}" for title, values in each.items()), sep="\n")
        print(f"  the U-lens's change: {shown(each['U-lens'] - base, '+.1f')}")
        print(f"  {same.sum()} same answers, whose scores moved by {moved[0]:.1%} at the median,")
        print(f"  and by {moved[1]:.1%} at the 95th percentile")


if __name__ == "__main__":
    main()
