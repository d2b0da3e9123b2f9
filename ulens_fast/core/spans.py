"""Finding an answer's sentences, words and values, each with the doubt of its own steps."""

from __future__ import annotations

import heapq
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import regex

from ..files.formats import plain_values
from .flags import WRAPPING_TAGS
from .grounding import LONGEST_DECLINE, TextKind, gives_no_value, only_declines
from .json_values import holds_data, json_values
from .reading import Floats, by_name, token_doubts
from .thinking import HARMONY_HEADER, TOOL_CALL_TAGS
from .trace import HEAD, Span, Trace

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


FORMS = ("sentence", "word", "json")
# A saved trace does not say which tokens are special, but no other single token looks like this.
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{2,}>|\[/?[A-Z_]{3,}\]")
_OPENING = re.compile(r"(?:[#* ]*\d{1,3}[.)]\** )?\W*\w?")  # any list number, and the first letter
_BARE_ANSWER = 6  # tokens; so short a sentence has no opening to speak of
# Where the answer starts in a thinking that is flagged as unclosed, but ended in a tool call.
_TOOL_CALL = re.compile(
    "|".join(f"(?={re.escape(tag)})" for tag in TOOL_CALL_TAGS)
    + r"|(?=<\uff5cDSML\uff5c)| to=[^{\n]{1,200}?<\|message\|>"
)


Located = list[tuple[Span, int]]  # each with its most doubtful step


def doubts_of(trace: Trace) -> Floats:
    """[T]. What cannot be judged is infinite, since NaN would slip under a limit."""
    doubts = token_doubts(trace.entropy, trace.logprob)
    return np.full_like(doubts, np.inf) if "padded" in trace.flags else doubts


def located_spans(trace: Trace, by: str | Iterable[Range]) -> Located:
    """See `Trace.spans`."""
    if isinstance(by, str) and by not in FORMS:
        raise ValueError(f"by must be one of {FORMS} or (start, end) pairs, not {by!r:.60}.")
    if trace.tokens is None:
        raise ValueError("Spans need the tokens' text, and this trace was made with no tokenizer.")
    text = "".join(trace.tokens)
    if isinstance(by, str):
        found = _parts(trace, trace.tokens, by)
    else:
        found = [_checked(pair, len(text)) for pair in by]
    first = answer_start(trace)[0]
    doubts, steps = doubts_of(trace), steps_of(trace.tokens, found, first)
    if isinstance(by, str) and by == "sentence":
        doubts = doubts * _openings_halved(trace.tokens, text, found, steps, first)
    located = []
    for (start, end, *keys), part in zip(found, steps, strict=True):
        peak = part.start + int(doubts[part].argmax())
        doubt, shares = float(doubts[peak]), by_name(trace.names, trace.shares[peak])
        said, path = text[start:end], keys[0] if keys else None
        ungrounded = _ungrounded(trace, part, said, is_value=path is not None)
        span = Span(path, said, doubt, start, end, shares, ungrounded)
        located.append((span, peak))
    return located


def plain_spans(trace: Trace, by: str | None) -> dict[str, Any]:
    """What a result gains if spans are asked for: they, and the text that they count in."""
    if by is None:
        return {}
    if trace.tokens is None:
        return {"text": None, "spans": None}
    spans = [plain_values(vars(span)) for span in trace.spans(by)]
    for span in spans:
        span |= {name: None for name in ("doubt", "ungrounded") if span[name] == "inf"}
    return {"text": "".join(trace.tokens), "spans": spans}


def steps_of(
    tokens: list[str], ranges: Iterable[tuple[Any, ...]], answer_step: int = 0
) -> list[slice]:
    """The steps that wrote any byte of each range, or for an empty one, of its two neighbours.

    `answer_step` is the first after the thinking, whose tokens have no text if it is hidden.
    """
    ends = np.cumsum([len(token) for token in tokens])
    starts, stops = np.array([pair[:2] for pair in ranges], np.int64).reshape(-1, 2).T
    characters = np.clip([starts - (starts == stops), stops - (starts < stops)], 0, ends[-1] - 1)
    first, last = ends.searchsorted(characters, "right")
    # The first bytes of a character are in the tokens before, which have no text of their own.
    begins = np.r_[0, ends[:-1]]
    earliest = np.where(first >= answer_step, answer_step, 0)
    first = np.maximum(begins.searchsorted(begins[first]), earliest)
    return list(map(slice, first.tolist(), (last + 1).tolist()))


def _ungrounded(trace: Trace, steps: slice, text: str, is_value: bool) -> float | None:
    """What cannot be judged is infinite, as its doubt is."""
    if trace._grounded is None:
        return None
    kind: TextKind = "claim"
    if steps.stop - steps.start <= LONGEST_DECLINE:
        if is_value:
            kind = "null" if gives_no_value(text) else "claim"
        elif only_declines(text):
            kind = "decline"
    value: float = trace._grounded.of_part(trace.entropy, steps, kind)
    return math.inf if math.isnan(value) else value


def _openings_halved(
    tokens: list[str], text: str, found: Sequence[Range], steps: list[slice], answer_step: int
) -> Floats:
    """Weights [T]. How a sentence opens is often a matter of style, and sometimes the answer."""
    weights = np.ones(len(tokens), np.float32)
    openings = [match.span() for s in found if (match := _OPENING.match(text, *s))]
    for opening, sentence in zip(steps_of(tokens, openings, answer_step), steps, strict=True):
        if sentence.stop - sentence.start > _BARE_ANSWER:
            weights[opening] = 0.5
    return weights


def answer_start(trace: Trace) -> tuple[int, int]:
    """The answer's first step, and its first character."""
    step, overhang = trace._answer_start or (trace.thinking_steps, 0)
    character = max(sum(map(len, (trace.tokens or [])[:step])) - overhang, 0)
    return (step - 1 if overhang else step), character


def special_steps(trace: Trace) -> list[int]:
    """The steps after any thinking whose tokens no client would be shown."""
    tokens, shown = trace.tokens or [], trace.text or ""
    special = {token for token in set(tokens) if _SPECIAL_TOKEN.fullmatch(token)}
    hidden = {token for token in special if token not in shown}
    return [step for step in range(trace.thinking_steps, len(tokens)) if tokens[step] in hidden]


def opens_with_data(trace: Trace) -> bool:
    """Whether the answer's first `HEAD` tokens hold JSON or a tool call."""
    if trace._head is not None:
        return holds_data(trace._head())
    return holds_data("".join((trace.tokens or [])[answer_start(trace)[0] :][:HEAD]))


def answer_range(trace: Trace) -> Range:
    """Where the answer lies in the tokens' text: after any thinking, and before any stop string."""
    text, start = "".join(trace.tokens or ()), answer_start(trace)[1]
    end = max(len(text) - trace._hidden_tail, 0)
    if "unclosed_thinking" in trace.flags:
        call = _TOOL_CALL.search(text, start)
        start = end if call is None or trace.finish_reason != "stop" else call.end()
    return min(start, end), end


def _parts(trace: Trace, tokens: list[str], by: str) -> Sequence[tuple[Any, ...]]:
    """What is not to be searched is covered with form feeds, so that no character moves."""
    start, end = answer_range(trace)
    text = "".join(tokens)[:end]
    if by == "json":
        # Tags may be the syntax of a call, or part of a string, so only the end token goes.
        last = next(filter(None, reversed(tokens)), "")
        answer = text[start:].removesuffix(last if _SPECIAL_TOKEN.fullmatch(last) else "")
        return json_values("\f" * start + answer)
    plain = "".join("\f" * len(t) if _SPECIAL_TOKEN.fullmatch(t) else t for t in tokens)
    answer = _covered(plain[:end], HARMONY_HEADER.finditer(text, start), start)
    answer = WRAPPING_TAGS.sub(lambda tag: "\f" * len(tag[0]), answer)
    answer = re.sub("[\ud800-\udfff]", "\ufffd", answer)
    return sentences(answer) if by == "sentence" else list(words(answer))


def _covered(text: str, matches: Iterable[re.Match[str]], start: int) -> str:
    """The text with form feeds over the matches, and over all that comes before `start`."""
    pieces = ["\f" * start]
    for match in matches:
        pieces += text[start : match.start()], "\f" * len(match[0])
        start = match.end()
    return "".join(pieces) + text[start:]


def _checked(pair: Any, length: int) -> Range:
    try:
        start, end = map(operator.index, pair)
    except (TypeError, ValueError):
        raise TypeError(f"A range must be two whole numbers, not {pair!r:.60}.") from None
    if not 0 <= start <= end <= length:
        raise ValueError(f"The range {start, end} does not lie in the text's {length} characters.")
    return start, end
