"""Questions with their right answers, from a file or a named benchmark."""

from __future__ import annotations

import hashlib
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..tables import Row, read_rows
from .named_sets import NAMED_SETS

GRADERS = ("choice", "short", "math")
LETTERS = string.ascii_uppercase
_LOOKS_LIKE_MATHS = re.compile(r"[\d\s.,/()+*=%-]+|.*[\\^$].*", re.DOTALL)


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    grader: str
    answer: str  # a letter, if there are options
    options: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()


def read_questions(source: str, grader: str = "auto", limit: int | None = None) -> list[Question]:
    """`source` is a file or one of `NAMED_SETS`. A smaller `limit` gives a subset of a larger."""
    if source.lower() in NAMED_SETS:
        named = NAMED_SETS[source.lower()]
        rows = [Row(f"{source}, row {n}", fields) for n, fields in enumerate(named.load(), 1)]
        grader = named.grader if grader == "auto" else grader
    elif Path(source).exists():
        rows = read_rows(Path(source))
    else:
        raise ValueError(f"{source} is neither a file nor one of {', '.join(NAMED_SETS)}.")

    numbered = not any(row.has("id") for row in rows)
    otherwise = _open_grader(rows) if grader == "auto" else grader
    questions: dict[str, Question] = {}
    places: dict[str, str] = {}
    for number, row in enumerate(rows, 1):
        name = str(number) if numbered else row.text("id")
        if name in places:
            row.refuse(f"the id {name!r:.60} is also on {places[name].rpartition(', ')[2]}")
        places[name] = row.place
        is_choice = grader in ("auto", "choice") and _has_options(row)
        questions[name] = _question(name, row, "choice" if is_choice else otherwise)
    # By a digest of the id, which gives the same sample in any order of rows, on any Python.
    order = sorted(questions, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    return [questions[name] for name in order[:limit]]


def _open_grader(rows: Sequence[Row]) -> str:
    """The grader for the rows that have no options."""
    if all(_has_options(row) or "options" in row.fields for row in rows) and not any(
        row.has("answer") and len(row.text("answer")) > 1 for row in rows if not _has_options(row)
    ):
        return "choice"  # a row with a letter for its answer has lost its options
    answers = [row.text("answer") for row in rows if not _has_options(row)]
    maths = sum(bool(_LOOKS_LIKE_MATHS.fullmatch(answer)) for answer in answers)
    has_aliases = any(row.has("aliases") and row.texts("aliases") for row in rows)
    return "math" if maths > len(answers) / 2 and not has_aliases else "short"


def _has_options(row: Row) -> bool:
    return any(row.has(name) and row.fields[name] != [] for name in ("options", "choices")) or all(
        map(row.has, "ab")
    )


def _question(name: str, row: Row, grader: str) -> Question:
    text, answer = row.text("question"), row.text("answer")
    if grader != "choice":
        aliases = filter(None, row.texts("aliases")) if row.has("aliases") else ()
        return Question(name, text, grader, answer, aliases=tuple(aliases))
    options = _options(row)
    if not 2 <= len(options) <= len(LETTERS):
        row.refuse(f"a question needs 2 to {len(LETTERS)} options, not {len(options)}")
    return Question(name, text, grader, _letter(row, answer, options), tuple(options))


def _options(row: Row) -> list[str]:
    if all(map(row.has, "ab")):  # a column for each
        last = max(place for place, letter in enumerate(LETTERS) if row.has(letter.lower()))
        return [row.text(letter.lower()) for letter in LETTERS[: last + 1]]
    return row.texts("choices" if row.has("choices") else "options")


def _letter(row: Row, answer: str, options: list[str]) -> str:
    letters = LETTERS[: len(options)]
    bare = answer.strip("().").upper()
    if len(bare) == 1 and bare in letters:
        return bare
    if answer.isdecimal() and int(answer) <= len(options):
        row.refuse(
            f"the answer {answer} could be a position, counted from 0 or from 1; "
            f"give its letter, A to {letters[-1]}"
        )
    matches = [place for place, text in enumerate(options) if text.lower() == answer.lower()]
    if len(matches) != 1:
        row.refuse(
            f"the answer must be a letter from A to {letters[-1]} or the text of one option, "
            f"not {answer!r:.60}"
        )
    return letters[matches[0]]
