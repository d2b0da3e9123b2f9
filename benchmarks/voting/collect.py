"""Samples every question, and writes each sample's vote and signals to results/. It resumes.

python -m benchmarks.voting.collect triviaqa|gsm8k QUESTIONS_FILE WORK_FOLDER
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ulens_fast import Trace
from ulens_fast.evaluation.grading.words import bare, words
from ulens_fast.evaluation.questions import Question

from ..answering import answer, write_table
from ..readings.ragged import GREEDY
from .samples import results_of
from .sets import MODEL, SAMPLES, SETS, TEMPERATURE
from .stopping import WINDOW, stops, windows

_KEPT = ("length", "score", "max_entropy", "mean_nll", "self_certainty", "deepconf")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def vote_of(text: str, grader: str) -> str:
    """The words, or the last number of the last box, or else of the whole answer."""
    if grader == "short":
        return bare(words(text))
    text = re.sub(r"(?<=\d)(,|\{,\})(?=\d{3})", "", text)
    boxed = text.rpartition("\\boxed{")[2].partition("}")[0] if "\\boxed{" in text else ""
    numbers = _NUMBER.findall(boxed) or _NUMBER.findall(text)
    return f"{float(numbers[-1]):.12g}" if numbers else ""


def _row(question: Question, trace: Trace) -> dict[str, Any]:
    """An answer that was cut off has no vote."""
    text = "".join(trace.tokens[:-1]) if trace.finish_reason == "stop" else ""
    vote = vote_of(text, question.grader)
    if question.grader == "short":
        right = bool(vote) and question.is_wrong(text) is False
    else:
        right = vote == vote_of(question.answer, question.grader)
    signals = {name: trace.signals[name] for name in _KEPT}
    groups = np.sort(windows(trace.top_logprob) if len(trace) > WINDOW else [signals["deepconf"]])
    return {
        "vote": vote,
        "right": int(right),
        **signals,
        "deepconf_worst_tenth": groups[-max(1, len(groups) // 10) :].mean(),
    }


def main(name: str, path: str, work: str) -> None:
    chosen, draws = SETS[name], [*range(SAMPLES), GREEDY]
    asked = [(part, q) for part, questions in chosen.parts(path).items() for q in questions]
    chats = [{f"{q.id}-{draw}": chosen.chat(q) for draw in draws} for _, q in asked]
    traces = answer(MODEL, chats, Path(work, f"{name}.jsonl"), chosen.budget, TEMPERATURE)
    rows = [
        {"part": part, "id": q.id, "draw": draw, **_row(q, traces[f"{q.id}-{draw}"])}
        for part, q in asked
        for draw in draws
    ]
    in_order = [traces[f"{row['id']}-{row['draw']}"] for row in rows]
    for setting, allowed in stops(in_order, np.arange(len(rows)) // len(draws)).items():
        for row, tokens in zip(rows, allowed, strict=True):
            row[setting] = tokens
    write_table(results_of(name), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
