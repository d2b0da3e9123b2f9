"""The questions that are sampled."""

from __future__ import annotations

from dataclasses import dataclass

from ulens_fast.evaluation.questions import Question, chat_for, read_questions
from ulens_fast.models.chat import Message

MODEL, SAMPLES, TEMPERATURE = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 16, 0.7

# Votes need answers that can be compared, and the model gives bare ones only after examples.
_BARE_ANSWERS = [
    {"role": "system", "content": "Give only the answer."},
    {"role": "user", "content": "Which river flows through Cairo?"},
    {"role": "assistant", "content": "Nile"},
    {"role": "user", "content": "Who wrote Emma?"},
    {"role": "assistant", "content": "Jane Austen"},
]


@dataclass(frozen=True)
class QuestionSet:
    grader: str
    budget: int
    places: dict[str, slice]  # of each part, counted from the end of the file's order

    def parts(self, path: str) -> dict[str, list[Question]]:
        questions = read_questions(path, self.grader)[::-1]
        return {part: questions[places] for part, places in self.places.items()}

    def chat(self, question: Question) -> list[Message]:
        if self.grader == "short":
            return [*_BARE_ANSWERS, {"role": "user", "content": question.text}]
        return chat_for(question, None, None)


SETS = {
    "triviaqa": QuestionSet("short", 32, {"dev": slice(400, 600), "test": slice(400)}),
    "gsm8k": QuestionSet("math", 400, {"test": slice(50, 150)}),
}
