"""`Span`: a part of an answer, with the doubt of the steps that wrote it."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..files.formats import plain_values
from .flags import WRAPPING_TAGS
from .json_values import Path, json_values
from .reading import Floats, by_name
from .segments import Range, sentences, words

_FINDERS: dict[str, Callable[[str], Iterator[Any]]] = {
    "sentence": sentences,
    "word": words,
    "json": json_values,
}
FORMS = tuple(_FINDERS)
# A saved trace does not say which tokens are special, but no other single token looks like this.
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{2,}>|\[/?[A-Z_]{3,}\]")
_OPENING = re.compile(r"(?:[#* ]*\d{1,3}[.)]\** )?\W*\w?")  # any list number, and the first letter
_BARE_ANSWER = 6  # tokens; so short a sentence has no opening to speak of
# It may end a thinking with no marker, as gpt-oss's always does.
_TOOL_CALL = re.compile(r"<tool_call>|\[TOOL_CALLS\]| to=[^{\n]{1,200}?<\|message\|>")


@dataclasses.dataclass(frozen=True)
class Span:
    """A part of an answer.

    Attributes:
        path: A JSON value's keys and indices, up to the first 100. None for any other span.
        text: `"".join(trace.tokens)[start:end]`. A JSON string has its escapes, and no quotes.
        doubt: The largest entropy among its tokens, in nats. A very unlikely token, such as a
            forced one, counts by half its -log p, where that is larger.
            The first token of a sentence counts half, unless there are only six or fewer.
            It is infinite where a reading is NaN, and throughout a "padded" answer.
        start: Its first character.
        end: The character after its last.
        shares: Name -> share, in the state that produced its most doubtful token.
    """

    path: Path | None
    text: str
    doubt: float
    start: int
    end: int
    shares: dict[str, float] = dataclasses.field(repr=False)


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
        found = list(_FINDERS[by](_answer_alone(trace)))
    else:
        found = [_checked(pair, len(text)) for pair in by]
    doubts, steps = doubts_of(trace), steps_of(trace.tokens, found)
    if isinstance(by, str) and by == "sentence":
        doubts = doubts * _openings_halved(trace.tokens, text, found, steps)
    located = []
    for (start, end, *path), part in zip(found, steps, strict=True):
        peak = part.start + int(doubts[part].argmax())
        doubt, shares = float(doubts[peak]), by_name(trace.names, trace.shares[peak])
        span = Span(path[0] if path else None, text[start:end], doubt, start, end, shares)
        located.append((span, peak))
    return located


def plain_spans(trace: Any, by: str | None) -> dict[str, Any]:
    """What a result gains if spans are asked for: they, and the text that they count in."""
    if by is None:
        return {}
    if trace.tokens is None:
        return {"text": None, "spans": None}
    spans = [
        plain_values(vars(span)) | {"doubt": span.doubt if span.doubt < np.inf else None}
        for span in trace.spans(by)
    ]
    return {"text": "".join(trace.tokens), "spans": spans}


def steps_of(tokens: list[str], ranges: Iterable[tuple[Any, ...]]) -> list[slice]:
    """The steps that wrote any byte of each range, or for an empty one, of its two neighbours."""
    ends = np.cumsum([len(token) for token in tokens])
    starts, stops = np.array([pair[:2] for pair in ranges], np.int64).reshape(-1, 2).T
    characters = np.clip([starts - (starts == stops), stops - (starts < stops)], 0, ends[-1] - 1)
    first, last = ends.searchsorted(characters, "right")
    # The first bytes of a character are in the tokens before, which have no text of their own.
    begins = np.r_[0, ends[:-1]]
    return list(map(slice, begins.searchsorted(begins[first]).tolist(), (last + 1).tolist()))


def _openings_halved(
    tokens: list[str], text: str, found: list[Range], steps: list[slice]
) -> Floats:
    """Weights [T]. How a sentence opens is often a matter of style, and sometimes the answer."""
    weights = np.ones(len(tokens), np.float32)
    openings = [match.span() for s in found if (match := _OPENING.match(text, *s))]
    for opening, sentence in zip(steps_of(tokens, openings), steps, strict=True):
        if sentence.stop - sentence.start > _BARE_ANSWER:
            weights[opening] = 0.5
    return weights


def _answer_alone(trace: Any) -> str:
    """The text with form feeds over its thinking, tags and special tokens, so that none moves."""
    first, overhang = trace._answer_start or (trace.thinking_steps, 0)
    start = max(sum(map(len, trace.tokens[:first])) - overhang, 0)
    if "unclosed_thinking" in trace.flags:
        call = _TOOL_CALL.search("".join(trace.tokens), start)
        if call is None or trace.finish_reason != "stop":
            return ""
        start = call.end()
    text = "".join("\f" * len(t) if _SPECIAL_TOKEN.fullmatch(t) else t for t in trace.tokens)
    answer = WRAPPING_TAGS.sub(lambda tag: "\f" * len(tag[0]), text[start:]).rstrip("\f")
    return "\f" * start + re.sub("[\ud800-\udfff]", "\ufffd", answer)


def _checked(pair: Any, length: int) -> Range:
    try:
        start, end = map(operator.index, pair)
    except (TypeError, ValueError):
        raise TypeError(f"A range must be two whole numbers, not {pair!r:.60}.") from None
    if not 0 <= start <= end <= length:
        raise ValueError(f"The range {start, end} does not lie in the text's {length} characters.")
    return start, end
