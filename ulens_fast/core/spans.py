"""`Span`: a part of an answer, with the doubt of the steps that wrote it."""

from __future__ import annotations

import dataclasses
import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..files.formats import plain_values
from .bracketed import Path
from .declines import LONGEST_DECLINE, gives_no_value, only_declines
from .flags import WRAPPING_TAGS
from .json_values import json_values
from .marker import HARMONY_HEADER, TOOL_CALL_TAGS
from .probe import TextKind
from .reading import Floats, by_name
from .segments import Range, sentences, words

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


@dataclasses.dataclass(frozen=True)
class Span:
    """A part of an answer.

    Attributes:
        path: A JSON value's keys and indices, up to the first 100. None for any other span.
            A tool call in tags or in Python's syntax has ("name",) and ("arguments", key).
        text: `"".join(trace.tokens)[start:end]`. A JSON string has its escapes, and no quotes.
        doubt: The largest entropy among its tokens, in nats. A very unlikely token, such as a
            forced one, counts by half its -log p, where that is larger.
            The first token of a sentence counts half, unless there are only six or fewer.
            It is infinite where a reading is NaN, and throughout a "padded" answer.
        start: Its first character.
        end: The character after its last.
        shares: Name -> share, in the state that produced its most doubtful token.
        ungrounded: As `Trace.ungrounded`, over its own steps. For a `null`, higher means that the
            sources more likely do give a value. It is None without a grounding.
    """

    path: Path | None
    text: str
    doubt: float
    start: int
    end: int
    shares: dict[str, float] = dataclasses.field(repr=False)
    ungrounded: float | None = None


Located = list[tuple[Span, int]]  # each with its most doubtful step


def token_doubts(entropy: Floats, logprob: Floats) -> Floats:
    """[T]. Under greedy decoding it is the entropy, as it is where a trace has no logprob.

    Half of -log p shows a token that the model would not have chosen. All of it would show every
    sampled turn of phrase too.
    """
    return np.where(np.isnan(entropy), np.inf, np.fmax(entropy, -logprob / 2))


def doubts_of(trace: Any) -> Floats:
    """[T]. What cannot be judged is infinite, since NaN would slip under a limit."""
    doubts = token_doubts(trace.entropy, trace.logprob)
    return np.full_like(doubts, np.inf) if "padded" in trace.flags else doubts


def located_spans(trace: Any, by: str | Iterable[Range]) -> Located:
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


def plain_spans(trace: Any, by: str | None) -> dict[str, Any]:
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


def _ungrounded(trace: Any, steps: slice, text: str, is_value: bool) -> float | None:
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


def answer_start(trace: Any) -> tuple[int, int]:
    """The answer's first step, and its first character."""
    step, overhang = trace._answer_start or (trace.thinking_steps, 0)
    character = max(sum(map(len, (trace.tokens or [])[:step])) - overhang, 0)
    return (step - 1 if overhang else step), character


def answer_range(trace: Any) -> Range:
    """Where the answer lies in the tokens' text: after any thinking, and before any stop string."""
    text, start = "".join(trace.tokens), answer_start(trace)[1]
    end = max(len(text) - trace._hidden_tail, 0)
    if "unclosed_thinking" in trace.flags:
        call = _TOOL_CALL.search(text, start)
        start = end if call is None or trace.finish_reason != "stop" else call.end()
    return min(start, end), end


def _parts(trace: Any, tokens: list[str], by: str) -> Sequence[tuple[Any, ...]]:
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
