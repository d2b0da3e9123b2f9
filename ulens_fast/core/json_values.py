"""Where the values of any JSON in a text lie.

JSON parsers give no positions, or stop at the first fault. A model's JSON stands amid prose, and
may be cut off or have a stray comma, a comment or an unquoted value. Its values are wanted anyway.
A document that is never closed ends at a code fence, a closing tag or a form feed.
Only a quote that should have been escaped can hide the values after it.
"""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import regex

Path = tuple[str | int, ...]
Value = tuple[int, int, Path]

LONGEST_PATH = 100

_CHARACTERS = r'(?:[^"\\]|\\.)*+'
_LITERAL = r"(?:-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?|true|false|null)"
_COMMENT = r"//[^\n]{0,500}+|/\*.{0,500}?\*/"
_OBJECT = rf'\{{(?:\s|{_COMMENT}){{0,200}}+"{_CHARACTERS}"\s*+:'
_ARRAYS = rf"\[(?:[\s\[\],]|\{{\}}|{_COMMENT}){{0,200}}+"
_ITEM = rf'(?:"{_CHARACTERS}(?:"|\\?\Z)|{_LITERAL})(?=\s*+(?:[,\]/]|\Z))\s*+'
_ITEMS = rf"{_ITEM}(?:\](?!\()|\Z|/|,\s*+(?:{_ITEM}|[\[\]{{/]|\Z))"
# Prose, maths and code have brackets too: row["name"], [0, 1), "as [1] shows". So an array with no
# object needs sound first items, and one of numbers must open a line or follow a colon.
_OPENING = regex.compile(
    rf'(?:{_ARRAYS})?{_OBJECT}|(?<![A-Za-z0-9_\])]){_ARRAYS}(?="){_ITEMS}'
    rf"|(?=\[)(?<=(?:^|[:\uff1a`>\f])[ \t*]*)(?!\[\d+\]){_ARRAYS}{_ITEMS}"
    r"|(?=\[\d+\][ \t]*(?:$|\f))(?<=(?:^|\f)[ \t]*)",
    regex.DOTALL | regex.MULTILINE,
)
_ALONE = regex.compile(
    rf'\s*+(?:```json\s*+)?(?:"(?P<value>{_CHARACTERS})"|(?P<value>{_LITERAL}))[\s`]*+',
    regex.DOTALL,
)
_TOKEN = regex.compile(
    rf'"(?P<value>{_CHARACTERS})(?:"|\\?\Z)(?P<key>\s*+:)?|{_COMMENT}|(?P<end>```|</\w|\f)'
    r'|(?P<mark>[][{},])|(?P<value>[^][{},"\s](?:[ \t]*+(?!(?<=\s)/[/*]|```|</)[^][{},"\s])*+)',
    regex.DOTALL,
)


@dataclass
class _Open:
    """An object or an array that has not been closed."""

    start: int
    is_array: bool
    path: Path | None  # None if it is a stray one, with no key
    next: str | int | None  # the key or index of the value that is due
    is_empty: bool = True

    def take(self) -> Path | None:
        """The path of the value that is due, if one is."""
        due, self.is_empty = self.next, False
        self.next = due + 1 if isinstance(due, int) else None
        return None if self.path is None or due is None else (*self.path, due)[:LONGEST_PATH]


def json_values(text: str) -> Iterator[Value]:
    """(start, end, path) of each value that holds no other. A string's quotes are left out."""
    if alone := _ALONE.fullmatch(text):
        yield alone.start("value"), alone.end("value"), ()
        return
    at = 0
    while opening := _OPENING.search(text, at):
        at = yield from _document(text, opening.start())


def _document(text: str, start: int) -> Generator[Value, None, int]:
    """Yields the values, and returns where the document ends."""
    stack: list[_Open] = []
    for token in _TOKEN.finditer(text, start):
        mark = token["mark"]
        if mark in ("{", "["):
            path = stack[-1].take() if stack else ()
            stack.append(_Open(token.start(), mark == "[", path, 0 if mark == "[" else None))
        elif mark in ("}", "]"):
            closed = stack.pop()
            if closed.is_empty and closed.path:
                yield closed.start, token.end(), closed.path
        elif token["key"] and not stack[-1].is_array:
            stack[-1].next = _unescaped(token["value"])
        elif token["value"] is not None and (path := stack[-1].take()) is not None:
            yield token.start("value"), token.end("value"), path
        if token["end"] or not stack:
            return int(token.end())
    return len(text)


def _unescaped(key: str) -> str:
    try:
        return str(json.loads(f'"{key}"', strict=False))
    except ValueError:  # an escape that JSON does not have
        return key
