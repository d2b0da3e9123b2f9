"""Filling an evaluation run: this process's share of its questions, asked and graded."""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from .. import Space
from ..cli.options import default_budget, load_tokenizer, load_with_lens, room_after
from ..engines.hf.sampling import Sampling
from ..files.tensors import digest
from ..files.text import read_text
from ..models.batches import end_tokens
from ..models.fingerprint import fingerprint
from ..view.text import printable
from . import graders
from .prompts import INSTRUCTIONS, Prompter, user_message
from .questions import Question, digest_of
from .records import record_of
from .run_folder import Run

# The options that decide a run's answers, and so must not change when it resumes.
_DECISIVE = (
    "model",
    "revision",
    "seeds",
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "chat_template_kwargs",
    "prompt_format",
    "think_end",
    "block",
    "grader",
    "trace",
)


def answer(arguments: argparse.Namespace, questions: Sequence[Question], run: Run) -> bool:
    """Returns whether it falls to this process to report on the finished run."""
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    settings = _given_settings(arguments, questions)
    run.require_settings(settings)
    work = [(question, seed) for seed in arguments.seeds for question in questions]
    done = run.done()
    mine = [(q, seed) for q, seed in work[rank::processes] if (q.id, seed) not in done]
    if not mine:
        return rank == 0 and len(done) == len(work)

    from ..engines.hf.decoder import BulkDecoder, Request

    tokenizer = load_tokenizer(arguments)
    prompter = Prompter(
        tokenizer,
        run.started,
        settings["system"],
        arguments.chat_template_kwargs,
        arguments.prompt_format,
    )
    prompts = {q.id: prompter.ids(user_message(q, arguments.instruction)) for q in questions}
    model, lens = load_with_lens(arguments, tokenizer, block=arguments.block)
    with lens:
        reader = lens._attached()
        config = model.generation_config
        sampling = Sampling.of(config, arguments.temperature, arguments.top_k, arguments.top_p)
        if not sampling.temperature and len(arguments.seeds) > 1:
            raise ValueError("Greedy decoding gives every seed the same answer; set --temperature.")
        budget = arguments.max_new_tokens or default_budget(lens)
        room = {
            name: room_after(len(ids), model, f"Question {name}") for name, ids in prompts.items()
        }
        ends = end_tokens(config.eos_token_id) or end_tokens(tokenizer.eos_token_id)
        resolved = {
            "weights": fingerprint(reader.anatomy),
            "weights_dtype": str(model.dtype).removeprefix("torch."),
            "space_id": lens.space.id,
            "marker": lens.think_end,
            "sampling": dataclasses.asdict(sampling),
            "budget": budget,
            "end_tokens": ends,
            "prompts": digest(prompts, {}),
        }
        run.begin(settings | resolved, len(work), prompter.today)
        requests = [
            Request(prompts[q.id], f"{seed} {q.id!a}", int(min(budget, room[q.id])))
            for q, seed in mine
        ]

        completed = False
        with _Progress(len(work), len(done), shown=rank == 0) as progress:
            decoder = BulkDecoder(reader, sampling, ends, progress.add_tokens)
            for reply in decoder.answer(requests, arguments.batch_size):
                asked = *mine[reply.index], requests[reply.index].prompt
                record = record_of(*asked, reply.trace, reply.state, reader.rule)
                record["seconds"] = round(reply.seconds, 4)
                if arguments.trace:
                    record["trace"] = reply.trace.to_dict()
                completed |= run.add(record)
                progress.update(len(run.done()) - progress.n)
    return completed


def describe(questions: Sequence[Question], run: Run) -> None:
    kinds = {"choice": "multiple choice", "short": "short answers", "math": "maths"}
    counts = Counter(kinds[question.grader] for question in questions)
    graded = ", ".join(f"{count} graded as {kind}" for kind, count in counts.items())
    print(printable(f"Questions: {graded}. Answers go to {run.folder}"), file=sys.stderr)


def _given_settings(arguments: argparse.Namespace, questions: Sequence[Question]) -> dict[str, Any]:
    """Those that are known before the model loads."""
    instructions = {
        grader: INSTRUCTIONS[grader] if arguments.instruction is None else arguments.instruction
        for grader in sorted({question.grader for question in questions})
    }
    return {
        **{name: getattr(arguments, name) for name in _DECISIVE},
        "dtype": arguments.dtype,
        "space": Space.load(arguments.space).id if arguments.space else None,
        "system": _system_prompt(arguments),
        "instructions": instructions,
        "grader_version": graders.VERSION,
        "question_count": len(questions),
        "questions": digest_of(questions),
    }


def _system_prompt(arguments: argparse.Namespace) -> str | None:
    if arguments.system_file is None:
        return None if arguments.system is None else str(arguments.system)
    from transformers.utils import cached_file

    path = Path(arguments.system_file)
    if not path.exists():
        path = Path(cached_file(arguments.model, str(path), revision=arguments.revision))
    return read_text(path)


class _Progress(tqdm):
    """Counts tokens too, since a batch that thinks may take long to finish its first answer."""

    def __init__(self, total: int, done: int, shown: bool) -> None:
        self._tokens = 0
        options = {"unit": "answer", "smoothing": 0, "mininterval": 1, "miniters": 0}
        super().__init__(desc="Answering", total=total, initial=done, disable=not shown, **options)

    def add_tokens(self, count: int) -> None:
        self._tokens += count
        self.set_postfix_str(f"{self._tokens:,} tokens", refresh=False)
        self.update(0)
