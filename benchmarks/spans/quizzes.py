"""Three TriviaQA questions in one prompt, so that each sentence of the answer can be graded."""

from __future__ import annotations

from dataclasses import dataclass

from ulens_fast.evaluation.questions import Question, read_questions
from ulens_fast.models.chat import Message

_QUESTIONS = ["Which river flows through Cairo?", "Who wrote Emma?", "How many legs has a spider?"]
_ANSWERS = [
    "The river that flows through Cairo is the Nile.",
    "Jane Austen wrote Emma.",
    "A spider has eight legs.",
]


def _listed(lines: list[str]) -> str:
    return "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))


# The example's answer. In the last, how a sentence opens is a free choice of style.
STYLES = {
    "paragraph": " ".join(_ANSWERS),
    "list": _listed(_ANSWERS),
    "chatty": "Well, that river would be the Nile. As for Emma, it came from the pen of Jane "
    "Austen. Believe it or not, a spider gets around on eight legs.",
}
_NUMBERS = {
    "dev": {"paragraph": range(0, 100, 2), "list": range(1, 100, 2), "chatty": range(350, 400)},
    "test": {
        "paragraph": range(100, 350, 2),
        "list": range(101, 350, 2),
        "chatty": range(400, 525),
    },
}


@dataclass(frozen=True)
class Quiz:
    name: str
    questions: list[Question]
    style: str

    @property
    def chat(self) -> list[Message]:
        tone = ", in a chatty and varied style" * (self.style == "chatty")
        return [
            {"role": "system", "content": f"Answer each question in one full sentence{tone}."},
            {"role": "user", "content": _listed(_QUESTIONS)},
            {"role": "assistant", "content": STYLES[self.style]},
            {"role": "user", "content": _listed([question.text for question in self.questions])},
        ]


def quizzes(part: str, triviaqa: str) -> list[Quiz]:
    """Those of "dev" or "test"."""
    asked, size = read_questions(triviaqa, "short"), len(_QUESTIONS)
    return [
        Quiz(f"{part}-{number}", asked[number * size :][:size], style)
        for style, numbers in _NUMBERS[part].items()
        for number in numbers
    ]
