"""Deciding whether a response is wrong."""

from __future__ import annotations

import re
import unicodedata

from .questions import LETTERS, Question

# A number with its sign and decimals, a Chinese or Japanese character, or a word such as "C++".
_WORD = re.compile(
    r"(?:(?<![\w.])-)?\d+(?:\.\d+)?(?:(?:st|nd|rd|th|s)\b)?"
    r"|[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_\u3040-\u30ff\u3400-\u9fff]+(?:\+\+|#)?"
)
_ARTICLES = ("a", "an", "the")
_WRAPPING = r"(?:\\(?:text|textbf|mathrm)\{|[\s*_$\"'`(\[{])*"
# "A" and "I" are words too, so they count only where no other word follows.
_LETTER = r"([B-HJ-Z](?![\w'-])|[AI](?![\w'-])(?! +(?!because\b|since\b|is\b)[^\W\d])|[a-z](?=\)))"
_STATED = re.compile(
    r"(?:(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))\b[\s*\"]*"
    r"(?:is\b:?|would be\b|:)[\s*]*(?:option\b|choice\b)?)|\\boxed\{)" + _WRAPPING + _LETTER
)
_OPENING = re.compile(rf"\A{_WRAPPING}(?i:option )?([A-Z])(?:[.):*\]](?!\w\.)|\s*$)", re.MULTILINE)
_LISTED = re.compile(r"^\W*([A-Z])[.)]\s", re.MULTILINE)


def is_wrong(question: Question, response: str) -> bool | None:
    """None if no answer can be found in `response`, the text that follows any thinking."""
    if not response.strip():
        return None
    grade = {"choice": _choice, "short": _short, "math": _math}[question.grader]
    right = grade(question, response)
    return None if right is None else not right


def _choice(question: Question, response: str) -> bool | None:
    letters = LETTERS[: len(question.options)]
    stated = _STATED.findall(response)
    if not stated and len(set(_LISTED.findall(response))) < 2:  # not a copy of the options
        stated = _OPENING.findall(response)
    if stated := [letter.upper() for letter in stated if letter.upper() in letters]:
        return bool(stated[-1] == question.answer)
    said, options = _words(response), [_words(option) for option in question.options]
    named = [option for option in options if option in said]
    # "red" within "dark red" was not chosen.
    named = [option for option in named if not any(option in o and option != o for o in named)]
    return letters[options.index(named[0])] == question.answer if len(named) == 1 else None


def _short(question: Question, response: str) -> bool:
    said, asked, answer = _words(response), _words(question.text), _words(question.answer)
    # A response often repeats the question, which shows nothing about an alias that stands there.
    return answer in said or any(
        alias == said or (alias in said and alias not in asked)
        for alias in map(_words, question.aliases)
    )


def _math(question: Question, response: str) -> bool | None:
    from math_verify import parse, verify

    if not (found := parse(response)):
        return None
    keys = (question.answer, *question.aliases)
    return any(
        verify(parse(key if "$" in key.replace("\\$", "") else f"${key}$"), found) for key in keys
    )


def _words(text: str) -> str:
    """The words of `text` with a space on each side, so that `in` matches whole words only."""
    text = unicodedata.normalize("NFKD", text.casefold()).replace("\u2212", "-")
    text = re.sub(r"[\u0300-\u036f]", "", text)  # accents
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|['\u2019]|(?<=\b[a-z])\.(?=[a-z]\b)", "", text)
    # Dropping a final s on both sides lets plurals and possessives match.
    words = [
        re.sub(r"(?<=\w{3})s+$", "", word) for word in _WORD.findall(text.replace("&", " and "))
    ]
    words = [word for word in words if word not in _ARTICLES] or words or text.split()
    return f" {' '.join(words)} "
