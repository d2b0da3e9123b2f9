"""Copying `ulens` from the engine's outputs to the choices of an OpenAI response."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from typing import Any

from ...models.patch import Method, wrap_class
from .settings import validate_options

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
    """Puts each result on its choice, and returns the response."""
    for choice in getattr(response, "choices", ()):  # an error has none
        if choice.index in results:
            choice.ulens = results[choice.index]
    return response


def fill_from(response: Any, outputs: Iterable[Any]) -> Any:
    """As `fill`, with the results taken from finished outputs."""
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


@functools.cache
def wrap_endpoints() -> None:
    """Makes the chat and completion endpoints pass `ulens` on. It acts once."""
    from vllm.entrypoints.openai.chat_completion.batch_serving import OpenAIServingChatBatch
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion

    # The engine's own check would come after a stream's status line.
    async def create(original: Method, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        validate_options(request.vllm_xargs)
        return await original(self, request, *args, **kwargs)

    wrap_class(OpenAIServingChat, "create_chat_completion")(create)
    wrap_class(OpenAIServingCompletion, "create_completion")(create)

    @wrap_class(OpenAIServingChat, "chat_completion_full_generator")
    async def chat(
        original: Method, self: Any, request: Any, outputs: Any, *a: Any, **k: Any
    ) -> Any:
        results: Results = {}
        watched = watch(outputs, results)
        return fill(await original(self, request, watched, *a, **k), results)

    @wrap_class(OpenAIServingChatBatch, "chat_completion_full_generator_batch")
    async def chats(original: Method, self: Any, request: Any, each: Any, *a: Any, **k: Any) -> Any:
        results: Results = {}
        watched = [watch(outputs, results, index) for index, outputs in enumerate(each)]
        return fill(await original(self, request, watched, *a, **k), results)

    @wrap_class(OpenAIServingChat, "chat_completion_stream_generator")
    def chat_stream(
        original: Method, self: Any, request: Any, outputs: Any, *a: Any, **k: Any
    ) -> Any:
        results: Results = {}
        watched = watch(outputs, results)
        return fill_stream(original(self, request, watched, *a, **k), results)

    @wrap_class(OpenAIServingCompletion, "request_output_to_completion_response")
    def completion(
        original: Method, self: Any, outputs: Any, request: Any, *a: Any, **k: Any
    ) -> Any:
        # With max_tokens=0, vLLM samples a token all the same, and drops it.
        answered = outputs if request.max_tokens != 0 else ()
        return fill_from(original(self, outputs, request, *a, **k), answered)

    @wrap_class(OpenAIServingCompletion, "completion_stream_generator")
    def completion_stream(original: Method, self: Any, request: Any, *a: Any, **k: Any) -> Any:
        results: Results = {}
        if request.max_tokens == 0:
            return original(self, request, *a, **k)
        inputs, outputs, *rest = a
        watched = watch_prompts(outputs, results, request.n or 1)
        return fill_stream(original(self, request, inputs, watched, *rest, **k), results)
