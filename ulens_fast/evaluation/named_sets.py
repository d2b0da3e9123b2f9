"""The benchmarks of Braun et al. (2026), at the revisions and with the filters that they used."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

Fields = dict[str, Any]

# The part of Omni-MATH whose answers can be checked by rule.
_OMNI_MATH = (
    "https://raw.githubusercontent.com/KbsdJames/omni-math-rule/"
    "4793415ef37d31c9cdb4e5b82dbe172f76f8cf08/omni_math_rule.jsonl"
)
_HARD_MATHS_FROM = 4.25


@dataclass(frozen=True)
class NamedSet:
    """A benchmark: its grader, and what yields its rows."""

    grader: str
    load: Callable[[], Iterator[Fields]]


def _load(*path: str, **options: str) -> Any:
    import datasets

    return datasets.load_dataset(*path, **options)


def _mmlu_pro() -> Iterator[Fields]:
    revision = "b189ec765aa7ed75c8acfea42df31fdae71f97be"
    for row in _load("TIGER-Lab/MMLU-Pro", split="test", revision=revision):
        yield row | {"id": row["question_id"]}


def _omni_math(easiest: float) -> Iterator[Fields]:
    for number, row in enumerate(_load("json", data_files=_OMNI_MATH, split="train")):
        if float(row["difficulty"]) >= easiest and str(row["answer"]).strip():
            yield {"id": number, "question": row["problem"], "answer": row["answer"]}


def _supergpqa(hard_only: bool) -> Iterator[Fields]:
    revision = "4430d4458112c7d4497fdcf94d7cc223313d6acf"
    for row in _load("m-a-p/SuperGPQA", split="train", revision=revision):
        if len(row["options"]) >= 2 and (row["difficulty"] == "hard" or not hard_only):
            yield row | {"id": row["uuid"], "answer": row["answer_letter"]}


def _triviaqa() -> Iterator[Fields]:
    revision = "0f7faf33a3908546c6fd5b73a660e0f8ff173c2f"
    rows = _load("mandarjoshi/trivia_qa", "rc.nocontext", split="validation", revision=revision)
    # A question is listed once for each kind of evidence that it has.
    for name, row in {row["question_id"]: row for row in rows}.items():
        key = {"answer": row["answer"]["value"], "aliases": row["answer"]["aliases"]}
        yield {"id": name, "question": row["question"], **key}


NAMED_SETS = {
    "mmlu-pro": NamedSet("choice", _mmlu_pro),
    "omni-math": NamedSet("math", partial(_omni_math, 0)),
    "omni-math-hard": NamedSet("math", partial(_omni_math, _HARD_MATHS_FROM)),
    "supergpqa": NamedSet("choice", partial(_supergpqa, False)),
    "supergpqa-hard": NamedSet("choice", partial(_supergpqa, True)),
    "triviaqa": NamedSet("short", _triviaqa),
}
