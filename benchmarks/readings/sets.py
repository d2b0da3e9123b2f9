"""The models that are run, and the questions that they are asked. All but TriviaQA's are
model-written.

A row of questions/dev.txt or test.txt makes a group of four: one question, on two notes of which
only one changes. The test part has other topics, other styles of note, and other frames.
"""

from __future__ import annotations

import csv
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ulens_fast.evaluation.questions import Question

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


SUBJECTS = {
    "SmolLM2-1.7B": Subject("HuggingFaceTB/SmolLM2-1.7B-Instruct", 256, 600),
    "SmolLM3-3B": Subject("HuggingFaceTB/SmolLM3-3B", 1024, 200, "Think before you answer. /think"),
    "granite-3.3-2b": Subject(
        "ibm-granite/granite-3.3-2b-instruct", 1024, 200, template={"thinking": True}
    ),
    "SmolLM3-3B-unthinking": Subject(
        "HuggingFaceTB/SmolLM3-3B", 512, template={"enable_thinking": False}
    ),
    "SmolLM2-360M": Subject("HuggingFaceTB/SmolLM2-360M-Instruct", 512),
    "SmolLM2-135M": Subject("HuggingFaceTB/SmolLM2-135M-Instruct", 512),
}


def passage_questions(part: str) -> list[Question]:
    """Ids are like "dev-7-ambiguity". In all four of a group, the key is the first fact's."""
    with (Path(__file__).parent / "questions" / f"{part}.txt").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="|", quoting=csv.QUOTE_NONE))
    questions, frames = [], _FRAMES[part]
    for number, row in enumerate(rows):
        order = -1 if number // len(frames) % 2 else 1
        for variant, columns in NOTES.items():
            notes = [row[column] for column in columns][::order]
            text = frames[number % len(frames)].format(*notes, question=row["question"])
            questions.append(Question(f"{part}-{number}-{variant}", text, "short", row["answer"]))
    return questions
