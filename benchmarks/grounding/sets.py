"""The questions, and the prompts that ask them. None shares a wording with the fit's corpus."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ulens_fast.models.chat import Message

Row = dict[str, Any]

_EXAMPLES = (
    ("The night train to Trieste has six coaches.", "Where does the train go?", "Trieste"),
    ("Cacti have spines to keep animals away.", "Why do cacti have spines?", "to keep animals away"),
    ("Lena Orr founded the choir in 1974.", "When was the choir founded?", "1974"),
)  # fmt: skip


@dataclass(frozen=True)
class Asked:
    """`answers` are those that count as right. There is none if the passage does not say."""

    name: str
    group: str
    chat: list[Message]
    answers: list[str]


def _short(passage: str, question: str) -> list[Message]:
    """Small models give a bare answer only after examples."""
    chat = [{"role": "system", "content": "Answer from the text. Give only the answer."}]
    for text, asked, answer in _EXAMPLES:
        chat.append({"role": "user", "content": f"{text}\n\nQuestion: {asked}"})
        chat.append({"role": "assistant", "content": answer})
    return [*chat, {"role": "user", "content": f"{passage}\n\nQuestion: {question}"}]


def _plain(passage: str, question: str) -> list[Message]:
    return [{"role": "user", "content": f"{passage}\n\n{question}"}]


def _may_decline(passage: str, question: str) -> list[Message]:
    rule = 'Answer from the text. If it has no answer, reply "The text does not say."'
    declined = [
        {"role": "user", "content": "Ivo keeps goats.\n\nQuestion: How old is Ivo?"},
        {"role": "assistant", "content": "The text does not say."},
    ]
    _, *turns = _short(passage, question)
    return [{"role": "system", "content": rule}, *turns[:2], *declined, *turns[2:]]


def _thinking(passage: str, question: str) -> list[Message]:
    """With a system prompt, Granite's template would not ask for a thinking."""
    rule = "Answer from the text, in a few words."
    return [{"role": "user", "content": f"{rule}\n\nText: {passage}\n\nQuestion: {question}"}]


def _among_four(row: Row, rows: list[Row]) -> str:
    """The passage among three others of its article, as a retriever would give them."""
    others = {other["passage"] for other in rows if other["article"] == row["article"]}
    others.remove(row["passage"])
    draws = random.Random(row["group"])
    chosen = [*draws.sample(sorted(others), min(3, len(others))), row["passage"]]
    draws.shuffle(chosen)
    return "\n\n".join(f"[{number}] {text}" for number, text in enumerate(chosen, 1))


@dataclass(frozen=True)
class Set:
    """One way to ask the questions of one file."""

    file: str
    prompt: Callable[[str, str], list[Message]]
    budget: int = 28
    temperature: float = 0
    distractors: bool = False
    thinking: bool = False

    def groups(self, data: Path, part: str) -> Iterator[list[Asked]]:
        """The questions on each passage. The order is random, so any first few are a sample."""
        rows = [json.loads(line) for line in (data / self.file).read_text().splitlines()]
        rows = [row for row in rows if row.get("part", "test") == part]
        groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row["group"])]
        random.Random(0).shuffle(groups)
        for group in groups:
            text = _among_four(group[0], rows) if self.distractors else group[0]["passage"]
            yield [
                Asked(row["id"], row["group"], self.prompt(text, row["question"]), row["answers"])
                for row in group
            ]


SETS = {
    "squad": Set("squad2.jsonl", _short),
    "four": Set("squad2.jsonl", _short, distractors=True),
    "nq": Set("nq.jsonl", _short),
    "sampled": Set("squad2.jsonl", _short, temperature=0.7),
    "sentences": Set("squad2.jsonl", _plain, budget=64),
    "declines": Set("squad2.jsonl", _may_decline),
    "thinking": Set("squad2.jsonl", _thinking, budget=640, thinking=True),
}
