"""Reads the values between one pair of brackets: JSON, a Python literal or call, or Gemma's call.

Parsers give no positions, and stop at the first fault. This reader goes on wherever the meaning is
plain, as after a stray comma or at an unquoted key. Where it is not, the reader stops and says so.
It never skips anything but white space, commas, comments and keys.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

Path = tuple[str | int, ...]

LONGEST_PATH = 100

NUMBER = r"-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?"
LITERAL = rf"(?:{NUMBER}|true|false|null|True|False|None|NaN|-?Infinity)"
CHARACTERS = r'(?:[^"\\]++|\\.)*+'
FUNCTION = r"[^\W\d][\w.-]{0,200}+"
QUOTES = "\"'\u201c\u201d\u2018\u2019"

# Each kind of string, as its opening quote, its characters and its closing quote.
_STRINGS = (
    ('"""', r'(?:[^"\\]++|\\.|"(?!""))*+', '"""'),
    ('"', CHARACTERS, '"'),
    ("'''", r"(?:[^'\\]++|\\.|'(?!''))*+", "'''"),
    ("'", r"(?:[^'\\]++|\\.)*+", "'"),
    ("\u201c", '[^"\u201c\u201d]*+', "\u201d"),
    (r'<\|"\|>', r'(?:[^<]++|<(?!\|"\|>))*+', r'<\|"\|>'),  # Gemma 4
    ("<escape>", r"(?:[^<]++|<(?!escape>))*+", "<escape>"),  # FunctionGemma
)
_STRING = "|".join(
    rf"{opening}(?P<string>{characters})(?:{closing}|(?P<cut_off>\\?\Z))"
    for opening, characters, closing in _STRINGS
)
# A comment on the last line must not swallow the end of the document.
_COMMENT = r"(?://|\#[ ])(?:[^\n]{0,500}+(?=\n)|[^\n\]}]{0,500}+\Z)|/\*.{0,500}?\*/"
_SPACE = rf"(?:[^\S\f]++|{_COMMENT})*+"
# What ends a document whose brackets are still open: a code fence, a tag or a control token.
_END = r"```|</\w|</?tool_call>|<[|\uff5c]\w|<\w++\|>|\f|\Z"
# An unquoted value has a colon only as an address or a time does, since any other follows a key.
_BARE_PART = (
    rf'(?!{_END})(?:[^][{{}}(),:"\u201c\u201d\s]|:(?=/)|(?<=\d):(?=\d)|\([^][(){{}}"\n]{{1,200}}\))'
)
_BARE = (
    rf"(?![{QUOTES}]){_BARE_PART}"
    rf"(?:{_BARE_PART}|[ \t]++(?!/[/*]|\#[ ]|\w++=|'){_BARE_PART})*+"
)

_BETWEEN = regex.compile(
    rf"{_SPACE}(?:(?P<comma>,){_SPACE})*+(?:(?P<closing>[]}})])|(?P<end>(?={_END})))?", regex.DOTALL
)
_KEY = regex.compile(
    rf"(?:{_STRING}|(?P<bare>[\w$@][\w$@. -]{{0,200}}+)){_SPACE}(?:(?P<colon>:)|(?={_END}))",
    regex.DOTALL,
)
_KEYWORD = regex.compile(r"([^\W\d][\w-]{0,200}+)\s*+=(?!=)")
_VALUE = regex.compile(
    rf"{_SPACE}(?:[rRbBuUfF]{{0,2}}(?:{_STRING})"
    rf"|(?P<opening>[[{{]|\((?![^][(){{}},{QUOTES}]{{1,200}}\)))"  # "(1)" is no tuple
    rf"|(?P<function>{FUNCTION})\("
    rf"|(?P<bare>{LITERAL}(?=[ \t]++{LITERAL}(?![\w:]))|{_BARE})"
    rf"|(?={_END}))",
    regex.DOTALL,
)
_WRONG_CLOSING_QUOTE = regex.compile(rf"(?<!\\)[{QUOTES}]\s*+[]}}),:]")
_PYTHON_ESCAPE = regex.compile(r'\\x(?P<byte>\w\w)|\\(?P<quote>\')|\\.|(?P<quote>")', regex.DOTALL)
_CLOSING = {"{": "}", "[": "]", "(": ")"}


class Value(NamedTuple):
    """Where a value that holds no other lies. A string's quotes are left out."""

    start: int
    end: int
    path: Path


@dataclass
class Document:
    """What was read from one opening bracket, or from one tool call.

    Attributes:
        start: Its first character.
        end: The character after its last, or the one at which it broke.
        values: Those found, in order.
        is_broken: Whether there was a fault past which values cannot be told from keys.
        is_closed: Whether every bracket was closed.
        has_keys: Whether it has a key, or a keyword argument.
        has_quotes: Whether it has a string, or a key in quotes.
    """

    start: int
    end: int
    values: list[Value] = field(default_factory=list)
    is_broken: bool = False
    is_closed: bool = False
    has_keys: bool = False
    has_quotes: bool = False


def read_bracketed(text: str, start: int, path: Path = ()) -> Document:
    """Reads the object, array or call that opens at `start`, and whose own path is `path`."""
    reader = _Reader(text, start)
    try:
        reader.read(path)
    except _FaultError:
        reader.document.is_broken = True
    return reader.document


class _FaultError(Exception):
    """The text cannot be read any further."""


@dataclass
class _Open:
    """A bracket that has not been closed, and the number of items that it has so far."""

    start: int
    path: Path
    is_call: bool = False
    items: int = 0


class _Reader:
    """Reads one document. The document's `end` is the position that it has reached."""

    def __init__(self, text: str, start: int) -> None:
        self.document = Document(start, start)
        self._text = text
        self._stack: list[_Open] = []

    def read(self, path: Path) -> None:
        self._read_value(path)
        while self._stack:
            between = _BETWEEN.match(self._text, self.document.end)
            self.document.end = between.end()
            if between["closing"]:
                self._close(between["closing"])
            elif between["end"] is not None:
                return
            else:
                self._read_item(between)
        self.document.is_closed = True

    def _close(self, bracket: str) -> None:
        closed = self._stack.pop()
        if bracket != _CLOSING[self._text[closed.start]]:
            raise _FaultError
        if not closed.items:
            self._add((closed.start, self.document.end), closed.path)

    def _read_item(self, between: regex.Match[str]) -> None:
        inside, at = self._stack[-1], self.document.end
        is_object = self._text[inside.start] == "{"
        if inside.items and not between["comma"]:
            # Anything else that follows a value is likely the rest of a string with a quote in it.
            is_quoted_key = is_object and self._text[at] in QUOTES
            if not is_quoted_key and "\n" not in between[0]:
                raise _FaultError
        key: str | int | None = inside.items
        if is_object:
            key = self._read_key()
        elif inside.is_call and (keyword := _KEYWORD.match(self._text, at)):
            key = keyword[1]
            self.document.end, self.document.has_keys = keyword.end(), True
        inside.items += 1
        if key is not None:
            self._read_value((*inside.path, key)[:LONGEST_PATH])

    def _read_key(self) -> str | None:
        """The key, or None if the document ends before its colon."""
        if self._text[self.document.end] in QUOTES + "<":
            self.document.has_quotes = True
        key = _KEY.match(self._text, self.document.end)
        if key is None:
            raise _FaultError
        self.document.end = key.end()
        if key["colon"]:
            self.document.has_keys = True
            return key["bare"].rstrip() if key["bare"] else _unescaped(key["string"])
        if any(mark in key[0].rstrip() for mark in "]}\n"):  # it has swallowed what came after it
            raise _FaultError
        return None

    def _read_value(self, path: Path) -> None:
        value = _VALUE.match(self._text, self.document.end)
        if value is None:
            raise _FaultError
        self.document.end = value.end()
        if value["string"] is not None:
            self.document.has_quotes = True
            if value["cut_off"] is not None and _WRONG_CLOSING_QUOTE.search(value["string"]):
                raise _FaultError
            self._add(value.span("string"), path)
        elif value["bare"]:
            self._add(value.span("bare"), path)
        elif value["opening"]:
            self._stack.append(_Open(value.end() - 1, path))
        elif value["function"]:
            self._add(value.span("function"), (*path, "name"))
            self._stack.append(_Open(value.end() - 1, (*path, "arguments"), is_call=True))

    def _add(self, place: tuple[int, int], path: Path) -> None:
        self.document.values.append(Value(*place, path[:LONGEST_PATH]))


def _unescaped(key: str) -> str:
    if "\\" not in key:
        return key
    try:
        return str(json.loads(f'"{_PYTHON_ESCAPE.sub(_in_json, key)}"', strict=False))
    except ValueError:  # an escape that neither JSON nor Python has
        return key


def _in_json(escape: regex.Match[str]) -> str:
    if escape["byte"]:
        return f"\\u00{escape['byte']}"
    if escape["quote"]:
        return json.dumps(escape["quote"])[1:-1]
    return str(escape[0])
