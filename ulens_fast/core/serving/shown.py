"""The text that a `ulens` object may repeat: no more than the server gives its client."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..json_values import json_values
from ..marker import Marker
from ..spans import answer_range, plain_spans
from ..thinking import ThinkingFinder
from ..trace import Trace


def shown_spans(trace: Trace, by: str, marker: Marker | None, has_parser: bool) -> dict[str, Any]:
    """As `plain_spans`, with a text that holds no thinking and no stop string.

    Args:
        trace: The answer's.
        by: The form of the spans.
        marker: That of the model's thinking.
        has_parser: Whether the server takes thinking out of an answer, and so may hide it.
    """
    found = plain_spans(trace, by)
    if found["text"] is None:
        return found
    start, end = answer_range(trace)
    text = found["text"][start:end]
    if has_parser and _may_hold_thinking(text, marker):
        return {"text": None, "spans": None}
    for span in found["spans"]:
        span["start"] -= start
        span["end"] -= start
    return {"text": text, "spans": found["spans"]}


def shown_response(trace: Trace, prompt: Sequence[int], thinking: ThinkingFinder) -> str | None:
    """As `ThinkingFinder.response`, without a stop string. It is None with no tokenizer."""
    if trace.tokens is None:
        return None
    cut_off = "".join(trace.tokens)[answer_range(trace)[1] :]
    response = thinking.response(prompt, trace.token_ids.tolist())
    return response.removesuffix(cut_off.strip()).rstrip()


def without_further_calls(ulens: dict[str, Any]) -> dict[str, Any]:
    """For a server that gives its client only the first of several tool calls."""
    paths = [path for _, _, path in json_values(ulens.get("text") or "")]
    names = [path for path in paths if path[-1:] == ("name",) and len(path) <= 2]
    calls = [path for path in names if len(path) == 1 or isinstance(path[0], int)]
    return ulens | {"text": None, "spans": None} if len(calls) > 1 else ulens


def _may_hold_thinking(text: str, marker: Marker | None) -> bool:
    """A server's parser may find a thinking where the lens found none, or a second one."""
    if marker is None:
        return True
    return any(tag in text for tag in (marker.openings if marker.is_header else marker.tags))
