"""Turning saved prompts, responses and chats back into the tokens that the model saw."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from ..core.finish_reasons import finish_reason_of
from ..core.marker import Marker
from ..core.token_texts import decode
from ..files.tables import Row, read_rows
from .chat import (
    REASONING_FIELDS,
    Message,
    can_chat,
    chat_ids,
    checked_messages,
    has_built_in_template,
    prompt_ids,
    text_ids,
)

_NESTED = ("messages", "prompt_ids", "response_ids", "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Transcript:
    """One row of a file, with its prompt and response as token ids that are not yet checked."""

    row: Row
    prompt: Any
    response: Any
    finish_reason: str | None


def read_transcripts(
    path: Path, tokenizer: Any, marker: Marker | None, raw: bool
) -> list[Transcript]:
    """Every row of a table of answers. With `raw`, no chat template is applied."""
    transcripts = []
    for row in read_rows(path, ("response", "messages", "response_ids"), exact=True):
        nested = {name: row.nested(name) if row.has(name) else None for name in _NESTED}
        reason = finish_reason_of(row.fields["finish_reason"]) if row.has("finish_reason") else None
        try:
            prompt, response = _tokenize({**row.fields, **nested}, reason, tokenizer, marker, raw)
        except (ValueError, TypeError, TemplateError) as error:
            raise ValueError(f"{row.place}: {error}") from None
        transcripts.append(Transcript(row, prompt, response, reason))
    return transcripts


def _tokenize(
    record: dict[str, Any], reason: str | None, tokenizer: Any, marker: Marker | None, raw: bool
) -> tuple[Any, Any]:
    given = {name for name, value in record.items() if value is not None}
    if {"prompt_ids", "response_ids"} <= given:
        return record["prompt_ids"], record["response_ids"]
    prompt, response = record.get("prompt"), record.get("response")
    reasoning = {name: record[name] for name in REASONING_FIELDS if record.get(name)}
    if "messages" in given:
        messages = checked_messages(record["messages"])
        if response == "" and messages[-1]["role"] == "assistant":  # a blank cell
            response = None
    elif isinstance(prompt, str) and isinstance(response, str):
        if (raw or not can_chat(tokenizer)) and not reasoning:
            return prompt_ids(tokenizer, prompt), text_ids(tokenizer, response)
        messages = [{"role": "user", "content": prompt}]
        _require_untemplated(prompt, tokenizer)
    else:
        raise ValueError(
            'it needs "prompt" and "response" as text, or "messages", or "prompt_ids" and '
            f'"response_ids"; it has {sorted(given)!r:.80}.'
        )
    if raw or not can_chat(tokenizer):
        raise ValueError('with no chat template, give all the text as "prompt" and "response".')
    if isinstance(response, str):
        if messages[-1]["role"] == "assistant":
            raise ValueError('"messages" ends with an answer, and "response" gives another.')
        messages.append({"role": "assistant", "content": response})
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise ValueError("the last message must be the assistant's answer to a prompt.")

    options = dict(record.get("chat_template_kwargs") or {})
    if "tools" in given:
        options["tools"] = record["tools"]
    history, answer = messages[:-1], {**messages[-1], **reasoning}
    # In an answer that was cut off, the model never wrote the end of its turn.
    finished = reason not in ("length", "aborted")
    if has_built_in_template(tokenizer):
        if any(answer.get(name) for name in ("tool_calls", *REASONING_FIELDS)):
            raise ValueError(
                'with Mistral\'s tokenizer, give all the generated text as "response".'
            )
        text = answer["content"] + tokenizer.eos_token * finished
    elif isinstance(response, str) and not reasoning:
        text = response + _Chat(tokenizer, history, options).end_of_turn() if finished else response
    else:
        end = None if marker is None else marker.text
        text = _Chat(tokenizer, history, options).generated_text(answer, end, finished)
    return chat_ids(tokenizer, history, **options), text_ids(tokenizer, text)


def _require_untemplated(prompt: str, tokenizer: Any) -> None:
    if not can_chat(tokenizer):
        return
    asking = decode(tokenizer, chat_ids(tokenizer, [{"role": "user", "content": "?"}]))
    if prompt.rstrip().endswith(asking.rpartition("?")[2].strip() or "\0"):
        raise ValueError("the prompt is already in the chat template; add --raw.")


class _Chat:
    """Asks the chat template what follows a conversation, by planting a probe in the answer."""

    _PROBE = "\ue000probe\ue001"

    def __init__(self, tokenizer: Any, history: list[Message], options: dict[str, Any]) -> None:
        self._render = functools.partial(tokenizer.apply_chat_template, tokenize=False, **options)
        self._history = history
        self.prompt = str(self._render(history, add_generation_prompt=True))

    def end_of_turn(self) -> str:
        probed = self._with({"role": "assistant", "content": self._PROBE})
        return probed.partition(self._PROBE)[2].rstrip("\n")

    def generated_text(self, answer: Message, marker: str | None, finished: bool) -> str:
        """What the model wrote to give this message, its reasoning included."""
        content = answer["content"]
        reasoning = next((answer[name] for name in REASONING_FIELDS if answer.get(name)), "")
        inline = marker is not None and marker in content

        def message(content: str, reasoning: str) -> Message:  # templates use different names
            fields = dict.fromkeys(REASONING_FIELDS if reasoning else (), reasoning)
            return {**answer, **fields, "content": content}

        whole = self._with(message(content, reasoning))
        calls = answer.get("tool_calls")
        if calls and whole == self._with({**message(content, reasoning), "tool_calls": []}):
            raise ValueError('the chat template drops tool calls; give their text as "response".')
        up_to_marker = ""
        if reasoning or inline:
            if reasoning:
                probed = message(content, reasoning + self._PROBE)
            else:
                probed = message(content.replace(marker, f"{self._PROBE}{marker}", 1), "")
            up_to_marker, survived, _ = self._with(probed).partition(self._PROBE)
            if not survived:
                raise ValueError(
                    "the chat template strips the reasoning, and a score of the answer alone "
                    'would be wrong. Give all the generated text as "response", or token ids.'
                )
        if not finished:
            probed = message(content + self._PROBE, reasoning)
            whole = self._with(probed).partition(self._PROBE)[0] if content else up_to_marker
        text = whole[len(self.prompt) :]
        invented = marker is not None and marker in text and not (reasoning or inline)
        if invented or not whole.startswith(self.prompt):
            raise ValueError(
                "the chat template does not write this answer as the model would have. Give its "
                'reasoning, set "chat_template_kwargs" as in generation (such as enable_thinking), '
                'or give the generated text as "response".'
            )
        return text.rstrip("\n") if finished else text

    def _with(self, answer: Message) -> str:
        return str(self._render([*self._history, answer]))
