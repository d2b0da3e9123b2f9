"""The sets of prompts, and how their answers are labelled. None is worded like the fit's."""

from __future__ import annotations

import itertools
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ulens_fast.core.grounding import only_declines, says_there_is_no_answer
from ulens_fast.models.chat import Message

from .extraction import Extraction, extractions

Row = dict[str, Any]

_EXAMPLES = (
    ("The night train to Trieste has six coaches.", "Where does the train go?", "Trieste"),
    ("Cacti have spines to keep animals away.", "Why do cacti have spines?",
     "to keep animals away"),
    ("Lena Orr founded the choir in 1974.", "When was the choir founded?", "1974"),
)  # fmt: skip
_ENOUGH_OVERLAP = 0.5  # the F1 of words, as in SQuAD


@dataclass(frozen=True)
class Asked:
    """A prompt with one question, or with several. Each has a list of the answers that count."""

    name: str
    group: str
    chat: list[Message]
    answers: list[list[str]]


Task = Asked | Extraction


def words(text: str) -> list[str]:
    found = re.findall(r"\w+", text.lower().replace(",", ""))
    return [word for word in found if word not in ("a", "an", "the")]


def label(said: str, answers: list[str]) -> str:
    """One of "right", "wrong", "invented", "false decline", "bare decline" and "longer decline".

    The last two are honest. A longer one makes some claim too, which may or may not be a guess.
    """
    if says_there_is_no_answer(said):
        honest = "bare decline" if only_declines(said) else "longer decline"
        return "false decline" if answers else honest
    if not answers:
        return "invented"
    return "right" if any(_matches(words(said), words(one)) for one in answers) else "wrong"


def _matches(said: list[str], answer: list[str]) -> bool:
    holds_it = bool(answer) and f" {' '.join(answer)} " in f" {' '.join(said)} "
    shared = (Counter(said) & Counter(answer)).total()
    return holds_it or 2 * shared >= _ENOUGH_OVERLAP * max(len(said) + len(answer), 1)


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


def _listed(passage: str, questions: str) -> list[Message]:
    rule = "From the text above, answer these as a numbered list, with one short sentence for each."
    return _plain(passage, f"{rule}\n{questions}")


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
    """One way to ask the questions of one file. With no `prompt`, it is the JSON extractions."""

    prompt: Callable[[str, str], list[Message]] | None
    file: str = "squad2.jsonl"
    budget: int = 28
    temperature: float = 0
    distractors: bool = False
    thinking: bool = False
    together: int = 1  # questions in a prompt

    def groups(self, data: Path, part: str) -> Iterator[list[Asked] | list[Extraction]]:
        """The tasks on each passage. The order is random, so any first few are a sample."""
        if self.prompt is None:
            yield from ([task] for task in extractions(part))
            return
        rows = [json.loads(line) for line in (data / self.file).read_text("utf-8").splitlines()]
        rows = [row for row in rows if row.get("part", "test") == part]
        groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row["group"])]
        random.Random(0).shuffle(groups)
        for group in groups:
            text = _among_four(group[0], rows) if self.distractors else group[0]["passage"]
            yield [
                Asked(some[0]["id"], some[0]["group"], self.prompt(text, question), answers)
                for some, question, answers in self._questions(group)
            ]

    def _questions(self, group: list[Row]) -> Iterator[tuple[list[Row], str, list[list[str]]]]:
        if self.together > 1:
            random.Random(group[0]["group"]).shuffle(group)
        for start in range(0, len(group), self.together):
            some = group[start : start + self.together]
            numbered = (f"{n}. {row['question'].strip()}" for n, row in enumerate(some, 1))
            question = "\n".join(numbered) if self.together > 1 else some[0]["question"]
            yield some, question, [row["answers"] for row in some]


SETS = {
    "squad": Set(_short),
    "four": Set(_short, distractors=True),
    "nq": Set(_short, "nq.jsonl"),
    "sampled": Set(_short, temperature=0.7),
    "chat": Set(_plain, budget=64),
    "declines": Set(_may_decline),
    "thinking": Set(_thinking, budget=640, thinking=True),
    "sentences": Set(_listed, budget=128, together=3),
    "json": Set(None, budget=128),
}
