"""Turning saved prompts, responses and chats back into the tokens that the model saw."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from ..core.marker import Marker
from ..core.trace import finish_reason_of
from ..files.text import read_records, with_plain_keys

Message = dict[str, Any]

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Transcript:
    line: int
    id: Any
    prompt: Any
    response: Any
    finish_reason: str | None


def read_transcripts(
    path: Path, tokenizer: Any, marker: Marker | None, raw: bool
) -> list[Transcript]:
    transcripts = []
    for line, record in read_records(path):
        try:
            reason = finish_reason_of(record.get("finish_reason"))
            prompt, response = _tokenize(record, reason, tokenizer, marker, raw)
        except (ValueError, TypeError, TemplateError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        transcripts.append(Transcript(line, record.get("id"), prompt, response, reason))
    if not transcripts:
        raise ValueError(f"{path} holds no answers.")
    return transcripts


def _tokenize(
    record: dict[str, Any], reason: str | None, tokenizer: Any, marker: Marker | None, raw: bool
) -> tuple[Any, Any]:
    given = {name for name, value in record.items() if value is not None}
    if {"prompt_ids", "response_ids"} <= given:
        return record["prompt_ids"], record["response_ids"]
    prompt, response = record.get("prompt"), record.get("response")
    reasoning = {name: record[name] for name in _REASONING_FIELDS if record.get(name)}
    if "messages" in given:
        messages = _messages(record["messages"])
    elif isinstance(prompt, str) and isinstance(response, str):
        if (raw or not tokenizer.chat_template) and not reasoning:
            return tokenizer.encode(prompt), _encode(response, tokenizer)
        messages = [{"role": "user", "content": prompt}]
        _require_untemplated(prompt, tokenizer)
    else:
        raise ValueError(
            'it needs "prompt" and "response" as text, or "messages", or "prompt_ids" and '
            f'"response_ids"; it has {sorted(given)!r:.80}.'
        )
    if raw or not tokenizer.chat_template:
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
    chat, answer = _Chat(tokenizer, messages[:-1], options), {**messages[-1], **reasoning}
    # In an answer that was cut off, the model never wrote the end of its turn.
    finished = reason not in ("length", "aborted")
    if isinstance(response, str) and not reasoning:
        text = response + chat.end_of_turn() if finished else response
    else:
        end = None if marker is None else tokenizer.decode(list(marker.ids))
        text = chat.generated_text(answer, end, finished)
    return _encode(chat.prompt, tokenizer), _encode(text, tokenizer)


def _require_untemplated(prompt: str, tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        return
    asking = _Chat(tokenizer, [{"role": "user", "content": "?"}], {}).prompt
    if prompt.rstrip().endswith(asking.rpartition("?")[2].strip() or "\0"):
        raise ValueError("the prompt is already in the chat template; add --raw.")


def _messages(given: Any) -> list[Message]:
    if not isinstance(given, list) or not given:
        raise ValueError('"messages" must be a list of messages.')
    messages = [with_plain_keys(message, "each message") for message in given]
    for message in messages:
        if not isinstance(message.get("role"), str):
            raise ValueError('each message needs a "role".')
        message["role"] = message["role"].strip().lower()
        content = message.get("content")
        if content is None and not message.keys() & {"tool_calls", *_REASONING_FIELDS}:
            raise ValueError('each message needs a "content".')
        if isinstance(content, list):  # many templates would drop a list of parts in silence
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
                raise ValueError("only text content can be scored.")
            content = "".join(part.get("text", "") for part in content)
        if not isinstance(content, str | None):
            raise ValueError(f"a message's content must be text, not {content!r:.60}.")
        message["content"] = content or ""
    return messages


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
        reasoning = next((answer[name] for name in _REASONING_FIELDS if answer.get(name)), "")
        inline = marker is not None and marker in content

        def message(content: str, reasoning: str) -> Message:  # templates use different names
            fields = dict.fromkeys(_REASONING_FIELDS if reasoning else (), reasoning)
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


def _encode(text: str, tokenizer: Any) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))
