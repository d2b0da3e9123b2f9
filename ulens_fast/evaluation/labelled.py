"""Answers that have a score and a label: those of a run, or of any other source."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.trace import READOUT_RULES, Trace, finish_reason_of
from ..files.tables import Row, read_rows
from .run_folder import Run

BASELINES = (
    "length",
    "thinking_length",
    "msp",
    "predictive_entropy",
    "max_entropy",
    "mean_nll",
    "self_certainty",
    "deepconf",
)


@dataclass(frozen=True)
class Scored:
    """It has the attributes of a `Trace` that a `Policy` looks at."""

    id: str
    seed: int
    wrong: bool | None  # None if it could not be graded
    score: float
    rivals: Mapping[str, float]
    finish_reason: str = "stop"
    looping: bool = False
    space_id: str | None = None
    readout_at: str | None = None
    dominant: str | None = None
    seconds: float | None = None


def read_scored(source: Path) -> list[Scored]:
    """From a run's folder, JSON Lines or CSV. Sorted, so the rows' order does not matter."""
    rows: Iterable[Row]
    if run := Run.at(source):
        rows = (Row(place, record) for place, record in run.records())
    else:
        rows = read_rows(source)
    answers: list[Scored] = []
    places: dict[tuple[str, int], str] = {}
    for row in rows:
        answer = _scored(_flattened(row))
        if answers and bool(answer.id) != bool(answers[0].id):
            row.refuse('either every row has an "id", or none does')
        if (
            answer.id
            and (first := places.setdefault((answer.id, answer.seed), row.place)) != row.place
        ):
            row.refuse(
                f"the id {answer.id!r:.60} is also on {first.rpartition(', ')[2]}; "
                'answers to the same question each need a "seed" of their own'
            )
        answers.append(answer)
    if len(spaces := {answer.space_id for answer in answers} - {None}) > 1:
        raise ValueError(f"{source} mixes scores from the spaces {sorted(map(str, spaces))!r:.80}.")
    if answers[0].id:
        return sorted(answers, key=lambda answer: (answer.id, answer.seed))
    return [
        dataclasses.replace(answer, id=f"{number:09}")
        for number, answer in enumerate(sorted(answers, key=repr))
    ]


def _flattened(row: Row) -> Row:
    """A response's "ulens" object, a saved trace and "baselines" all give plain fields."""
    fields = dict(row.fields)
    if "ulens" in fields and fields["ulens"] is None:  # the server could not score it
        fields["score"] = None
    if isinstance(fields.get("trace"), dict) and not fields.keys() >= {"score", "looping"}:
        try:
            fields |= Trace.from_dict(fields["trace"]).summary()
        except ValueError as error:
            row.refuse(str(error).rstrip("."))
    for name in ("ulens", "baselines"):
        if isinstance(fields.get(name), dict):
            fields |= fields[name]  # a plain "score" beside these may be a judge's
    return dataclasses.replace(row, fields=fields)


def _scored(row: Row) -> Scored:
    def optional(name: str) -> Any:
        return row.text(name) if row.has(name) else None

    if not row.fields.keys() & {"wrong", "correct"}:
        row.refuse(f'"wrong" or "correct" is missing; the fields are {[*row.fields]!r:.120}')
    wrong, correct = row.truth("wrong"), row.truth("correct")
    if wrong is not None and wrong == correct:
        row.refuse('"wrong" and "correct" contradict each other')
    seed = row.number("seed") if row.has("seed") else 0.0
    if not seed.is_integer():
        row.refuse(f'"seed" must be a whole number, not {seed}')
    readout_at = optional("readout_at") and row.text("readout_at").lower()
    if readout_at not in (None, *READOUT_RULES):
        row.refuse(f'"readout_at" must be one of {READOUT_RULES}, not {readout_at!r:.60}')
    try:
        reason = finish_reason_of(row.fields.get("finish_reason"))
    except ValueError as error:
        row.refuse(str(error).rstrip("."))
    return Scored(
        id=optional("id") or optional("question_id") or optional("question") or "",
        seed=int(seed),
        wrong=wrong if correct is None else not correct,
        score=row.number("score"),
        rivals=_rivals(row),
        finish_reason=reason or ("unknown" if "finish_reason" in row.fields else "stop"),
        looping=bool(row.truth("looping")),
        space_id=optional("space_id"),
        readout_at=readout_at,
        dominant=optional("dominant"),
        seconds=row.number("seconds") if row.has("seconds") else None,
    )


def _rivals(row: Row) -> dict[str, float]:
    parts = {"cone": "readout_cone", "entropy": "mean_entropy", "random_cone": "random_cone"}
    rivals = {name: row.number(field) for name, field in parts.items() if field in row.fields}
    if rivals.keys() >= {"random_cone", "entropy"}:
        rivals["random_basis"] = rivals["random_cone"] * rivals["entropy"]
    rivals |= {name: row.number(name) for name in BASELINES if name in row.fields}
    if isinstance(others := row.fields.get("baselines"), dict):
        nested = dataclasses.replace(row, fields=others)
        rivals |= {name: nested.number(name) for name in others if name not in (*rivals, "ulens")}
    # In a semicolon file, "1.400" is a thousands point.
    length = row.text("length") if "length" in rivals else "0"
    if not re.fullmatch(r"\d+([.,]0{1,2})?", length):
        row.refuse(f'"length" must be a count of tokens, not {length!r:.60}')
    return rivals
