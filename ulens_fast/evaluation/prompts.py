"""From a question to the tokens that the model reads."""

from __future__ import annotations

import datetime
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..models.chat import (
    Message,
    TemplatedChat,
    can_chat,
    has_built_in_template,
    text_ids,
    with_arguments_as_text,
)
from ..models.conversations import with_question
from .grading.graders import LETTERS
from .questions import UNGRADED, Question

INSTRUCTIONS = {
    "choice": 'Choose the right option. End your reply with "The answer is (X)", where X is its '
    "letter.",
    "short": "Answer this question in one short sentence.",
    "math": "Solve this problem, and write the final result inside \\boxed{}.",
    UNGRADED: "",
}
_NO_TOOLS = "The chat template has no place for 'tools', so the model does not see them."
_DATE = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")


class Chat(list[Message]):
    """The messages that ask a question, with the `options` that its row has for the template."""

    def __init__(self, messages: Iterable[Message], options: Mapping[str, Any]) -> None:
        super().__init__(messages)
        self.options = options

    def __repr__(self) -> str:
        return f"Chat({list(self)!r}, {self.options!r})"


def chat_for(question: Question, instruction: str | None, system: str | None) -> Chat:
    """The user's last message has the instruction, any context, the question and its options.

    The instruction is by default the grader's.
    """
    instruction = INSTRUCTIONS[question.grader] if instruction is None else instruction
    lead = "\n\n".join(filter(None, (instruction, question.context)))
    options = [
        f"\n({letter}) {text}" for letter, text in zip(LETTERS, question.options, strict=False)
    ]
    messages = with_question(question.turns, lead, question.text + "".join(options))
    if system is not None:
        if any(message["role"] == "system" for message in messages):
            raise ValueError(f"Question {question.id} has a system message, and so does --system.")
        messages.insert(0, {"role": "system", "content": system})
    return Chat(messages, question.template_options)


def template_options(chat: Sequence[Message], common: Mapping[str, Any]) -> dict[str, Any]:
    """The options of the whole run, and then those of the chat's own row, with any "tools"."""
    own = chat.options if isinstance(chat, Chat) else {}
    for name in own.keys() & common.keys():
        if own[name] != common[name]:
            raise ValueError(
                f"A question sets {name!r:.60} to {own[name]!r:.60}, and --chat-template-kwargs "
                f"sets it to {common[name]!r:.60}. Remove one of them."
            )
    return {**common, **own}


def request_fields(chat: Sequence[Message], common: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a chat completion request that ask `chat`, under the run's template options."""
    options = template_options(chat, common)
    fields: dict[str, Any] = {"messages": with_arguments_as_text(chat)}
    if "tools" in options and "tools" not in common:
        fields["tools"] = options.pop("tools")
    if options:
        fields["chat_template_kwargs"] = options
    return fields


@dataclass(frozen=True)
class Prompter:
    """`prompt_format`, with {system} and {question} in it, stands in for the chat template."""

    tokenizer: Any
    today: datetime.date  # templates that print the date must not change when a run resumes
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    prompt_format: str | None = None
    _notices: set[str] = field(default_factory=set, init=False, compare=False)

    def ids(self, chat: Sequence[Message]) -> list[int]:
        """The prompt for the answer that follows `chat`."""
        if self.prompt_format is not None:
            return text_ids(self.tokenizer, formatted(self.prompt_format, chat))
        if not can_chat(self.tokenizer):
            raise ValueError(
                "The tokenizer has no chat template; give a --prompt-format, "
                'such as "Q: {question} A:".'
            )
        options = template_options(chat, self.chat_template_kwargs)
        if not has_built_in_template(self.tokenizer):
            options["chat_template"] = self._dated_template(options.get("tools"))
        templated = TemplatedChat(self.tokenizer, chat, options)
        if templated.ignores_tools and _NO_TOOLS not in self._notices:
            self._notices.add(_NO_TOOLS)
            print(_NO_TOOLS, file=sys.stderr)
        return templated.ids

    def _dated_template(self, tools: object) -> str:
        if isinstance(self.tokenizer.chat_template, dict):  # one of them may be for tools
            template = self.tokenizer.get_chat_template(tools=tools)
        else:
            template = self.tokenizer.get_chat_template()
        return _DATE.sub(lambda call: repr(self.today.strftime(call[2])), template)


def formatted(prompt_format: str, chat: Sequence[Message]) -> str:
    """The text that `prompt_format` makes of a chat."""
    *before, question = chat
    if [message["role"] for message in before] not in ([], ["system"]):
        raise ValueError("--prompt-format has no place for the earlier turns of a question's chat.")
    if options := template_options(chat, {}):
        raise ValueError(f"--prompt-format has no place for a question's {next(iter(options))!r}.")
    if before and "{system}" not in prompt_format:
        raise ValueError(
            "--prompt-format needs {system} in it, or the system prompt would be lost."
        )
    texts = {"system": before[0]["content"] if before else "", "question": question["content"]}
    return re.sub(r"\{(system|question)\}", lambda field: texts[field[1]], prompt_format)
