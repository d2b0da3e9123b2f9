"""Copying `ulens` from the engine's outputs to the choices of an OpenAI response."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from typing import Any

Results = dict[int, Any]  # by the index of the choice
_FRAME = "data: "


async def watch(
    outputs: AsyncIterator[Any], results: Results, first_choice: int = 0
) -> AsyncGenerator[Any, None]:
    """Passes a chat's outputs through, and notes each finished answer's result."""
    async for output in outputs:
        for answer in output.outputs:
            if answer.finish_reason is not None and hasattr(answer, "ulens"):
                results[first_choice + answer.index] = answer.ulens
        yield output


async def watch_prompts(
    outputs: AsyncIterator[Any], results: Results, choices_each: int
) -> AsyncGenerator[Any, None]:
    """The same for a completion, whose outputs come with the index of their prompt."""
    async for item in outputs:
        for answer in item[1].outputs:
            if answer.finish_reason is not None and hasattr(answer, "ulens"):
                results[item[0] * choices_each + answer.index] = answer.ulens
        yield item


def fill(response: Any, results: Results) -> Any:
    for choice in getattr(response, "choices", ()):  # an error has none
        if choice.index in results:
            choice.ulens = results[choice.index]
    return response


def fill_from(response: Any, outputs: Iterable[Any]) -> Any:
    answers = enumerate(answer for output in outputs for answer in output.outputs)
    return fill(response, {i: answer.ulens for i, answer in answers if hasattr(answer, "ulens")})


async def fill_stream(
    frames: AsyncGenerator[str, None], results: Results
) -> AsyncGenerator[str, None]:
    """Only a frame that follows the end of an answer is parsed."""
    async with contextlib.aclosing(frames):
        async for frame in frames:
            yield _with_results(frame, results.pop) if results else frame


def _with_results(frame: str, take: Callable[[int, Any], Any]) -> str:
    if not frame.startswith(_FRAME + "{"):
        return frame
    chunk = json.loads(frame.removeprefix(_FRAME))
    ended = [choice for choice in chunk.get("choices", ()) if choice.get("finish_reason")]
    for choice in ended:
        choice["ulens"] = take(choice["index"], None)
    return f"{_FRAME}{json.dumps(chunk, separators=(',', ':'))}\n\n" if ended else frame
