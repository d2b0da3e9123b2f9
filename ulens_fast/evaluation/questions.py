"""Questions, with or without their right answers, from a file or a named benchmark."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from ..extras import require_extra
from ..files.tables import Row, read_rows
from ..files.tensors import digest
from ..files.text import Place
from ..models.chat import checked_messages
from .grading.graders import LETTERS, grade_for, letter_of, looks_like_maths
from .named_sets import NAMED_SETS

UNGRADED = "none"
_MAY_BE_ANSWERS = re.compile(
    r"(^|_)(answers?|solutions?|targets?|gold|truth|expected|correct|aliases)($|_)|^(label|key)$"
)
_CONTEXTS = ("context", "contexts", "passage", "passages")
_USED = ("id", "question", "messages", "answer", "aliases", "options", "choices", *_CONTEXTS)
_OPTION_PREFIXES = ("", "option_", "choice_")


@dataclass(frozen=True)
class Question:
    """One question, with what is needed to ask and to grade it."""

    id: str
    text: str
    grader: str  # UNGRADED for an open question with no answer
    answer: str | None  # a letter, if there are options
    options: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    context: str = ""  # a passage that the model is shown before the question
    history: tuple[tuple[str, str], ...] = ()  # the role and content of each earlier message

    def is_wrong(self, response: str) -> bool | None:
        """None with no answer, or if the grader cannot tell. `response` follows any thinking."""
        if self.answer is None:
            return None
        keys = (self.answer, *self.aliases)
        right = grade_for(self.grader, response, keys, self.options, self.text)
        return None if right is None else not right


def read_questions(
    source: str,
    grader: str = "auto",
    limit: int | None = None,
    on_unused: Callable[[list[str]], object] = lambda columns: None,
    keys: bool = True,
) -> list[Question]:
    """Every row is checked, and then `limit` of them are taken.

    Args:
        source: A file, or one of `NAMED_SETS`.
        grader: One of `GRADERS`, or "auto" to choose by the answers.
        limit: The size of a fixed random sample. A smaller one is part of a larger.
        on_unused: Is told the columns of a file that have no meaning here, if there are any.
        keys: Whether to read the right answers, if the file has them.
    """
    if source.lower() in NAMED_SETS:
        require_extra("eval", "datasets")
        named = NAMED_SETS[source.lower()]
        rows = [Row(Place(source, n, "row"), fields) for n, fields in enumerate(named.load(), 1)]
        grader = named.grader if grader == "auto" else grader
    elif Path(source).exists():
        rows = read_rows(Path(source), ("question", "prompt", "messages", "answer"))
        if not any(row.fields.keys() & {"question", "messages"} for row in rows):
            rows = list(map(_with_prompt_as_question, rows))
        filled = {n for row in rows for n in row.fields.keys() - _option_columns(row) if row.has(n)}
        if unused := sorted(filled.difference(_USED)):
            on_unused(unused)
    else:
        raise ValueError(f"{source} is neither a file nor one of {', '.join(NAMED_SETS)}.")

    numbered = not any(row.has("id") for row in rows)
    keyed = keys and _have_answers(rows, grader)
    otherwise = UNGRADED if not keyed else _open_grader(rows) if grader == "auto" else grader
    some_have_options = any(map(_has_options, rows))
    questions: dict[str, Question] = {}
    places: dict[str, Place] = {}
    for number, row in enumerate(rows, 1):
        name = str(number) if numbered else row.text("id")
        if name in places:
            row.refuse(f"the id {name!r:.60} is also on {places[name].unit} {places[name].number}")
        places[name] = row.place
        is_choice = grader == "auto" and (
            _has_options(row) or (keyed and some_have_options and _is_letter(row.text("answer")))
        )
        questions[name] = _question(name, row, "choice" if is_choice else otherwise, keyed)
    # By a digest of the id, which gives the same sample in any order of rows, on any Python.
    order = sorted(questions, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    return [questions[name] for name in order[:limit]]


def digest_of(questions: Sequence[Question]) -> str:
    """It changes if any question does."""
    return digest([astuple(question) for question in questions], {})


def _with_prompt_as_question(row: Row) -> Row:
    renamed = {"question" if name == "prompt" else name: v for name, v in row.fields.items()}
    return replace(row, fields=renamed)


def _have_answers(rows: Sequence[Row], grader: str) -> bool:
    """Raises where a file seems meant to have them, or a long run would go ungraded."""
    if any(row.has("answer") for row in rows):
        return True
    for row in rows:
        for name in filter(row.has, row.fields):
            if _MAY_BE_ANSWERS.search(name):
                row.refuse(f'"answer" is missing; rename {name!r:.60} if it is that, or remove it')
    if grader != "auto":
        rows[0].refuse(f'"answer" is missing, so there is nothing for --grader {grader} to do')
    return False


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


def _question(name: str, row: Row, grader: str, keyed: bool) -> Question:
    text, history = _asked(row)
    shown: dict[str, Any] = {"context": "\n\n".join(_passages(row)), "history": history}
    if not keyed:
        options = _options(row) if grader == "choice" else []
        if len(options) > len(LETTERS):
            row.refuse(f"it has {len(options)} options, and the limit is {len(LETTERS)}")
        return Question(name, text, grader, None, tuple(options), **shown)
    answer = row.text("answer")
    if grader == "math" and row.decimal_comma and re.fullmatch(r"-?[\d.]+,\d+", answer):
        row.refuse(f"the comma in {answer!r:.60} may mark decimals or thousands; write 1234.5")
    if grader != "choice":
        aliases = filter(None, row.texts("aliases")) if row.has("aliases") else ()
        return Question(name, text, grader, answer, aliases=tuple(aliases), **shown)
    options = _options(row)
    try:  # a cell does not show whether a number is a position or an option's text
        is_small = answer.isdecimal() and len(answer) < 3
        letter = letter_of(int(answer) if is_small else answer, options)
    except ValueError as error:
        row.refuse(str(error).rstrip("."))
    return Question(name, text, grader, letter, tuple(options), **shown)


def _options(row: Row) -> list[str]:
    if columns := _option_columns(row):
        return [row.text(column) for column in columns]
    return row.texts("choices" if "choices" in row.fields else "options")


def _asked(row: Row) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The question's text, and the messages before it."""
    if not row.has("messages") or (given := row.nested("messages")) == []:
        return row.text("question"), ()
    try:
        messages = checked_messages(given)
    except ValueError as error:
        row.refuse(str(error).rstrip("."))
    if any(message.get("tool_calls") for message in messages):
        row.refuse("messages with tool calls cannot be asked; give their text as content")
    history = [(message["role"], message["content"]) for message in messages]
    asked = len(history) > 1 and row.has("question") and row.text("question") in history[-2][1]
    if asked and history[-1][0] == "assistant":  # as in data for fine-tuning, where it is the key
        history.pop()
    texts = [history.pop()[1].strip()] if history[-1][0] == "user" else []
    if row.has("question") and not any(row.text("question") in text for text in texts):
        texts.append(row.text("question"))
    if not any(texts):
        row.refuse('"messages" must end with the user\'s question, or "question" must give it')
    return "\n\n".join(texts), tuple(history)


def _passages(row: Row) -> Iterator[str]:
    for name in filter(row.has, _CONTEXTS):
        given = row.fields[name]
        for part in given if isinstance(given, list) else [given]:
            yield part.strip() if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
