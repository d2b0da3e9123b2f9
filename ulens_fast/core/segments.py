"""Where a text's sentences and words lie, as (start, end) pairs without the space around them."""

from __future__ import annotations

import heapq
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
_LINE_END = re.compile(r"[\r\n\f]")
_IN_BRACKETS = r"[^][\r\n\f]{0,100}+"
_LINK = r"(?:\([^()\s]{1,500}+\))?"
_CITATION = "|".join(
    (
        rf"\^?\[\[?(?=[\^@]|[^][\d]{{0,40}}+\d){_IN_BRACKETS}\]\]?{_LINK}",  # [^a], [1, 2], [doc3]
        rf"(?<! )\^?\[{_IN_BRACKETS}\]{_LINK}",  # with no space before it, any label
        r"\u3010(?=[^\u3011\d]{0,40}+\d)[^\u3011\r\n\f]{1,100}+\u3011",  # in lenticular brackets
        r"\([^()\r\n\f]{1,100}, \d{4}[a-z]?\)",  # (Smith, 2020)
        r"<sup>[^<\r\n\f]{1,100}+</sup>",
        r"[\u00b9\u00b2\u00b3\u2070\u2074-\u2079]++",  # raised digits
    )
)
# One that stands apart and before a word in lower case is the subject of the next sentence.
_CITATIONS_AFTER_A_STOP = regex.compile(
    r"""[.!?\u3002\uff01\uff1f]["')*\u201d\u2019\u300d]{0,4}+"""
    rf"\K(?P<apart> )?(?:{_CITATION})(?:[,;]? ?(?:{_CITATION})){{0,50}}+\**+(?(apart)(?! \p{{Ll}}))"
)


def sentences(text: str) -> list[Range]:
    """The end of a line ends one too, since headings and the items of lists have no full stop.

    A citation after a full stop belongs to the sentence before it.
    """
    text = _ODD_SPACE.sub(" ", text)
    citations = {citation.span() for citation in _CITATIONS_AFTER_A_STOP.finditer(text)}
    if citations:
        text = _CITATIONS_AFTER_A_STOP.sub(lambda citation: " " * len(citation[0]), text)
    text = _CLOSING_STARS.sub(r"\2\1", _LIST_DOT.sub(r"\1:", text))
    found: list[Range] = []
    for start, end in heapq.merge(_segments(text, _split_sentences), sorted(citations)):
        if found and (start, end) in citations and not _LINE_END.search(text, found[-1][1], start):
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found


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
