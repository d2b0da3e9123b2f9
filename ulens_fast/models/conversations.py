"""The one reader of a row's conversation, for `score`, `fit --reference` and `eval`."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ..files.tables import Row
from .chat import (
    INSTRUCTING_ROLES,
    REASONING_FIELDS,
    Message,
    checked_calls,
    checked_messages,
    content_of,
    reasoning_of,
    text_of,
    with_reasoning,
)

PROMPT_COLUMNS = ("question", "prompt", "messages")
ONE_QUESTION: tuple[Message, ...] = ({"role": "user", "content": ""},)

_SYSTEMS = ("system", "system_prompt")
_HISTORIES = ("history", "chat_history")
_CONTEXTS = ("context", "contexts", "passage", "passages")
_SOUGHT_PASSAGES = 100  # each costs a pass over the prompt
# `apply_chat_template` would take these for its own arguments.
_NOT_TEMPLATE_VARIABLES = (
    *("conversation", "messages", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "tokenizer_kwargs", "padding", "truncation"),
    *("max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
)


@dataclass(frozen=True)
class Conversation:
    """What a row says the model was shown.

    Attributes:
        turns: The messages. The user's last one is left blank, for `with_question` to fill.
        question: The text of that message.
        context: The passages that stand before the question.
        options: For the chat template, "tools" among them.
        closing: The assistant's message that ends the row's "messages", if it is the answer.
        columns: Those that were read.
    """

    turns: tuple[Message, ...]
    question: str
    context: str
    options: dict[str, object]
    closing: Message | None
    columns: frozenset[str]

    @property
    def messages(self) -> list[Message]:
        """The whole prompt."""
        return with_question(self.turns, self.context, self.question)


@dataclass(frozen=True)
class LoggedAnswer:
    """What a row says the model answered.

    Attributes:
        message: The assistant's message.
        is_verbatim: Whether its content is all that was generated, with no part kept apart.
        columns: Those that were read.
    """

    message: Message
    is_verbatim: bool
    columns: frozenset[str]


def with_question(turns: Sequence[Message], lead: str, question: str) -> list[Message]:
    """`turns` with the user's last message filled in: any `lead`, a blank line, the `question`."""
    messages = list(turns)
    if (asked := question_index(turns)) is not None:
        text = "\n\n".join(filter(None, (lead.lstrip(), question)))
        messages[asked] = {**turns[asked], "content": text}
    return messages


def question_index(turns: Sequence[Message]) -> int | None:
    """Where the user's last message stands."""
    return max((n for n, turn in enumerate(turns) if turn["role"] == "user"), default=None)


def has_response(row: Row) -> bool:
    """Whether a row has an answer in columns of its own."""
    return row.has("response") or row.is_filled("tool_calls")


def conversation_in(row: Row) -> Conversation:
    """Reads the prompt. The columns of an answer only show that the row is from a log."""
    with row.named_in_errors():
        return _Reader(row).conversation()


def answer_in(row: Row, conversation: Conversation) -> LoggedAnswer | None:
    """Reads the answer, if the row has one."""
    with row.named_in_errors():
        return _answer(row, conversation.closing)


def unused_columns(read: Iterable[tuple[Row, Collection[str]]]) -> list[str]:
    """The columns that some row fills and that were not read, from rows and what was read."""
    unused: set[str] = set()
    for row, used in read:
        unused.update(name for name in row.fields if name not in used and row.is_filled(name))
    return sorted(unused)


def report_unused(columns: list[str]) -> None:
    """Names on stderr the columns that were not read, if there are any."""
    if columns:
        notice = f"These columns are not used, and the model does not see them: {columns}."
        print(notice, file=sys.stderr)


class _Reader:
    """Reads one row's prompt, and keeps count of the columns that it takes."""

    def __init__(self, row: Row) -> None:
        self._row, self._used = row, set[str]()
        self._is_log = has_response(row)

    def conversation(self) -> Conversation:
        history = [turn for name in self._take(_HISTORIES) for turn in self._history(name)]
        messages = []
        if self._take(["messages"]):
            messages = checked_messages(self._row.nested("messages"), "messages")
        name, text = self._question(has_messages=bool(messages))
        closing = messages.pop() if self._ends_with_answer(messages, name, text) else None
        self._is_log |= closing is not None
        if not messages:
            history = self._before_this_turn(history, text)
        turns = [*history, *messages]
        if name is not None:
            turns = self._continued(turns, name, text, is_whole=bool(messages))
        for column in self._take(_SYSTEMS):
            turns = self._under_system(turns, column)
        if not turns:
            raise ValueError("the last message must be the assistant's answer to a prompt.")

        context, question = self._context(turns), ""
        if (asked := question_index(turns)) is not None:
            question = turns[asked]["content"]
            turns[asked] = {**turns[asked], "content": ""}
        elif context:
            raise ValueError("a context goes in the user's last message, and there is none.")
        options = self._options()
        return Conversation(
            tuple(turns), question, context, options, closing, frozenset(self._used)
        )

    def _take(self, names: Iterable[str]) -> list[str]:
        filled = list(filter(self._row.is_filled, names))
        self._used.update(filled)
        return filled

    def _history(self, name: str) -> list[Message]:
        given = self._row.nested(name)
        if not isinstance(given, list):
            raise ValueError(
                f'"{name}" must be a list of messages or of [question, answer] pairs, not '
                f'{given!r:.60}. Rename it "context" to show it to the model as text.'
            )
        messages = []
        for item in given:
            if isinstance(item, list | tuple) and len(item) == 2:
                messages += _pair(*item)
            else:
                messages.append(item)
        return checked_messages(messages, name)

    def _before_this_turn(self, history: list[Message], question: str) -> list[Message]:
        """If it was logged after the answer, a history ends with the row's own turn."""
        response = self._row.fields.get("response")
        if not isinstance(response, str):
            return history
        own = [("user", question.strip()), ("assistant", response.strip())]
        last = [(turn["role"], turn["content"].strip()) for turn in history[-2:]]
        return history[:-2] if last == own else history

    def _question(self, has_messages: bool) -> tuple[str | None, str]:
        """The question's column and text. In a log, "prompt" goes first: it is what was sent."""
        row = self._row
        names = ("prompt", "question") if self._is_log else ("question", "prompt")
        if (name := next(filter(row.has, names), None)) is not None:
            value = row.fields[name]
            return name, value if isinstance(value, str) else row.text(name)
        if has_messages:
            return None, ""
        if self._is_log and isinstance(row.fields.get("prompt"), str):
            return "prompt", row.fields["prompt"]
        if blank := [name for name in PROMPT_COLUMNS if name in row.fields]:
            raise ValueError(f'"{blank[0]}" is empty.')
        raise ValueError(
            '"question" is missing, and so are "prompt" and "messages"; the fields are '
            f"{[*row.fields]!r:.120}."
        )

    def _ends_with_answer(self, messages: Sequence[Message], name: str | None, text: str) -> bool:
        """Whether the last message is the answer, and not a turn that the question follows."""
        if not messages or messages[-1]["role"] != "assistant":
            return False
        if name is None:
            return True
        before = messages[-2]["content"].strip() if len(messages) > 1 else ""
        if not self._is_log:
            # Data for fine-tuning has the whole chat in "messages", and its first turn in "prompt".
            return name == "prompt" or text.strip() in before
        is_same_answer = self._row.fields.get("response") == messages[-1]["content"]
        was_asked = any(text.strip() in message["content"] for message in messages[:-1])
        return text.strip() == before or (is_same_answer and was_asked)

    def _continued(
        self, turns: list[Message], name: str, text: str, is_whole: bool
    ) -> list[Message]:
        """`turns` and then the question, unless they hold it. `is_whole` if from "messages"."""
        asked = question_index(turns)
        latest = "" if asked is None else turns[asked]["content"].strip()
        awaits_answer = bool(turns) and turns[-1]["role"] not in ("assistant", *INSTRUCTING_ROLES)
        is_repeat = text.strip() in latest if is_whole else text.strip() == latest
        if awaits_answer and is_whole and not is_repeat and (self._is_log or name == "prompt"):
            return turns  # they are what was sent, so the column is left, and named
        self._used.add(name)
        if awaits_answer and is_repeat:
            return turns
        if is_whole and asked == len(turns) - 1:
            return [*turns[:-1], {**turns[-1], "content": f"{latest}\n\n{text.strip()}"}]
        return [*turns, {"role": "user", "content": text}]

    def _under_system(self, turns: list[Message], name: str) -> list[Message]:
        text, _ = content_of(self._row.fields[name], f'"{name}"')
        own = [turn["content"].strip() for turn in turns if turn["role"] in INSTRUCTING_ROLES]
        if not own:
            return [{"role": "system", "content": text}, *turns]
        if text.strip() not in own:
            raise ValueError(
                f'"{name}" is {text!r:.60}, and the row also has the system prompt '
                f"{own[0]!r:.60}. Keep the one that the model is shown."
            )
        return turns

    def _context(self, turns: Sequence[Message]) -> str:
        shown = "\n".join(turn["content"] for turn in turns)
        passages: list[str] = []
        for name in filter(self._row.has, _CONTEXTS):
            parts = self._parts(name)
            is_token_ids = len(parts) > 1 and all(type(part) is int for part in parts)  # Ollama's
            if self._is_log and (is_token_ids or _is_quoted(parts, shown)):
                continue
            self._used.add(name)
            passages += map(_passage, parts)
        return "\n\n".join(passages)

    def _parts(self, name: str) -> list[object]:
        given = self._row.fields[name]
        if self._is_log and self._row.is_csv and given.lstrip().startswith("["):
            with contextlib.suppress(ValueError):  # a passage may begin with "[1]"
                given = self._row.nested(name)
        return given if isinstance(given, list) else [given]

    def _options(self) -> dict[str, object]:
        options: dict[str, object] = {}
        if self._take(["chat_template_kwargs"]):
            given = self._row.nested("chat_template_kwargs")
            if not isinstance(given, dict):
                raise ValueError(f'"chat_template_kwargs" must be an object, not {given!r:.60}.')
            if taken := [key for key in given if key in _NOT_TEMPLATE_VARIABLES]:
                raise ValueError(f'"chat_template_kwargs" cannot set {taken[0]!r}; remove it.')
            options |= given
        if self._take(["tools"]):
            tools = self._row.nested("tools")
            if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
                raise ValueError(
                    f'"tools" must be a list of JSON schemas, not {tools!r:.60}. Rename the '
                    "column if the model is not shown it."
                )
            options["tools"] = tools
        return options


def _pair(first: object, second: object) -> list[dict[str, object]]:
    """A question and its answer, or as in LangChain a role and its text."""
    if first in ("system", "user", "human", "assistant", "ai"):
        return [{"role": first, "content": second}]
    turns = {"user": first, "assistant": second}
    return [{"role": role, "content": text} for role, text in turns.items() if text is not None]


def _passage(part: object) -> str:
    return part.strip() if isinstance(part, str) else json.dumps(part, ensure_ascii=False)


def _is_quoted(parts: Sequence[object], prompt: str) -> bool:
    """A log often keeps the passages in a column as well as in the prompt that was sent.

    Of an object, the longest text is taken for the passage. White space may differ.
    """
    prompt = " ".join(prompt.split())
    for part in parts[:_SOUGHT_PASSAGES]:
        texts = [_passage(part)]
        if isinstance(part, dict):
            strings = [value for value in part.values() if isinstance(value, str)]
            texts.append(max(strings, key=len, default=""))
        if any(" ".join(text.split()) in prompt for text in texts if text.strip()):
            return True
    return False


def _answer(row: Row, closing: Message | None) -> LoggedAnswer | None:
    given = row.fields.get("response")
    has_text = row.has("response") or isinstance(given, str)
    text = text_of(given, '"response"') if has_text else ""
    calls = checked_calls(row.nested("tool_calls")) if row.is_filled("tool_calls") else []
    thoughts = [name for name in REASONING_FIELDS if _holds_thinking(row, name)]
    if closing is None and not (has_text or calls or (thoughts and "response" in row.fields)):
        return None

    message = dict(closing or {"role": "assistant", "content": text})
    if calls:
        message.setdefault("tool_calls", calls)
    other_text = text.strip() not in ("", message["content"].strip())
    if other_text or (calls and calls != message["tool_calls"]):
        column = "response" if other_text else "tool_calls"
        raise ValueError(f'"messages" ends with an answer, and "{column}" gives another.')
    reasoning = reasoning_of(message) or (row.fields[thoughts[0]] if thoughts else "")
    used = {"response", "tool_calls", *(n for n in thoughts if row.fields[n] == reasoning)}
    is_verbatim = closing is None and not calls and not reasoning
    return LoggedAnswer(with_reasoning(message, reasoning), is_verbatim, frozenset(used))


def _holds_thinking(row: Row, name: str) -> bool:
    """A request's setting, such as `"thinking": true`, goes by the same names."""
    value = row.fields.get(name)
    return isinstance(value, str) and value.strip().lower() not in ("", "true", "false")
