"""From text and chats to the tokens that a model reads."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..core.token_texts import added_tokens
from .messages import Message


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
    controls, pattern = control_tokens(tokenizer)
    ids: list[int] = []
    for piece in filter(None, pattern.split(text)):
        known = piece in controls
        ids += [controls[piece]] if known else tokenizer.encode(piece, add_special_tokens=False)
    return ids


@functools.lru_cache(maxsize=1)
def control_tokens(tokenizer: Any) -> tuple[dict[str, int], re.Pattern[str]]:
    """Text -> id of the tokens that are never split, and a pattern that finds them."""
    controls = added_tokens(tokenizer)
    return controls, any_of(controls)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern of one group, which matches the longest of `texts` at a place."""
    longest_first = map(re.escape, sorted(filter(None, texts), key=len, reverse=True))
    return re.compile(f"({'|'.join(longest_first) or '(?!)'})")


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
