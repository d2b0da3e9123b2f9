"""A user's messages in the form that chat templates expect, and the tokens that a model reads.

Proof that a template loses nothing is by probes: a word is planted in each message, and looked for
in the template's text.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..core.thinking import added_tokens, decode
from ..files.text import with_plain_keys

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]  # with "role" and "content"
_Rewrite = Callable[[Sequence[Message]], list[Message]]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
INSTRUCTING_ROLES = ("system", "developer")
MAX_MESSAGES = 10_000  # in one column of a row

_ROLES = {"human": "user"} | dict.fromkeys(("ai", "gpt", "bot", "chatbot", "model"), "assistant")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text")
_PART_KEYS = ("text", "value", "content", "refusal", "thinking", "reasoning")
_MEDIA = ("images", "image", "audio", "video", "files", "attachments")
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input")
_PROBES = re.compile(r"zq\d+probeqz")
_OLDER_ROLES = {"function": "tool", "ipython": "tool"}


def checked_messages(given: object, name: str) -> list[Message]:
    """The messages of the column `name`, each with a usual role and one string for its content."""
    if not isinstance(given, list):
        raise ValueError(f'"{name}" must be a list of messages, not {given!r:.60}.')
    if len(given) > MAX_MESSAGES:
        raise ValueError(f'"{name}" has {len(given):,} messages; the limit is {MAX_MESSAGES:,}.')
    return [_checked_message(with_plain_keys(message, "each message")) for message in given]


def checked_calls(given: object) -> list[dict[str, object]]:
    """Tool calls in OpenAI's form, with their arguments as objects."""
    calls = [given] if isinstance(given, dict) else given
    if not isinstance(calls, list):
        raise ValueError(f'"tool_calls" must be a list of calls, not {given!r:.60}.')
    return [_checked_call(with_plain_keys(call, "each tool call")) for call in calls]


def text_of(given: object, what: str) -> str:
    """Text that the model read or wrote. A whole number has one spelling, so it serves too."""
    if isinstance(given, str) or type(given) is int:
        return str(given)
    raise ValueError(
        f"{what} must be text, not {given!r:.60}. Give it in quotes, spelled as the model had it."
    )


def content_of(given: object, what: str) -> tuple[str, str]:
    """The text and the thinking of a string, or of a list of parts, which newlines join."""
    if not isinstance(given, list):
        return text_of(given, what), ""
    texts, thoughts = [], []
    for part in given:
        fields = {"text": part} if isinstance(part, str) else with_plain_keys(part, "each part")
        kind = fields.get("type", "text")
        filled = [fields[key] for key in _PART_KEYS if fields.get(key) is not None]
        if kind not in (*_TEXT_PARTS, *_THINKING_PARTS) or len(filled) != 1:
            raise ValueError(f"only text content can be read, and {what} has {part!r:.80}.")
        [text] = filled
        if isinstance(text, dict) and "value" in text:
            text = text["value"]
        if kind in _THINKING_PARTS:
            thoughts.append(text_of(text, "a part's thinking"))
        else:
            texts.append(text_of(text, "a part's text"))
    return "\n".join(texts), "\n".join(thoughts)


def reasoning_of(message: Message) -> str:
    """The thinking that a message keeps apart from its content, or ""."""
    return next((message[name] for name in REASONING_FIELDS if message.get(name)), "")


def with_reasoning(message: Message, reasoning: str) -> Message:
    """`message` with this thinking under every name, since each template reads its own."""
    rest = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    return {**rest, **dict.fromkeys(REASONING_FIELDS, reasoning)} if reasoning else rest


def _checked_message(given: Message) -> Message:
    if not isinstance(given.get("role"), str):
        raise ValueError(f'each message needs a "role" and a "content"; one has {[*given]!r:.60}.')
    # Templates ask whether a key is there, and would take `"tool_calls": null` for a call.
    message = {key: value for key, value in given.items() if value not in (None, "", [], {})}
    if media := [key for key in _MEDIA if key in message]:
        raise ValueError(f'only text content can be read, and a message has "{media[0]}".')
    calls = checked_calls(message.pop("tool_calls", None) or message.pop("function_call", []))
    content = message.pop("refusal", "") if "content" not in message else message["content"]
    text, thinking = content_of(content, "a message's content")
    reasoning = text_of(reasoning_of(message) or thinking, "a message's reasoning")
    has_content = given.get("content") is not None or given.keys() & {*REASONING_FIELDS}
    if not (text or calls or has_content or "tool_calls" in given):
        raise ValueError(f'each message needs a "content"; one has {given!r:.80}.')
    role = given["role"].strip().lower()
    message |= {"role": _ROLES.get(role, role), "content": text}
    if calls:
        message["tool_calls"] = calls
    return with_reasoning(message, reasoning)


def _checked_call(call: Mapping[str, object]) -> dict[str, object]:
    function = with_plain_keys(call.get("function") or call, 'a tool call\'s "function"')
    name = function.get("name")
    if not isinstance(name, str) or not name:
        raise ValueError(f'each tool call needs a "name"; one is {call!r:.80}.')
    arguments: object = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # it is then refused as it stands
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError(
            f"the arguments of the call to {name!r:.60} must be a JSON object, not "
            f'{arguments!r:.60}. Give a broken call as the text that was generated, in "response".'
        )
    moved = ("name", *_ARGUMENT_KEYS)
    rest = {key: value for key, value in call.items() if key not in moved and value is not None}
    return {**rest, "type": "function", "function": {"name": name, "arguments": arguments}}


def has_built_in_template(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether this is Mistral's own tokenizer, which formats chats in code and has no template."""
    return any(kind.__name__ == "MistralCommonBackend" for kind in type(tokenizer).__mro__)


def can_chat(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether `chat_ids` works with this tokenizer."""
    return bool(getattr(tokenizer, "chat_template", None)) or has_built_in_template(tokenizer)


def chat_ids(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], **options: object
) -> list[int]:
    """The prompt for the next answer in a chat. `options` go to the chat template."""
    options |= {"add_generation_prompt": True, "return_dict": False}
    try:
        return list(tokenizer.apply_chat_template(list(messages), **options))
    except Exception as error:  # templates, and Mistral's library, raise kinds of their own
        raise ValueError(f"The chat template refuses these messages: {error}") from error


def text_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of `text` and no others. A control token that is written in it stays one."""
    if not has_built_in_template(tokenizer):
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    # Mistral's tokenizers would spell a control token out, so each is looked up.
    controls, pattern = control_tokens(tokenizer)
    ids: list[int] = []
    for piece in filter(None, pattern.split(text)):
        if piece in controls:
            ids.append(controls[piece])
        else:
            ids += tokenizer.encode(piece, add_special_tokens=False)
    return ids


@functools.lru_cache(maxsize=1)
def control_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[dict[str, int], re.Pattern[str]]:
    """Text -> id of the tokens that are never split, and a pattern that finds them."""
    controls = added_tokens(tokenizer)
    return controls, any_of(controls)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern of one group, which matches the longest of `texts` at a place."""
    longest_first = map(re.escape, sorted(filter(None, texts), key=len, reverse=True))
    return re.compile(f"({'|'.join(longest_first) or '(?!)'})")


def prompt_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """As `text_ids`, after the tokenizer's opening tokens unless the text has them already."""
    probe, bare = tokenizer.encode("a"), text_ids(tokenizer, "a")
    opening = probe[: probe.index(bare[0])] if bare and bare[0] in probe else []
    ids = text_ids(tokenizer, text)
    return ids if not ids or ids[: len(opening)] == opening else [*opening, *ids]


def question_ids(tokenizer: PreTrainedTokenizerBase, question: str) -> list[int]:
    """The prompt that asks one question, in the chat template if the model has one."""
    if can_chat(tokenizer):
        return chat_ids(tokenizer, [{"role": "user", "content": question}])
    return prompt_ids(tokenizer, question)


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
        tokenizer: PreTrainedTokenizerBase,
        messages: Sequence[Message],
        options: Mapping[str, object],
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
        return _lost([answer], lambda probed: self.followed_by(*probed))

    def _require_whole(self, answer: Message | None) -> None:
        if lost := _lost(self._messages, lambda probed: self._render(probed, is_prompt=True)):
            raise ValueError(
                f"The chat template drops {lost[0]}, so the model would not see it. Move it to a "
                "message that the template shows, or remove it."
            )
        if answer is not None and "tool_calls" in answer:
            # This raises if the arguments need another form.
            calls = answer["tool_calls"]
            self.followed_by({"role": "assistant", "content": "", "tool_calls": calls})

    def _rewritten(self, messages: Sequence[Message]) -> list[Message]:
        for rewrite in self._rewrites:
            messages = rewrite(messages)
        return list(messages)

    def _render(self, messages: Sequence[Message], is_prompt: bool, **changes: object) -> str:
        messages, options = self._rewritten(messages), {**self._options, **changes}
        if has_built_in_template(self.tokenizer):  # it writes only prompts, and only as tokens
            return decode(self.tokenizer, chat_ids(self.tokenizer, messages, **options))
        options |= {"add_generation_prompt": is_prompt, "tokenize": False}
        try:
            written = self.tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a template can raise any kind
            raise ValueError(f"The chat template refuses these messages: {error}") from error
        return written if isinstance(written, str) else decode(self.tokenizer, written)


def _lost(messages: Sequence[Message], render: Callable[[list[Message]], str]) -> list[str]:
    """Plants a probe in each text and each tool call, and names those that `render` drops."""
    places: dict[str, str] = {}

    def planted(what: str) -> str:
        word = probe(len(places))
        places[word] = what
        return word

    def call_probe(name: object) -> str:
        return planted(f"tool calls, as to {name!r:.60}")

    probed = []
    for message in map(dict, messages):
        role, content = message["role"], message["content"]
        if content.strip():
            message["content"] += planted(f"the {role!r:.40} message {content!r:.60}")
        probed.append(_with_calls(message, "name", call_probe))
    found = set(_PROBES.findall(render(probed)))
    return [what for word, what in places.items() if word not in found]


def _with_calls(message: Message, key: str, change: Callable[[object], str]) -> Message:
    """A copy of `message`, with that part of each tool call's function changed."""
    if "tool_calls" not in message:
        return dict(message)
    calls = [
        {**call, "function": {**call["function"], key: change(call["function"][key])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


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
    as_text = functools.partial(json.dumps, ensure_ascii=False)
    return [_with_calls(message, "arguments", as_text) for message in messages]


def _with_content_as_parts(messages: Sequence[Message]) -> list[Message]:
    """Some templates of multimodal models read only a list of parts."""
    return [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]


_REWRITES = (_with_usual_roles, with_arguments_as_text, _with_content_as_parts)
# The messages as they are come first, and then with ever more rewrites.
_FORMS: list[tuple[_Rewrite, ...]] = [
    form for count in range(len(_REWRITES) + 1) for form in itertools.combinations(_REWRITES, count)
]
