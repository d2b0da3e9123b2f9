"""Putting a conversation through a chat template, with proof that none of it is lost.

The proof is by probes: a word is planted in each message, and looked for in the template's text.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.thinking import decode
from .chat import Message, chat_ids, has_built_in_template
from .conversations import INSTRUCTING_ROLES

_PROBES = re.compile(r"zq\d+probeqz")
_OLDER_ROLES = {"function": "tool", "ipython": "tool"}

_Rewrite = Callable[[Sequence[Message]], list[Message]]


def probe(number: int) -> str:
    """A word that no conversation holds, and that no escaping changes."""
    return f"zq{number}probeqz"


class TemplatedChat:
    """A prompt, in the first form of its messages that the template writes whole.

    Making it raises ValueError if there is no such form.

    Args:
        tokenizer: One that `can_chat`.
        messages: The prompt.
        options: For the template.
        answer: A message that will follow. The form is then one that suits it too.
    """

    def __init__(
        self,
        tokenizer: Any,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        answer: Message | None = None,
    ) -> None:
        self.tokenizer, self._messages, self._options = tokenizer, list(messages), dict(options)
        failures = []
        for form in _FORMS:
            self._rewrites = form
            try:
                self._require_whole(answer)
                self.text = self._render(self._messages, is_prompt=True)
                return
            except ValueError as error:
                failures.append(error)
        raise failures[0]

    @property
    def ids(self) -> list[int]:
        """The prompt's tokens."""
        return chat_ids(self.tokenizer, self._rewritten(self._messages), **self._options)

    @property
    def ignores_tools(self) -> bool:
        """Whether tools were given, and the template has no place for them."""
        if not self._options.get("tools"):
            return False
        return self.text == self._render(self._messages, is_prompt=True, tools=None)

    def followed_by(self, *messages: Message) -> str:
        """The text of the conversation with more messages after it."""
        return self._render([*self._messages, *messages], is_prompt=False)

    def lost_of(self, answer: Message) -> list[str]:
        """What the template would drop of an answer's text and tool calls, in words."""
        probed, places = _with_probes([answer])
        return _lost(places, self.followed_by(*probed))

    def _require_whole(self, answer: Message | None) -> None:
        probed, places = _with_probes(self._messages)
        if lost := _lost(places, self._render(probed, is_prompt=True)):
            raise ValueError(
                f"The chat template drops {lost[0]}, so the model would not see it. Move it to a "
                "message that the template shows, or remove it."
            )
        if answer is not None and "tool_calls" in answer:
            # This raises if the arguments need another form.
            self.followed_by(
                {"role": "assistant", "content": "", "tool_calls": answer["tool_calls"]}
            )

    def _rewritten(self, messages: Sequence[Message]) -> list[Message]:
        for rewrite in self._rewrites:
            messages = rewrite(messages)
        return list(messages)

    def _render(self, messages: Sequence[Message], is_prompt: bool, **changes: Any) -> str:
        messages, options = self._rewritten(messages), {**self._options, **changes}
        if has_built_in_template(self.tokenizer):  # it writes only prompts, and only as tokens
            return decode(self.tokenizer, chat_ids(self.tokenizer, messages, **options))
        options |= {"add_generation_prompt": is_prompt, "tokenize": False}
        try:
            written = self.tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a template can raise any kind
            raise ValueError(f"The chat template refuses these messages: {error}") from error
        return written if isinstance(written, str) else decode(self.tokenizer, written)


def _with_probes(messages: Sequence[Message]) -> tuple[list[Message], dict[str, str]]:
    """The messages with a probe in each text and each tool call, and what each probe marks."""
    places: dict[str, str] = {}

    def planted(what: str) -> str:
        word = probe(len(places))
        places[word] = what
        return word

    probed = []
    for message in map(dict, messages):
        role, content = message["role"], message["content"]
        if content.strip():
            message["content"] += planted(f"the {role!r:.40} message {content!r:.60}")
        if "tool_calls" in message:
            message["tool_calls"] = [
                _with_function(call, name=planted(f"tool calls, as to {_name(call)!r:.60}"))
                for call in message["tool_calls"]
            ]
        probed.append(message)
    return probed, places


def _lost(places: Mapping[str, str], text: str) -> list[str]:
    found = set(_PROBES.findall(text))
    return [what for word, what in places.items() if word not in found]


def _name(call: Mapping[str, Any]) -> str:
    return str(call["function"]["name"])


def _with_function(call: Mapping[str, Any], **changes: object) -> dict[str, Any]:
    return {**call, "function": {**call["function"], **changes}}


def _with_usual_roles(messages: Sequence[Message]) -> list[Message]:
    """As in vLLM, a developer's messages join the system prompt, which comes first."""
    messages = [{**m, "role": _OLDER_ROLES.get(m["role"], m["role"])} for m in messages]
    if not any(message["role"] == "developer" for message in messages):
        return messages
    instructions = [m["content"] for m in messages if m["role"] in INSTRUCTING_ROLES]
    others = [m for m in messages if m["role"] not in INSTRUCTING_ROLES]
    return [{"role": "system", "content": "\n\n".join(filter(None, instructions))}, *others]


def with_arguments_as_text(messages: Sequence[Message]) -> list[Message]:
    """Each call's arguments as a JSON string, as OpenAI's API and DeepSeek's templates want."""
    rewritten = []
    for message in map(dict, messages):
        if "tool_calls" in message:
            message["tool_calls"] = [
                _with_function(
                    c, arguments=json.dumps(c["function"]["arguments"], ensure_ascii=False)
                )
                for c in message["tool_calls"]
            ]
        rewritten.append(message)
    return rewritten


def _with_content_as_parts(messages: Sequence[Message]) -> list[Message]:
    """Some templates of multimodal models read only a list of parts."""
    return [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]


_REWRITES = (_with_usual_roles, with_arguments_as_text, _with_content_as_parts)
# The messages as they are come first, and then with ever more rewrites.
_FORMS: list[tuple[_Rewrite, ...]] = [
    form for count in range(len(_REWRITES) + 1) for form in itertools.combinations(_REWRITES, count)
]
