"""Questions with their right answers, from a file or a named benchmark."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from ..files.tables import Row, read_rows
from ..files.tensors import digest
from .graders import LETTERS, grade_for, looks_like_maths
from .named_sets import NAMED_SETS

_OPTION_PREFIXES = ("", "option_", "option ", "choice_", "choice ")


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    grader: str
    answer: str  # a letter, if there are options
    options: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()

    def is_wrong(self, response: str) -> bool | None:
        """None where the grader cannot tell. `response` is the text after any thinking."""
        keys = (self.answer, *self.aliases)
        right = grade_for(self.grader, response, keys, self.options, self.text)
        return None if right is None else not right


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
    some_have_options = any(map(_has_options, rows))
    questions: dict[str, Question] = {}
    places: dict[str, str] = {}
    for number, row in enumerate(rows, 1):
        name = str(number) if numbered else row.text("id")
        if name in places:
            row.refuse(f"the id {name!r:.60} is also on {places[name].rpartition(', ')[2]}")
        places[name] = row.place
        is_choice = grader == "auto" and (
            _has_options(row) or (some_have_options and _is_letter(row.text("answer")))
        )
        questions[name] = _question(name, row, "choice" if is_choice else otherwise)
    # By a digest of the id, which gives the same sample in any order of rows, on any Python.
    order = sorted(questions, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    return [questions[name] for name in order[:limit]]


def digest_of(questions: Sequence[Question]) -> str:
    return digest([astuple(question) for question in questions], {})


def _open_grader(rows: Sequence[Row]) -> str:
    """The grader for the rows that have no options."""
    answers = [row.text("answer") for row in rows if not _has_options(row)]
    if all(answer.isupper() and _is_letter(answer) for answer in answers):
        return "choice"  # so that the options are asked for
    maths = sum(map(looks_like_maths, answers))
    has_aliases = any(row.has("aliases") and row.texts("aliases") for row in rows)
    return "math" if maths > len(answers) / 2 and not has_aliases else "short"


def _is_letter(answer: str) -> bool:
    return re.fullmatch(r"\(?[A-Ja-j][.)]?", answer) is not None


def _has_options(row: Row) -> bool:
    listed = any(row.has(name) and row.fields[name] != [] for name in ("options", "choices"))
    return listed or bool(_option_columns(row))


def _option_columns(row: Row) -> list[str]:
    """The fields such as "a" or "option_a", from the first to the last that is filled."""
    prefix = next((p for p in _OPTION_PREFIXES if row.fields.keys() >= {p + "a", p + "b"}), None)
    names = [] if prefix is None else [prefix + letter for letter in LETTERS.lower()]
    while names and not row.has(names[-1]):
        names.pop()
    return names


def _question(name: str, row: Row, grader: str) -> Question:
    text, answer = row.text("question"), row.text("answer")
    if grader == "math" and row.decimal_comma and re.fullmatch(r"-?[\d.]+,\d+", answer):
        row.refuse(f"the comma in {answer!r:.60} may mark decimals or thousands; write 1234.5")
    if grader != "choice":
        aliases = filter(None, row.texts("aliases")) if row.has("aliases") else ()
        return Question(name, text, grader, answer, aliases=tuple(aliases))
    if columns := _option_columns(row):
        options = [row.text(column) for column in columns]
    else:
        options = row.texts("choices" if "choices" in row.fields else "options")
    if not 2 <= len(options) <= len(LETTERS):
        row.refuse(f"a question needs 2 to {len(LETTERS)} options, not {len(options)}")
    return Question(name, text, grader, _letter(row, answer, options), tuple(options))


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
