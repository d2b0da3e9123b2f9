"""Putting each `ulens` object on its choice, in an OpenAI response that is already text."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

# Every server has it. It is several times faster than `json` at writing floats.
from pydantic_core import from_json, to_json

Results = dict[int, Any]  # the `ulens` objects, by the index of the choice
_FRAME = "data: "


def fill_body(response: Any, results: Results) -> None:
    """Changes the JSON body of a Starlette response. An error has no choices to change."""
    body = from_json(response.body)
    for choice in body.get("choices", ()):
        choice["ulens"] = results.get(choice["index"])
    response.body = to_json(body)
    response.headers["content-length"] = str(len(response.body))


async def fill_stream(
    frames: AsyncGenerator[str, None], results: Results, begin: Callable[[], object] = tuple
) -> AsyncGenerator[str, None]:
    """Takes each result as its choice ends. Only a frame that follows such an end is parsed.

    `begin` is called first, in the task that reads the frames.
    """
    begin()
    async with contextlib.aclosing(frames):
        async for frame in frames:
            yield filled_frame(frame, results) if results else frame


def filled_frame(frame: str, results: Results) -> str:
    """A server-sent event, with the result of each choice that ends in it."""
    if not frame.startswith(_FRAME + "{"):
        return frame
    chunk = from_json(frame.removeprefix(_FRAME))
    ended = [choice for choice in chunk.get("choices", ()) if choice.get("finish_reason")]
    for choice in ended:
        choice["ulens"] = results.pop(choice["index"], None)
    return f"{_FRAME}{to_json(chunk).decode()}\n\n" if ended else frame
