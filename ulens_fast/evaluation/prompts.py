"""From a question to the tokens that the model reads."""

from __future__ import annotations

import datetime
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .questions import LETTERS, Question

INSTRUCTIONS = {
    "choice": 'Choose the right option. End your reply with "The answer is (X)", where X is its '
    "letter.",
    "short": "Answer this question in one short sentence.",
    "math": "Solve this problem, and write the final result inside \\boxed{}.",
}
_DATE = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")


def user_message(question: Question, instruction: str | None = None) -> str:
    instruction = INSTRUCTIONS[question.grader] if instruction is None else instruction
    options = [
        f"\n({letter}) {text}" for letter, text in zip(LETTERS, question.options, strict=False)
    ]
    return f"{instruction}\n\n{question.text}{''.join(options)}".lstrip()


@dataclass(frozen=True)
class Prompter:
    """`prompt_format`, with {system} and {question} in it, stands in for the chat template."""

    tokenizer: Any
    today: datetime.date  # templates that print the date must not change when a run resumes
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    prompt_format: str | None = None

    def ids(self, message: str) -> list[int]:
        if self.prompt_format is not None:
            before, _, after = self.prompt_format.partition("{question}")
            before = before.replace("{system}", self.system or "")
            return self._with_control_tokens(before + message + after)
        if not self.tokenizer.chat_template:
            raise ValueError(
                "The tokenizer has no chat template; give a --prompt-format, "
                'such as "Q: {question} A:".'
            )
        template = self.tokenizer.get_chat_template()
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        ids = self.tokenizer.apply_chat_template(
            [*messages, {"role": "user", "content": message}],
            add_generation_prompt=True,
            return_dict=False,
            chat_template=_DATE.sub(lambda call: repr(self.today.strftime(call[2])), template),
            **self.chat_template_kwargs,
        )
        return list(ids)

    def _with_control_tokens(self, text: str) -> list[int]:
        """Mistral's tokenizers would spell a control token out, so each is looked up."""
        tokenizer = self.tokenizer
        controls = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        pattern = "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
        ids: list[int] = []
        for piece in filter(None, re.split(f"({pattern})", text) if controls else [text]):
            known = piece in controls
            ids += [controls[piece]] if known else tokenizer.encode(piece, add_special_tokens=False)
        return ids
