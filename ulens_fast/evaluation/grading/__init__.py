"""Deciding whether a response is right. Start at `grade`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import NamedTuple

from .choice import LETTERS, grade_choice
from .maths import boxed_result, grade_math
from .short import grade_short, has_other_unit
from .words import bare, words

GRADERS = ("choice", "short", "math")
VERSION = 3  # a run resumes only under the same: raise it when a response may get another grade
_READ_AT_EACH_END = 25_000  # characters

_MATHS = re.compile(r"[\d\s.,/()+*=%\u2212-]+([eE][-+\u2212]?\d+)?|.*[\\^$].*", re.DOTALL)
# An interval, an inequality or a function's value, whose signs and brackets matter.
_RELATION = re.compile(r"(?=.*[\[(<>=])(?:[\d\s.,/()\[\]+*=<>-]|[A-Za-z](?![A-Za-z]))+")
# A range, score, date or time. As arithmetic, 1914-1918 would equal 1941-1945.
_NOT_ARITHMETIC = re.compile(
    r"\d[\d.,]*(?: ?(?:--?|[:\u2013\u2212]) ?\d[\d.,]*)+%?|\d+([/.])\d+(?:\1\d+)+"
)
# As algebra, a word is a product of its letters, and "OC" would equal "CO".
_NOT_ALGEBRA = re.compile(r"[A-Z][\w .,']+|[^\W\d_]{2}(?:[^\W_]|[ .,'])*|\d+ [A-Z][a-z]+,? \d+")
_ALGEBRA = re.compile(r"(?=.*\d)(?:[\d ()+*/=-]|[a-z](?![a-z]))+")
# LaTeX, a fraction or a power of ten, in which one value has many spellings.
_NOTATION = re.compile(r"\\|\d[eE/][-+\u2212]?\d|10(?:\^|[\u207b\u00b9\u00b2\u00b3\u2074-\u2079])")
# GSM8K's mark of a result. Before words, and not on the last line, it would open a heading.
_HASHED = re.compile(r"(?<!\S)#### ?([^\s#][^\n#]{0,200}\Z|-?\$?[\d.,/]{1,40}(?=\s*\n))")
_CONTROLS = re.compile(r"\x1b\[[\d;]*[A-Za-z]|[\x00-\x08\x0e-\x1f\x7f-\x9f\u200b\ufeff]")

_HASHES = r"#### ?\$?-?\d(?!(?:\.\d)?[.):] \w)"  # "#### 2. Add" is a heading
_SETTLED = re.compile(
    rf"(?i){_HASHES}|\\boxed\{{[^}}]|\banswer(?: is|\**:)[\s*:]{{0,9}}[^\s*:]"
    r"|\A\W{0,3}(?:[a-z]|\d[\d.,]{0,20})\W{0,3}\n"
)
_ASKS = r"(?:(?:Next|New|Another) )?(?:Q|(?i:question|problem|exercise|user|human))(?: ?\d{1,3})?"
_LABEL = re.compile(
    rf"(?m)(?:^|(?<=[.\d}}$)] ))[#*\[ ]{{0,6}}{_ASKS}\**(?:[:\]\n]|(?<=\d)\.)"
    r"|<\|(?:im_start|user|start_header_id|endoftext)\|>|\[INST\]"
)
_QUESTION_MARK = re.compile(r"\?")
_WORDS_COMPARED = 8


def grade(
    response: str,
    answer: str | float,
    *,
    options: Sequence[str] | None = None,
    aliases: Sequence[str] | None = None,
    grader: str = "auto",
) -> bool | None:
    """Whether a model's response gives the right answer. Safe to call from any thread.

    Args:
        response: What the model wrote. Thinking that ends in `</think>` is left out.
        answer: The right answer. With `options`, its letter or its text; a letter is read as a
            position, even if it is also an option's text. A worked solution stands for the result
            after its `####`, or in its last box.
        options: The 2 to 26 texts that the model chose from, in the order A, B, C...
        aliases: Other right answers, for a question without options.
        grader: "choice", "short" or "math". "auto" takes "choice" if there are options, "math" if
            the answer and all aliases are numbers or LaTeX, and otherwise "short".

    Returns:
        True if it is right, False if it is wrong, and None if the grader cannot tell, as when the
        response is empty or hedges between the right answer and another.

    Example:
        >>> grade("A spider has eight legs.", "8")
        True
        >>> grade("The answer is (B).", "Paris", options=["Paris", "Lyon"])
        False
        >>> print(grade("Paris or Lyon.", "Paris"))
        None
    """
    if not isinstance(response, str):
        raise TypeError(f"response must be one decoded text, not {response!r:.60}.")
    if grader not in ("auto", *GRADERS):
        raise ValueError(f"grader must be auto, {', '.join(GRADERS)}, not {grader!r:.60}.")
    keys = [_text("answer", answer), *filter(None, _texts("aliases", aliases))]
    if not keys[0]:
        raise ValueError("answer is empty; give the right answer.")
    if options is None:
        if grader == "choice":
            raise ValueError('grader="choice" needs options, the texts that the model chose from.')
        if grader == "auto":
            grader = "math" if all(map(looks_like_maths, keys)) else "short"
        return grade_for(grader, response, keys, (), "")
    if grader not in ("auto", "choice"):
        raise ValueError(f'grader="{grader}" takes no options; leave them out, or use "choice".')
    if keys[1:]:
        raise ValueError("aliases cannot be used with options, of which just one is right.")
    texts = _texts("options", options)
    return grade_for("choice", response, [letter_of(answer, texts)], texts, "")


def grade_for(
    grader: str, response: str, keys: Sequence[str], options: Sequence[str], question: str
) -> bool | None:
    """`grade` for checked arguments. `keys` are the answer and then its aliases."""
    if not (text := _reply(response)):
        return None
    is_cut = len(text) > 2 * _READ_AT_EACH_END
    if is_cut:
        text = f"{text[:_READ_AT_EACH_END]}\n{text[-_READ_AT_EACH_END:]}"
    keys = [_result_of(key) for key in keys]
    run_on = _find_run_on(text, question)
    right = _verdict(grader, text[: run_on.start] if run_on else text, keys, options, question)
    is_open = run_on is not None and not run_on.is_certain
    if is_open and right != _verdict(grader, text, keys, options, question):
        return None
    # The answer may be in the part left out, and a ratio may be written as a fraction.
    may_be_ratio = re.fullmatch(r"\d+:\d+", keys[0]) and re.search(r"frac|\d/\d", text)
    return None if (is_cut or may_be_ratio) and not right else right


def _verdict(
    grader: str, text: str, keys: Sequence[str], options: Sequence[str], question: str
) -> bool | None:
    if grader == "choice":
        return grade_choice(text, keys[0], options, question)
    if _compares_values(grader, keys, text):
        right = grade_math(text, keys, question)
        is_in_prose = "boxed" not in text and keys[0] in text  # as a formula such as O(n) may be
        if right is None and is_in_prose and _RELATION.fullmatch(keys[0]):
            right = grade_short(text, keys, question)
    else:
        right = grade_short(text, keys, question)
    return None if right and all(has_other_unit(text, key) for key in keys) else right


class _RunOn(NamedTuple):
    """A place at which another question may begin."""

    start: int
    is_certain: bool  # it has a label such as "Question:", and follows a stated answer


def _find_run_on(text: str, question: str) -> _RunOn | None:
    """The first such place in `text`, which is a response to `question`."""
    settled, label = _SETTLED.search(text), _first_label(text, question)
    if settled is None or (label is not None and label < settled.end()):
        return None if label is None else _RunOn(label, False)
    # With no label, a second stated answer may still be to another question. "####" ends an answer.
    sign = _SETTLED if settled[0].startswith("####") else _QUESTION_MARK
    another = sign.search(text, settled.end(), label or len(text))
    if another and _SETTLED.search(text, another.start()):
        line = text.rfind("\n", settled.end() - 1, another.start())
        return _RunOn(another.start() if line < 0 else line, False)
    return None if label is None else _RunOn(label, True)


def _first_label(text: str, question: str) -> int | None:
    """A label at the very start, or the first one before the question's own words, restates it."""
    labels = list(itertools.islice(_LABEL.finditer(text, 1), 2))
    opening = " ".join(bare(words(question[:500])).split()[:_WORDS_COMPARED])
    if labels and opening and opening in bare(words(text[labels[0].end() :][:200])):
        del labels[0]
    return labels[0].start() if labels else None


def _result_of(key: str) -> str:
    """The result of a key that is a worked solution, or else the key itself."""
    if hashed := _HASHED.findall(key.strip()):
        key = hashed[-1]
    return boxed_result(key) or key


def looks_like_maths(answer: str) -> bool:
    """Whether an answer is a number or LaTeX, and not a range, date or name."""
    answer = _result_of(answer)
    return bool(_MATHS.fullmatch(answer) or _RELATION.fullmatch(answer)) and not _is_text(answer)


def _is_text(key: str) -> bool:
    key = re.sub(r"^\\text\{([^{}]*)\}$", r"\1", key.strip("$ "))
    return bool(_NOT_ARITHMETIC.fullmatch(key) or _NOT_ALGEBRA.fullmatch(key))


def _compares_values(grader: str, keys: Sequence[str], text: str) -> bool:
    """A file has one grader for all its rows, which may not suit this one."""
    # Beside a formula, "ab" is a product. As a word it would match -ab and ab/2 too.
    is_formula = "\\boxed" in text or not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}", text)
    if is_formula and re.fullmatch("(?!no$)[a-z]{1,2}", keys[0]):
        return True
    if grader == "math":
        return not _is_text(keys[0])
    if not _NOTATION.search(f"{keys[0]} {text}") or _is_text(keys[0]):
        return False
    return all(looks_like_maths(key) or _ALGEBRA.fullmatch(key) for key in keys)


def _reply(response: str) -> str:
    """The response without thinking, wrapping tags, control codes or runs of white space."""
    text = _CONTROLS.sub("", response).rpartition("</think>")[2].partition("<think>")[0]
    text = re.sub(r"</?response>|</answer>", "\n", text).replace("<answer>", "\nAnswer: ")
    lines = (" ".join(line.split()) for line in text.replace("\u2019", "'").splitlines())
    return "\n".join(filter(None, lines))


def _text(name: str, value: object) -> str:
    if not isinstance(value, (str, Number)):
        raise TypeError(f"{name} must be a text or a number, not {value!r:.60}.")
    if value != value:
        raise ValueError(f"{name} is NaN, which usually marks a missing value.")
    return str(value).strip()


def _texts(name: str, values: Iterable[str] | None) -> list[str]:
    if values is None:
        return []
    # A text would be taken apart into letters, a dict would give its keys, and a set has no order.
    unsuitable = (str, bytes, dict, set, frozenset) if name == "options" else (str, bytes, dict)
    if isinstance(values, unsuitable) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of texts, not {values!r:.60}.")
    return [_text(f"{name}[{place}]", value) for place, value in enumerate(values)]


def letter_of(answer: str | float, options: list[str]) -> str:
    """The right option's letter, from that letter or its text. Raises ValueError if unclear."""
    if not 2 <= len(options) <= len(LETTERS):
        raise ValueError(f"a question needs 2 to {len(LETTERS)} options, not {len(options)}.")
    letters, text = LETTERS[: len(options)], str(answer).strip()
    if len(bare := text.strip("().").upper()) == 1 and bare in letters:
        return bare
    if not isinstance(answer, str) and answer in range(len(options) + 1):
        raise ValueError(
            f"the answer {answer} could be a position, counted from 0 or from 1; "
            f"give its letter, A to {letters[-1]}."
        )
    matches = [place for place, option in enumerate(options) if option == text] or [
        place for place, option in enumerate(options) if option.lower() == text.lower()
    ]
    if len(matches) != 1:
        raise ValueError(
            f"the answer must be a letter from A to {letters[-1]} or the text of one option, "
            f"not {answer!r:.60}."
        )
    return letters[matches[0]]
