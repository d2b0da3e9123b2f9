"""From text and chats to the tokens that a model reads."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from ..core.token_texts import added_tokens
from ..files.text import with_plain_keys

Message = dict[str, Any]  # with "role" and "content"

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def has_built_in_template(tokenizer: Any) -> bool:
    """Whether this is Mistral's own tokenizer, which formats chats in code and has no template."""
    return any(kind.__name__ == "MistralCommonBackend" for kind in type(tokenizer).__mro__)


def can_chat(tokenizer: Any) -> bool:
    """Whether `chat_ids` works with this tokenizer."""
    return bool(getattr(tokenizer, "chat_template", None)) or has_built_in_template(tokenizer)


def chat_ids(tokenizer: Any, messages: Sequence[Message], **options: Any) -> list[int]:
    """The prompt for the next answer in a chat. `options` go to the chat template."""
    options |= {"add_generation_prompt": True, "return_dict": False}
    try:
        return list(tokenizer.apply_chat_template(list(messages), **options))
    except Exception as error:  # templates, and Mistral's library, raise kinds of their own
        raise ValueError(f"The chat template refuses these messages: {error}") from error


def text_ids(tokenizer: Any, text: str) -> list[int]:
    """The tokens of `text` and no others. A control token that is written in it stays one."""
    if not has_built_in_template(tokenizer):
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    # Mistral's tokenizers would spell a control token out, so each is looked up.
    controls, pattern = _control_tokens(tokenizer)
    ids: list[int] = []
    for piece in filter(None, pattern.split(text)):
        known = piece in controls
        ids += [controls[piece]] if known else tokenizer.encode(piece, add_special_tokens=False)
    return ids


@functools.lru_cache(maxsize=1)
def _control_tokens(tokenizer: Any) -> tuple[dict[str, int], re.Pattern[str]]:
    controls = added_tokens(tokenizer)
    longest_first = map(re.escape, sorted(controls, key=len, reverse=True))
    return controls, re.compile(f"({'|'.join(longest_first)})")


def prompt_ids(tokenizer: Any, text: str) -> list[int]:
    """As `text_ids`, after the tokenizer's opening tokens unless the text has them already."""
    probe, bare = tokenizer.encode("a"), text_ids(tokenizer, "a")
    opening = probe[: probe.index(bare[0])] if bare and bare[0] in probe else []
    ids = text_ids(tokenizer, text)
    return ids if not ids or ids[: len(opening)] == opening else [*opening, *ids]


def question_ids(tokenizer: Any, question: str) -> list[int]:
    """The prompt that asks one question, in the chat template if the model has one."""
    if can_chat(tokenizer):
        return chat_ids(tokenizer, [{"role": "user", "content": question}])
    return prompt_ids(tokenizer, question)


def checked_messages(given: Any) -> list[Message]:
    """A user's chat, with each role in lower case and each content as one string."""
    if not isinstance(given, list) or not given:
        raise ValueError('"messages" must be a list of messages.')
    messages = [with_plain_keys(message, "each message") for message in given]
    for message in messages:
        if not isinstance(message.get("role"), str):
            raise ValueError('each message needs a "role".')
        message["role"] = message["role"].strip().lower()
        content = message.get("content")
        if content is None and not message.keys() & {"tool_calls", *REASONING_FIELDS}:
            raise ValueError('each message needs a "content".')
        if isinstance(content, list):  # many templates would drop a list of parts in silence
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
                raise ValueError("only text content can be read.")
            content = "".join(str(part.get("text") or "") for part in content)
        if not isinstance(content, str | None):
            raise ValueError(f"a message's content must be text, not {content!r:.60}.")
        message["content"] = content or ""
    return messages
