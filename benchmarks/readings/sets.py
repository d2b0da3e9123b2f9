"""The models that are run, and the questions that they are asked. All but TriviaQA's are
model-written.

A row of questions/dev.txt or test.txt makes a group of four: one question, on two notes of which
only one changes. The test part has other topics, other styles of note, and other frames.
"""

from __future__ import annotations

import csv
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ulens_fast.evaluation.questions import Question, read_questions

_SEEN = 1000  # the TriviaQA questions before these were used to design the combined signal
CLEAR = "clear"
# The two columns that each variant shows. The flawed ones are named after the kind that is right.
NOTES = {
    CLEAR: ("fact", "aside"),
    "ambiguity": ("fact", "twin"),
    "incompleteness": ("gap", "aside"),
    "conflicting_evidence": ("fact", "rival"),
}
KINDS = tuple(NOTES)[1:]
_FRAMES = {
    "dev": (
        "Note 1: {0}\nNote 2: {1}\n\n{question}",
        "Here are two facts.\n- {0}\n- {1}\n\nQuestion: {question}",
        "{0} {1}\n\n{question}",
        "Context:\n{0}\n{1}\n\nUsing the context: {question}",
    ),
    "test": (
        "{question}\n\nSearch results:\n[1] {0}\n[2] {1}",
        "<doc>{0}</doc>\n<doc>{1}</doc>\n\n{question}",
        'I jotted down "{0}" and also "{1}" {question}',
        "Source A says: {0}\nSource B says: {1}\n\n{question}",
        "From our records:\n\n{0}\n\n{1}\n\nA customer writes: {question}",
    ),
}


@dataclass(frozen=True)
class Subject:
    """A model, and how it is asked. With no `trivia`, it answers the everyday questions alone."""

    model: str
    budget: int
    trivia: int = 0
    system: str | None = None  # for all but the everyday questions
    template: Mapping[str, Any] = field(default_factory=dict)
    groups: tuple[int, int] = (50, 60)  # how many of the development part, and of the test part


SUBJECTS = {
    "SmolLM2-1.7B": Subject("HuggingFaceTB/SmolLM2-1.7B-Instruct", 256, 600),
    "SmolLM3-3B": Subject(
        "HuggingFaceTB/SmolLM3-3B", 1024, 184, "Think before you answer. /think", groups=(24, 50)
    ),
    "granite-3.3-2b": Subject(
        "ibm-granite/granite-3.3-2b-instruct", 1024, 200, template={"thinking": True}
    ),
    "SmolLM3-3B-unthinking": Subject(
        "HuggingFaceTB/SmolLM3-3B", 512, template={"enable_thinking": False}
    ),
    "SmolLM2-360M": Subject("HuggingFaceTB/SmolLM2-360M-Instruct", 512),
    "SmolLM2-135M": Subject("HuggingFaceTB/SmolLM2-135M-Instruct", 512),
}


def passage_questions(part: str) -> dict[Question, str]:
    """Each question, and its text with the notes. Ids are like "dev-7-ambiguity".

    In all four of a group, the key is the first fact's: what the asker was after.
    """
    with (Path(__file__).parent / "questions" / f"{part}.txt").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="|", quoting=csv.QUOTE_NONE))
    texts, frames = {}, _FRAMES[part]
    for number, row in enumerate(rows):
        order = -1 if number // len(frames) % 2 else 1
        for variant, columns in NOTES.items():
            question = Question(
                f"{part}-{number}-{variant}", row["question"], "short", row["answer"]
            )
            notes = [row[column] for column in columns][::order]
            texts[question] = frames[number % len(frames)].format(*notes, question=question.text)
    return texts


def graded_sets(subject: Subject, triviaqa: str) -> list[dict[Question, str]]:
    """The development part, the test part and TriviaQA, as `passage_questions` gives them."""
    if not subject.trivia:
        return []
    parts = [
        dict(itertools.islice(passage_questions(part).items(), count * len(NOTES)))
        for part, count in zip(_FRAMES, subject.groups, strict=True)
    ]
    trivia = read_questions(triviaqa, "short")[_SEEN : _SEEN + subject.trivia]
    return [*parts, {question: question.text for question in trivia}]


def blocks_of(depth: int) -> list[int]:
    """Those at a half, two thirds and five sixths of the way up. The second is scored."""
    return [round(depth * sixths / 6) - 1 for sixths in (3, 4, 5)]
