"""Putting each `ulens` object on its choice, in an OpenAI response."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

# Every server has it. It is several times faster than `json` at writing floats.
from pydantic_core import from_json, to_json

from .reporter import as_empty

Results = dict[int, Any]  # the `ulens` objects, by the index of the choice

_FRAME = "data: "
# A quote within a JSON string is escaped, so no text of the model's can pass for one of these keys.
_SHOWS_SOMETHING = re.compile(
    r'"(?:content|text)": ?"(?: |\\[nrt])*(?!\\[nrt])[^ "]|"(?:tool_calls|function_call)": ?\[?\{'
)


def shows_something(choice: Mapping[str, Any]) -> bool:
    """Whether a choice, or a piece of one, gives the client any text or a call of a tool."""
    message = choice.get("message") or choice.get("delta") or {}
    text = choice.get("text") or message.get("content") or ""
    return bool(text.strip() or message.get("tool_calls") or message.get("function_call"))


def for_client(ulens: dict[str, Any] | None, shown: bool) -> dict[str, Any] | None:
    """A server's parser may take a whole answer for thinking, and leave its client nothing."""
    return ulens if shown or ulens is None else as_empty(ulens)


def fill_body(response: Any, results: Results) -> None:
    """Changes the JSON body of a Starlette response. An error has no choices to change."""
    body = from_json(response.body)
    for choice in body.get("choices", ()):
        choice["ulens"] = for_client(results.get(choice["index"]), shows_something(choice))
    response.body = to_json(body)
    response.headers["content-length"] = str(len(response.body))


async def fill_stream(
    frames: AsyncGenerator[str, None],
    results: Results,
    choices: int,
    begin: Callable[[], object] = tuple,
) -> AsyncGenerator[str, None]:
    """Takes each result as its choice ends. Few frames are parsed.

    Args:
        frames: The server-sent events.
        results: Gains each choice's object before the frame that ends it.
        choices: How many of them to check for an answer that shows nothing: all, or 0.
        begin: Is called first, in the task that reads the frames.
    """
    begin()
    silent = set(range(choices))
    async with contextlib.aclosing(frames):
        async for frame in frames:
            if silent and _SHOWS_SOMETHING.search(frame):
                pieces = _chunk_of(frame).get("choices", ())
                silent -= {piece["index"] for piece in pieces if shows_something(piece)}
            yield filled_frame(frame, results, silent) if results else frame


def filled_frame(frame: str, results: Results, silent: set[int]) -> str:
    """A server-sent event, with the result of each choice that ends in it."""
    chunk = _chunk_of(frame)
    ended = [choice for choice in chunk.get("choices", ()) if choice.get("finish_reason")]
    for choice in ended:
        index = choice["index"]
        choice["ulens"] = for_client(results.pop(index, None), index not in silent)
    return f"{_FRAME}{to_json(chunk).decode()}\n\n" if ended else frame


def _chunk_of(frame: str) -> Any:
    return from_json(frame.removeprefix(_FRAME)) if frame.startswith(_FRAME + "{") else {}
