"""Prints the table on spans in docs/results.md from results/. It needs no model.

python -m benchmarks.spans.figures [dev]
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ulens_fast.evaluation.ranking import compare
from ulens_fast.view.report_text import estimate

from ..answering import read_table

MODELS = ("SmolLM2-1.7B", "SmolLM2-360M")
_SHOWN = {
    "doubt": "**`Span.doubt`**",
    "score": "The whole answer's score",
    "mean_nll": "The span's mean log-probability",
    "max_nll": "The span's lowest log-probability",
}
_LIMIT = 3.0  # the guide's, chosen on the development part


def results_of(model: str) -> Path:
    return Path(__file__).parent / "results" / f"{model}.quiz.csv"


def column(model: str, part: str) -> dict[str, str]:
    """On the development part, every signal that was tried is given."""
    spans = [row for row in read_table(results_of(model)) if row["id"].startswith(part)]
    rows = [row for row in spans if row["label"] in ("wrong", "right")]
    bad = np.array([row["label"] == "wrong" for row in rows])
    titles = _SHOWN if part == "test" else {name: name for name in list(rows[0])[4:]}
    signals = {name: np.array([float(row[name]) for row in rows]) for name in titles}
    found = compare(signals, bad, [row["id"] for row in rows])
    cells = {"Sentences": str(len(bad)), "Wrong sentences": str(bad.sum())}
    for name, title in titles.items():
        cells[title] = estimate(found[name]["auroc"]["value"], found[name]["auroc"]["interval"])
    lowest, over = found["max_nll"]["auroc"], signals["doubt"] > _LIMIT
    cells["The doubt's lead over the lowest log-probability"] = estimate(
        lowest["lead"], lowest["lead_interval"], "+"
    )
    cells["Wrong ones over the limit"] = f"{over[bad].mean():.0%}"
    cells["Right ones over the limit"] = f"{over[~bad].mean():.0%}"
    cells["Sentences with no label, left out"] = str(len(spans) - len(rows))
    return cells


def table(part: str = "test") -> Iterator[str]:
    columns = {model: column(model, part) for model in MODELS}
    yield f"| | {' | '.join(columns)} |"
    yield "| --- " * (len(columns) + 1) + "|"
    for title in next(iter(columns.values())):
        yield f"| {title} | {' | '.join(cells[title] for cells in columns.values())} |"


if __name__ == "__main__":
    print(*table(*sys.argv[1:]), sep="\n")
