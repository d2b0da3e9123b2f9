"""Copying `ulens` from the engine's outputs to the response of each endpoint."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import Any

from ...core.choices import Results, fill_stream, for_client, shows_something
from ...models.patch import Method, Patch, wrap_class
from .settings import FIRST_CALL_ONLY, validate_options

_LAST_DELTA = "event: message_delta\ndata: "
_SHOWN_BLOCK = re.compile(r'"type": ?"(text_delta|tool_use)"')
_STREAM = contextvars.ContextVar[tuple[str, int | None, Results]]("ulens_fast")


async def watch(
    outputs: AsyncIterator[Any], results: Results, first_choice: int = 0
) -> AsyncGenerator[Any, None]:
    """Passes a chat's outputs through, and notes each finished answer's result."""
    async for output in outputs:
        for answer in output.outputs:
            if answer.finish_reason is not None and hasattr(answer, "ulens"):
                results[first_choice + answer.index] = answer.ulens
        yield output


def streamed(
    frames: AsyncGenerator[str, None], request_id: str, parsed: int, choices_each: int | None = None
) -> AsyncGenerator[str, None]:
    """Puts each result on its choice's last frame.

    A chat gives how many choices are `parsed` for thinking, and a completion its `choices_each`
    prompt.

    The engine is asked as the first frame is, and there `stream_of` finds this stream. To `watch`
    the outputs instead would cost a generator's turn for each token.
    """
    results: Results = {}
    return fill_stream(
        frames, results, parsed, lambda: _STREAM.set((request_id, choices_each, results))
    )


def stream_of(request_id: str) -> tuple[Results, int] | None:
    """Where the results of an engine request go, and the index of its first choice."""
    ours, choices_each, results = _STREAM.get((None, None, {}))
    if choices_each is None:
        return (results, 0) if request_id == ours else None
    whole, _, prompt = request_id.rpartition("-")
    return (results, int(prompt) * choices_each) if whole == ours and prompt.isdecimal() else None


def fill(response: Any, results: Results) -> Any:
    """Puts each result on its choice, and returns the response."""
    for choice in getattr(response, "choices", ()):  # an error has none
        if choice.index in results:
            message = getattr(choice, "message", None)
            shown = message is None or shows_something({"message": vars(message)})
            choice.ulens = for_client(results[choice.index], shown)
    return response


def fill_from(response: Any, outputs: Iterable[Any]) -> Any:
    """As `fill`, with the results taken from finished outputs."""
    answers = enumerate(answer for output in outputs for answer in output.outputs)
    return fill(response, {i: answer.ulens for i, answer in answers if hasattr(answer, "ulens")})


@functools.cache
def wrap_endpoints() -> None:
    """Makes the endpoints pass `ulens` on. It acts once."""
    _wrap_choices()
    _wrap_responses()
    _wrap_messages()


async def _create(original: Method, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """The engine's own check would come after a stream's status line."""
    hides_thinking = not getattr(request, "include_reasoning", True)
    validate_options(request.vllm_xargs, self.engine_client.vllm_config, hides_thinking)
    if request.vllm_xargs and getattr(request, "parallel_tool_calls", None) is False:
        request.vllm_xargs = {**request.vllm_xargs, FIRST_CALL_ONLY: 1}
    return await original(self, request, *args, **kwargs)


def _wrap_choices() -> None:
    from vllm.entrypoints.openai.chat_completion.batch_serving import OpenAIServingChatBatch
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion

    wrap_class(OpenAIServingChat, "create_chat_completion")(_create)
    wrap_class(OpenAIServingCompletion, "create_completion")(_create)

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
        original: Method, self: Any, request: Any, outputs: Any, name: str, *a: Any, **k: Any
    ) -> Any:
        return streamed(original(self, request, outputs, name, *a, **k), name, request.n or 1)

    @wrap_class(OpenAIServingCompletion, "request_output_to_completion_response")
    def completion(
        original: Method, self: Any, outputs: Any, request: Any, *a: Any, **k: Any
    ) -> Any:
        # With max_tokens=0, vLLM samples a token all the same, and drops it.
        answered = outputs if request.max_tokens != 0 else ()
        return fill_from(original(self, outputs, request, *a, **k), answered)

    @wrap_class(OpenAIServingCompletion, "completion_stream_generator")
    def completion_stream(original: Method, self: Any, request: Any, *a: Any, **k: Any) -> Any:
        frames, (_, _, name, *_) = original(self, request, *a, **k), a
        return frames if request.max_tokens == 0 else streamed(frames, name, 0, request.n or 1)


def _wrap_responses() -> None:
    """A stream's last event holds the whole response, which is made as an unstreamed one is."""
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

    wrap_class(OpenAIServingResponses, "create_responses")(_create)

    @wrap_class(OpenAIServingResponses, "_generate_with_builtin_tools")
    def generate(original: Method, self: Any, *, context: Any, **options: Any) -> Any:
        def append_output(append: Method, output: Any) -> None:
            # Between calls of built-in tools the model generates anew. The last time counts.
            context.ulens = getattr(output.outputs[0], "ulens", None)
            append(output)

        Patch(context, "append_output", append_output)
        return original(self, context=context, **options)

    @wrap_class(OpenAIServingResponses, "responses_full_generator")
    async def whole(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
        response = await original(self, *args, **kwargs)
        if hasattr(response, "output"):  # an error has none
            shown = any(item.type != "reasoning" for item in response.output)
            response.ulens = for_client(getattr(args[3], "ulens", None), shown)
        return response


def _wrap_messages() -> None:
    """Anthropic's interface, which vLLM makes from a chat completion."""
    from pydantic import create_model
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse as Message
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    scored = create_model("ScoredMessage", __base__=Message, ulens=(Any, None))

    @wrap_class(AnthropicServingMessages, "messages_full_converter")
    def message(original: Method, self: Any, chat: Any) -> Any:
        return scored(**dict(original(self, chat)), ulens=getattr(chat.choices[0], "ulens", None))

    @wrap_class(AnthropicServingMessages, "chat_completion_stream_generator")
    async def events(
        original: Method, self: Any, request: Any, outputs: Any, *a: Any, **k: Any
    ) -> Any:
        results: Results = {}
        frames = original(self, request, watch(outputs, results), *a, **k)
        shown = False
        async with contextlib.aclosing(frames):
            async for frame in frames:
                shown = shown or bool(_SHOWN_BLOCK.search(frame))
                if frame.startswith(_LAST_DELTA):
                    event = json.loads(frame.removeprefix(_LAST_DELTA))
                    event["ulens"] = for_client(results.get(0), shown)
                    frame = f"{_LAST_DELTA}{json.dumps(event)}\n\n"
                yield frame
