"""Where a text's sentences and words lie, as (start, end) pairs without the space around them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import regex

Range = tuple[int, int]

# Both splitters take quadratic time on some texts, so neither is given more than this at once.
LONGEST_SEGMENT = 2000
# The boundaries are those of Unicode's Annex 29, except that a number keeps its minus sign.
_UP_TO_A_BOUNDARY = regex.compile(r"(?:(?<!\w)[-\u2212](?=\d))?.+?\b", regex.WORD | regex.DOTALL)
_SAYS_SOMETHING = regex.compile(r"[\p{L}\p{N}\p{Sm}\p{So}]")
_ODD_SPACE = re.compile(r"[^\S\r\n\f ]")  # sentencex panics at one between an initial and its dot
# The dot of a list's number ends no sentence, and the stars that close emphasis begin none.
_LIST_DOT = re.compile(r"((?<![^\n\f])[ \t#*]{0,12}\d{1,3})\.(?=\** +\S)")
_CLOSING_STARS = re.compile("([.!?\u3002])(\\*+)")


def sentences(text: str) -> Iterator[Range]:
    """The end of a line ends one too, since headings and the items of lists have no full stop."""
    text = _CLOSING_STARS.sub(r"\2\1", _LIST_DOT.sub(r"\1:", _ODD_SPACE.sub(" ", text)))
    return _segments(text, _split_sentences)


def _split_sentences(text: str) -> list[str]:
    import sentencex

    try:
        # The language only picks the abbreviations. Every script's full stops are known.
        return list(sentencex.segment("en", text))
    except BaseException as error:
        # Rust's panic is no Exception, so it would get past a server's handlers and stop it.
        if type(error).__name__ != "PanicException":
            raise
        return [text]


def words(text: str) -> Iterator[Range]:
    """In scripts that are written without spaces, most are one character long."""
    return _segments(text, _UP_TO_A_BOUNDARY.findall)


def _segments(text: str, split: Callable[[str], list[str]]) -> Iterator[Range]:
    for line in re.finditer(r"[^\r\n\f]+", text):
        at = line.start()
        while at < line.end():
            limit = min(at + LONGEST_SEGMENT, line.end())
            pieces = list(filter(None, split(text[at:limit])))
            if limit < line.end() and len(pieces) > 1:
                limit -= len(pieces.pop())  # it may go on, so it is split again with what follows
            for piece in map(str.strip, pieces):
                start = text.index(piece, at)
                at = start + len(piece)
                if _SAYS_SOMETHING.search(piece):
                    yield start, at
            at = limit
