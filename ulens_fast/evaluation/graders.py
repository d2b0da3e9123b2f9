"""Deciding whether a response is wrong."""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import regex

GRADERS = ("choice", "short", "math")
LETTERS = string.ascii_uppercase
_LOOKS_LIKE_MATHS = re.compile(r"[\d\s.,/()+*=%\u2212-]+([eE][-+]?\d+)?|.*[\\^$].*", re.DOTALL)
VERSION = 1  # a run resumes only under the same: raise it when a response may get another grade

_WORD = regex.compile(
    r"(?:(?<![\w.])-)?\d+(?:\.\d+)?(?:(?:st|nd|rd|th|s)\b)?"  # a number, with sign and decimals
    r"|[\p{Han}\p{Hiragana}\p{Katakana}]"  # scripts without spaces
    r"|[[\p{L}\p{M}]--[\p{Han}\p{Hiragana}\p{Katakana}]]+(?:(?:\++|#|-)(?!\w))?",  # "C++", "O-"
    regex.VERSION1,
)
# Not where little would be left, as in "The Who", nor in the name of a key in music.
_ARTICLE = re.compile(r"^(?:the|an|a(?! (?:major|minor|flat|sharp)\b)) (?=.{4})")
_WRAPPING = r"(?:\\(?:text|textbf|mathrm)\{|[\s*_$\"'`(\[{])*"
# "A" and "I" are words too, so they count only where no other word follows.
_LETTER = (
    r"([B-HJ-Z](?![\w'-])|[AI](?![\w'-])(?! +(?!because\b|since\b|is\b)[^\W\d])|[a-z](?=\)|\W*$))"
)
_STATED = re.compile(
    r"(?:(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))\b[\s*\"]*"
    r"(?:is\b:?|would be\b|:)[\s*]*(?:option\b|choice\b)?)|\\boxed\{)" + _WRAPPING + _LETTER
)
_PRAISED = re.compile(r"(?:(?i:option) \(?|\()([A-Z])\)?\** is (?:the )?(?:correct|right|best)\b")
_OPENING = re.compile(rf"\A{_WRAPPING}(?i:option )?([A-Z])(?:[.):*\]](?!\w\.)|\s*$)", re.MULTILINE)
_LISTED = re.compile(r"^\W*([A-Z])[.)]\s", re.MULTILINE)


def grade_for(
    grader: str, response: str, keys: Sequence[str], options: Sequence[str], question: str
) -> bool | None:
    """Whether `response` is right. `keys` are the answer and then its aliases."""
    if not response.strip():
        return None
    if grader == "choice":
        return _choice(response, keys[0], options)
    return _short(response, keys, question) if grader == "short" else _math(response, keys)


def looks_like_maths(answer: str) -> bool:
    return bool(_LOOKS_LIKE_MATHS.fullmatch(answer))


def _choice(response: str, answer: str, choices: Sequence[str]) -> bool | None:
    letters = LETTERS[: len(choices)]
    stated = _STATED.findall(response) or _PRAISED.findall(response)
    if not stated and len(set(_LISTED.findall(response))) < 2:  # not a copy of the options
        stated = _OPENING.findall(response)
    if stated := [letter.upper() for letter in stated if letter.upper() in letters]:
        return bool(stated[-1] == answer)
    said, options = _words(response), [_words(option) for option in choices]
    named = [option for option in options if _holds(said, option)]
    # "red" within "dark red" was not chosen.
    named = [
        option for option in named if not any(o != option and _holds(o, option) for o in named)
    ]
    return letters[options.index(named[0])] == answer if len(named) == 1 else None


def _short(response: str, answers: Sequence[str], question: str) -> bool:
    said, asked = _words(response), _words(question)
    keys = [_words(key) for key in answers]
    if any(key in (said, f"the {said}", f"a {said}", f"an {said}") for key in keys):
        return True
    # A response often repeats the question, which shows nothing about an alias that stands there.
    return _holds(said, keys[0]) or any(_holds(said, k) and not _holds(asked, k) for k in keys[1:])


def _math(response: str, answers: Sequence[str]) -> bool | None:
    from math_verify import parse, verify

    if not (found := parse(response)):
        return None
    return any(verify(parse(_latex(key)), found) for key in answers)


def _latex(key: str) -> str:
    key = key.replace("\u2212", "-")
    if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}", key):
        key = format(Decimal(key), "f")
    elif re.fullmatch(r"-?\d{1,3}(\s\d{3})+", key):
        key = "".join(key.split())
    elif mixed := re.fullmatch(r"(\d+) (\d+)/(\d+)", key):
        key = r"{}+\frac{{{}}}{{{}}}".format(*mixed.groups())
    return key if "$" in key.replace("\\$", "") else f"${key}$"


def _holds(text: str, key: str) -> bool:
    """Whether the words of `key` stand in those of `text`, in the singular or with an s."""
    stems = [re.sub(r"(?<=[a-z]{4})s$", "", word) for word in _ARTICLE.sub("", key).split()]
    pattern = " ".join(
        re.escape(stem) + "s?" * (stem.isalpha() and len(stem) > 2) for stem in stems
    )
    return re.search(f" {pattern} ", f" {text} ") is not None


def _words(text: str) -> str:
    """The words of `text` in one spelling, with a space between them."""
    text = unicodedata.normalize("NFKD", text.casefold()).replace("\u2212", "-")
    text = re.sub(r"[\u0300-\u036f'\u2019]", "", text)  # accents and apostrophes
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\d)\.0+\b", "", text)
    text = re.sub(r"(?<=\b[a-z])\.(?: (?=[a-z]\.)|(?=[a-z]\b))", "", text)  # initials
    return " ".join(_WORD.findall(text.replace("&", " and ")) or text.split())
