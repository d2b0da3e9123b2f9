"""Scores a run's answers with each rival: python -m benchmarks.quality.rivals RUN QUESTIONS

It writes RUN/rivals.jsonl, for `ulens-fast eval --scored`. Each method's result is kept, so the
same command resumes.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ulens_fast.files.formats import write_atomically

from ..subject import Subject
from . import sampled
from .feature_gaps import feature_gaps
from .p_true import p_true
from .tokur import tokur


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("questions")
    parser.add_argument("--space", help="if the run was given one")
    arguments = parser.parse_args()
    subject = Subject.of(arguments.run, arguments.questions, arguments.space)

    def stage(name: str, compute: Callable[[], list[Any]]) -> list[Any]:
        path = arguments.run / f"rival-{name}.json"
        if not path.exists():
            wall, cpu = time.perf_counter(), time.process_time()
            saved = {"values": compute()}
            saved |= {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
            write_atomically(path, json.dumps(saved).encode())
        saved = json.loads(path.read_text())
        wall, cpu = (saved[clock] / len(saved["values"]) for clock in ("wall", "cpu"))
        print(f"{name}: {wall:.2f} s and {cpu:.2f} CPU s an answer", flush=True)
        return list(saved["values"])

    drawn = stage("samples", lambda: sampled.draw(subject))
    methods = {
        "p_true": lambda: p_true(subject),
        "tokur": lambda: tokur(subject),
        "feature_gaps": lambda: feature_gaps(subject),
        "sentence_sar": lambda: sampled.sentence_sars(drawn),
        "semantic_entropy": lambda: sampled.semantic_entropies(drawn),
    }
    scores = {name: stage(name, compute) for name, compute in methods.items()}
    with (arguments.run / "rivals.jsonl").open("w") as file:
        for index, record in enumerate(subject.records):
            baselines = record["baselines"] | {name: found[index] for name, found in scores.items()}
            print(json.dumps(record | {"baselines": baselines}), file=file)


main()
