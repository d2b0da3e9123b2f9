"""Answers the quizzes, and writes each sentence's label and signals to results/. It resumes.

python -m benchmarks.spans.collect TRIVIAQA_FILE WORK_FOLDER
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ulens_fast import Span, Trace
from ulens_fast.core.spans import steps_of, words

from ..answering import answer, write_table
from .figures import MODELS, results_of
from .quizzes import STYLES, Quiz, quizzes

_BUDGET = 128
Rows = Iterator[dict[str, Any]]


def signals(trace: Trace, span: Span) -> dict[str, float]:
    """The span's doubt, and its rivals."""
    inner = [(span.start + a, span.start + b) for a, b in words(span.text)]
    if len(inner) > 1 and span.text[: inner[0][1] - span.start + 2] in ("1. ", "2. ", "3. "):
        inner.pop(0)
    rest = (inner[1][0] if len(inner) > 1 else span.start), span.end
    steps, later = steps_of(trace.tokens, [(span.start, span.end), rest])
    entropy, surprise = trace.entropy[steps], -trace.logprob[steps]
    return {
        "doubt": span.doubt,
        "score": trace.score,
        "mean_nll": surprise.mean(),
        "max_nll": surprise.max(),
        "sum_nll": surprise.sum(),
        "mean_entropy": entropy.mean(),
        "sum_entropy": entropy.sum(),
        "times_cone": (entropy * trace.cone[steps]).max(),
        "max_entropy": entropy.max(),
        "first_skipped": trace.entropy[later].max(),
        "length": len(entropy),
    }


def _sentences(task: Quiz, trace: Trace) -> Rows:
    """None, unless there is a sentence for each question."""
    if len(spans := trace.spans("sentence")) == len(task.questions):
        for span, question in zip(spans, task.questions, strict=True):
            label = {True: "wrong", False: "right", None: "ungradable"}[
                question.is_wrong(span.text)
            ]
            row = {"id": task.name, "style": task.style, "text": span.text, "label": label}
            yield row | signals(trace, span)


def main(triviaqa: str, work: str) -> None:
    asked = [*quizzes("dev", triviaqa), *quizzes("test", triviaqa)]
    by_style = [[quiz for quiz in asked if quiz.style == style] for style in STYLES]
    for model in MODELS:
        chats = [{task.name: task.chat for task in group} for group in by_style]
        path = Path(work, f"{model}-Instruct.quiz.jsonl")
        traces = answer(f"HuggingFaceTB/{model}-Instruct", chats, path, _BUDGET)
        table = [row for group in by_style for t in group for row in _sentences(t, traces[t.name])]
        write_table(results_of(model), table)


if __name__ == "__main__":
    main(*sys.argv[1:])
