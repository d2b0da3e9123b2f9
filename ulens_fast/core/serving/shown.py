"""The text that a `ulens` object may repeat: no more than the server gives its client."""

from __future__ import annotations

from typing import Any

from ..rule import Rule
from ..spans import plain_spans
from ..token_texts import decode
from ..trace import Trace


def shown_spans(trace: Trace, by: str, rule: Rule, has_parser: bool) -> dict[str, Any]:
    """As `plain_spans`, with a text that holds no thinking and no stop string.

    Args:
        trace: The answer's.
        by: The form of the spans.
        rule: That which scored it.
        has_parser: Whether the server takes thinking out of an answer, and so may hide it.
    """
    found = plain_spans(trace, by)
    if found["text"] is None:
        return found
    start, end = answer_range(trace)
    text, marker = found["text"][start:end], rule.thinking.marker
    # The parser may find a thinking where the lens found none, or a second one.
    if has_parser and (marker is None or any(tag in text for tag in marker.tags)):
        return {"text": None, "spans": None}
    for span in found["spans"]:
        span["start"] -= start
        span["end"] -= start
    return {"text": text, "spans": found["spans"]}


def response_of(trace: Trace, rule: Rule) -> str | None:
    """That text without its special tokens, for a grader. It is None without a tokenizer."""
    if trace.tokens is None:
        return None
    if "unclosed_thinking" in trace.flags:
        return ""
    (start, end), pieces, at = answer_range(trace), [], 0
    for token, text in zip(trace.token_ids.tolist(), trace.tokens, strict=True):
        piece = text[max(start - at, 0) : max(end - at, 0)]
        if piece and decode(rule.tokenizer, [token], special=False):
            pieces.append(piece)
        at += len(text)
    return "".join(pieces).strip()


def answer_range(trace: Trace) -> tuple[int, int]:
    tokens = trace.tokens or []
    first, overhang = trace._answer_start or (trace.thinking_steps, 0)
    end = sum(map(len, tokens)) - trace._hidden_tail
    return end if "unclosed_thinking" in trace.flags else max(
        sum(map(len, tokens[:first])) - overhang, 0
    ), end
