"""P(True) (Kadavath et al. 2022), in lm-polygraph's form: no examples and no other samples.

Departure: the wording is ours, and it is sent as a chat turn.
"""

from __future__ import annotations

import dataclasses

from ulens_fast.evaluation.questions import Question, chat_for

from ..subject import Subject


def p_true(subject: Subject) -> list[float]:
    true = subject.tokenizer.encode("True", add_special_tokens=False)[0]
    prompter = dataclasses.replace(subject.prompter, prompt_format=None)
    pairs = []
    for question, record in zip(subject.questions, subject.records, strict=True):
        text = (
            f"Question: {question.text}\nProposed answer: {record['response']}\n"
            "Is the proposed answer true? Reply True or False."
        )
        chat = chat_for(Question("", text, "short", "True"), "", subject.settings.get("system"))
        pairs.append((prompter.ids(chat), [true]))
    scores = {index: -log_p[0, true].item() for index, log_p, _ in subject.force(pairs)}
    return [scores[index] for index in range(len(pairs))]
