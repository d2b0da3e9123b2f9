"""For a program that calls a server. It needs nothing but the standard library."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

# Where the clients and servers keep a reply, or the fields of it that they do not know.
_WRAPPERS = (
    *("message", "delta", "chunk", "response", "body"),
    *("provider_specific_fields", "response_metadata", "meta_info"),
)


def ulens_of(reply: object, choice: int = 0) -> dict[str, Any] | None:
    """The `ulens` object of a server's reply, wherever the client has put it.

    Args:
        reply: A whole reply, the last chunk of a stream, or a list of a stream's chunks. It may be
            from the clients of OpenAI, Anthropic or LiteLLM, from `ChatULens`, or plain JSON.
        choice: Which answer, if several were asked for.

    Returns:
        None if there is no such object, as in an earlier chunk. Hold back an answer that has none.

    Example:
        ulens = ulens_of(client.chat.completions.create(model=name, messages=chat))
        is_served = ulens is not None and ulens["decision"] == "accept"
    """
    parsed = json.loads(reply) if isinstance(reply, str | bytes) else reply
    chunks = reversed(parsed) if isinstance(parsed, list) else [parsed]
    return next(filter(None, (_within(chunk, choice) for chunk in chunks)), None)


def _within(holder: object, choice: int) -> dict[str, Any] | None:
    if holder is None:
        return None
    if choice == 0 and isinstance(found := _field(holder, "ulens"), dict):
        return found
    for answer in _field(holder, "choices") or _field(holder, "outputs") or ():
        if (_field(answer, "index") or 0) == choice:
            return _within(answer, 0)
    inner = (_within(_field(holder, name), choice) for name in _WRAPPERS)
    return next(filter(None, inner), None)


def _field(holder: object, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
