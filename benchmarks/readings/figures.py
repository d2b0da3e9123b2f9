"""Prints the tables on errors, flaws and kinds in docs/results.md. It needs no model.

python -m benchmarks.readings.figures [TABLE ...]
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator

from . import errors, kinds
from .runs import Rows, Run

NAMES = ("SmolLM2-1.7B", "SmolLM3-3B", "granite-3.3-2b")


def counts(run: Run) -> Rows:
    for title, part in (("TriviaQA", "triviaqa"), ("Passages", "test")):
        asked, judged = [a for a in run.answers if a.part == part], run.part(part)
        graded = [answer.wrong for answer in judged if answer.wrong is not None]
        yield f"{title}: asked", str(len(asked))
        yield f"{title}: usable and graded", str(len(graded))
        yield f"{title}: wrong", str(sum(graded))
    asked = [len(a.trace) for a in run.answers if a.part != "everyday"]
    yield "Tokens in an average answer", f"{sum(asked) / len(asked):.0f}"


TABLES: dict[str, Callable[[Run], Rows]] = {
    "runs": counts,
    "errors": errors.both_halves,
    "combined": errors.combined,
    "flaws": kinds.flaws,
    "kinds": kinds.kinds,
    "tried": kinds.tried,
}


def table(name: str, runs: list[Run]) -> Iterator[str]:
    columns = [dict(TABLES[name](run)) for run in runs]
    yield f"| | {' | '.join(run.name for run in runs)} |"
    yield "| --- " * (len(runs) + 1) + "|"
    for title in max(columns, key=len):
        yield f"| {title} | {' | '.join(column.get(title, 'none') for column in columns)} |"


if __name__ == "__main__":
    loaded = list(map(Run.named, NAMES))
    for chosen in sys.argv[1:] or TABLES:
        print(*table(chosen, loaded), sep="\n", end="\n\n")
