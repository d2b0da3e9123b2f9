"""A chat model for LangChain, whose own `ChatOpenAI` drops the `ulens` object."""

from __future__ import annotations

from typing import Any

from .client import ulens_of
from .extras import require_extra

require_extra("langchain", "langchain_openai")

from langchain_core.outputs import ChatGenerationChunk, ChatResult  # noqa: E402
from langchain_openai import ChatOpenAI  # noqa: E402


class ChatULens(ChatOpenAI):
    """A `ChatOpenAI` that keeps each answer's `ulens` object in its `response_metadata`.

    It takes the same arguments, and always uses the server's chat completions.

    Example:
        chat = ChatULens(model=name, base_url="http://localhost:8000/v1", api_key="none")
        print(ulens_of(chat.invoke("Who wrote Middlemarch?")))
    """

    use_responses_api: bool | None = False

    def _create_chat_result(
        self, response: Any, generation_info: dict[str, Any] | None = None
    ) -> ChatResult:
        result = super()._create_chat_result(response, generation_info)
        for choice, generation in enumerate(result.generations):
            generation.message.response_metadata["ulens"] = ulens_of(response, choice)
        return result

    def _convert_chunk_to_generation_chunk(
        self,
        chunk: dict[str, Any],
        default_chunk_class: type,
        base_generation_info: dict[str, Any] | None,
    ) -> ChatGenerationChunk | None:
        converted = super()._convert_chunk_to_generation_chunk(
            chunk, default_chunk_class, base_generation_info
        )
        if converted is not None and (ulens := ulens_of(chunk)) is not None:
            converted.message.response_metadata["ulens"] = ulens
        return converted
