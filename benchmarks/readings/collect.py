"""Answers a subject's questions, and keeps each answer's trace and states. It resumes.

python -m benchmarks.readings.collect SUBJECT TRIVIAQA_FILE WORK_FOLDER
"""

from __future__ import annotations

import argparse
import datetime
import io
from dataclasses import replace
from pathlib import Path

import torch
from tqdm.auto import tqdm

from ulens_fast.core.scorer import Keywords
from ulens_fast.engines.hf.model import TracedModel
from ulens_fast.evaluation.questions import Prompter, chat_for
from ulens_fast.evaluation.usual_answers import EVERYDAY
from ulens_fast.files.formats import write_atomically
from ulens_fast.files.text import read_lines
from ulens_fast.models.loading import load_model, load_tokenizer

from .ragged import RaggedDecoder
from .sets import SUBJECTS, blocks_of, graded_sets

_TODAY = datetime.date(2026, 12, 31)  # some templates print it


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=SUBJECTS)
    parser.add_argument("triviaqa")
    parser.add_argument("work", type=Path)
    parser.add_argument("--at-once", type=int, default=192)
    arguments = parser.parse_args()
    subject, folder = SUBJECTS[arguments.subject], arguments.work / arguments.subject
    folder.mkdir(parents=True, exist_ok=True)

    everyday = enumerate(read_lines(EVERYDAY))
    chats = [{f"everyday-{n}": [{"role": "user", "content": text}] for n, text in everyday}]
    chats += [
        {q.id: chat_for(replace(q, text=text), None, subject.system) for q, text in asked.items()}
        for asked in graded_sets(subject, arguments.triviaqa)
    ]
    tokenizer = load_tokenizer(subject.model)
    prompter = Prompter(tokenizer, _TODAY, subject.template)
    prompts = {name: prompter.ids(chat) for asked in chats for name, chat in asked.items()}
    left = [
        {name: prompts[name] for name in asked if not (folder / f"{name}.pt").exists()}
        for asked in chats
    ]
    if not any(left):
        return

    traced = TracedModel(
        load_model(subject.model, device="cpu"), tokenizer, Keywords(deepconf=True)
    )
    traced.scorer.space.save(folder / "space.safetensors")
    decoder = RaggedDecoder(traced, blocks_of(len(traced.anatomy.blocks)), subject.budget)
    answers = decoder.answer(filter(None, left), arguments.at_once)
    for name, trace, states in tqdm(answers, total=sum(map(len, left)), mininterval=30):
        response = traced.scorer.thinking.response(prompts[name], trace.token_ids.tolist())
        kept = {"trace": trace.to_dict(), "states": states, "response": response}
        torch.save(kept, file := io.BytesIO())
        write_atomically(folder / f"{name}.pt", file.getvalue())


if __name__ == "__main__":
    main()
