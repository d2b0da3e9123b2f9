"""From a question to the tokens that the model reads."""

from __future__ import annotations

import datetime
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..models.chat import Message, can_chat, chat_ids, has_built_in_template, text_ids
from .grading.graders import LETTERS
from .questions import UNGRADED, Question

INSTRUCTIONS = {
    "choice": 'Choose the right option. End your reply with "The answer is (X)", where X is its '
    "letter.",
    "short": "Answer this question in one short sentence.",
    "math": "Solve this problem, and write the final result inside \\boxed{}.",
    UNGRADED: "",
}
_DATE = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")


def user_message(question: Question, instruction: str | None = None) -> str:
    """The instruction, which is by default the grader's, then any context, then the question."""
    instruction = INSTRUCTIONS[question.grader] if instruction is None else instruction
    options = [
        f"\n({letter}) {text}" for letter, text in zip(LETTERS, question.options, strict=False)
    ]
    parts = (instruction, question.context, question.text + "".join(options))
    return "\n\n".join(filter(None, parts)).lstrip()


def chat_for(question: Question, instruction: str | None, system: str | None) -> list[Message]:
    """All the messages that ask a question."""
    history = [{"role": role, "content": content} for role, content in question.history]
    if system is not None:
        if any(message["role"] == "system" for message in history):
            raise ValueError(f"Question {question.id} has a system message, and so does --system.")
        history.insert(0, {"role": "system", "content": system})
    return [*history, {"role": "user", "content": user_message(question, instruction)}]


@dataclass(frozen=True)
class Prompter:
    """`prompt_format`, with {system} and {question} in it, stands in for the chat template."""

    tokenizer: Any
    today: datetime.date  # templates that print the date must not change when a run resumes
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    prompt_format: str | None = None

    def ids(self, chat: Sequence[Message]) -> list[int]:
        """The prompt for the answer that follows `chat`."""
        if self.prompt_format is not None:
            return text_ids(self.tokenizer, formatted(self.prompt_format, chat))
        if not can_chat(self.tokenizer):
            raise ValueError(
                "The tokenizer has no chat template; give a --prompt-format, "
                'such as "Q: {question} A:".'
            )
        options = dict(self.chat_template_kwargs)
        if not has_built_in_template(self.tokenizer):
            template = self.tokenizer.get_chat_template()
            options["chat_template"] = _DATE.sub(
                lambda m: repr(self.today.strftime(m[2])), template
            )
        return chat_ids(self.tokenizer, chat, **options)


def formatted(prompt_format: str, chat: Sequence[Message]) -> str:
    """The text that `prompt_format` makes of a chat."""
    *before, question = chat
    if [message["role"] for message in before] not in ([], ["system"]):
        raise ValueError("--prompt-format has no place for the earlier turns of a question's chat.")
    if before and "{system}" not in prompt_format:
        raise ValueError(
            "--prompt-format needs {system} in it, or the system prompt would be lost."
        )
    texts = {"system": before[0]["content"] if before else "", "question": question["content"]}
    return re.sub(r"\{(system|question)\}", lambda field: texts[field[1]], prompt_format)
