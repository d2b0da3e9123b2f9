"""A finished evaluation run, with its model loaded again for further passes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ulens_fast import Lens, attach
from ulens_fast.core.trace import Trace
from ulens_fast.engines.hf.decoder import Decoder, Request, Sampling
from ulens_fast.evaluation.questions import Prompter, Question, chat_for, digest_of, read_questions
from ulens_fast.evaluation.run_folder import RunFolder
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.loading import load_model, load_tokenizer

Pair = tuple[list[int], list[int]]  # a prompt and its response
_BATCH = 32


@dataclass(frozen=True)
class Subject:
    model: Any
    lens: Lens
    prompter: Prompter
    settings: dict[str, Any]
    questions: list[Question]
    records: list[dict[str, Any]]  # one for each question

    @classmethod
    def of(cls, folder: Path, data: str, space: str | None = None) -> Subject:
        run = RunFolder(folder)
        settings = run.header["settings"]
        questions = read_questions(data, settings["grader"], settings["question_count"])
        run.require_settings({"questions": digest_of(questions)})
        records = {r["id"]: r for _, r in run.records() if r["seed"] == settings["seeds"][0]}
        name, revision = settings["model"], settings["revision"]
        tokenizer = load_tokenizer(name, revision)
        model = load_model(name, revision, settings["weights_dtype"])
        lens = attach(model, tokenizer, space=space, think_end=settings["marker"])
        run.require_settings({"space_id": lens.space.id})
        template = (settings[key] for key in ("chat_template_kwargs", "prompt_format"))
        prompter = Prompter(tokenizer, run.started, *template)
        return cls(model, lens, prompter, settings, questions, [records[q.id] for q in questions])

    @property
    def tokenizer(self) -> Any:
        return self.prompter.tokenizer

    def prompt(self, question: Question, order: str = "", text: str | None = None) -> list[int]:
        """The run's own prompt, with `order` added to its instruction, or with another `text`."""
        instruction = f"{self.settings['instructions'][question.grader]} {order}".strip()
        asked = question if text is None else dataclasses.replace(question, text=text)
        return self.prompter.ids(chat_for(asked, instruction, self.settings.get("system")))

    def pairs(self) -> list[Pair]:
        return [
            (self.prompt(question), record["token_ids"])
            for question, record in zip(self.questions, self.records, strict=True)
        ]

    def generate(
        self, prompts: Sequence[list[int]], sampling: Sampling | None = None, batch_size: int = 100
    ) -> list[Trace]:
        sampling = sampling or Sampling(**self.settings["sampling"])
        requests = [Request(p, str(i), self.settings["budget"]) for i, p in enumerate(prompts)]
        decoder = Decoder(self.lens._attached(), sampling, self.settings["end_tokens"])
        replies = sorted(decoder.answer(requests, batch_size), key=lambda reply: reply.index)
        return [reply.trace for reply in replies]

    @torch.no_grad()
    def force(self, pairs: Sequence[Pair]) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Yields (index, log-probabilities [T, V], each layer's mean state [L + 1, D]).

        Both are over the T steps of the response. What a batch's prompts share is read once.
        """
        name = Anatomy.of(self.model).cache_name
        order = sorted(range(len(pairs)), key=lambda i: sum(map(len, pairs[i])))
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            columns = zip(*(pairs[i][0][:-1] for i in batch), strict=False)
            shared = [c[0] for c in itertools.takewhile(lambda c: len(set(c)) == 1, columns)]
            cache, device = None, self.model.device
            if shared:
                cache = self.model(torch.tensor([shared], device=device), use_cache=True)[name]
                cache.reorder_cache(torch.zeros(len(batch), dtype=torch.long))
            rests = [torch.tensor((pairs[i][0] + pairs[i][1])[len(shared) : -1]) for i in batch]
            output = self.model(
                pad_sequence(rests, batch_first=True).to(device),
                use_cache=True,
                output_hidden_states=True,
                **{name: cache},
            )
            for row, index in enumerate(batch):
                steps = slice(len(rests[row]) - len(pairs[index][1]), len(rests[row]))
                states = torch.stack([layer[row, steps].mean(0) for layer in output.hidden_states])
                yield index, output.logits[row, steps].float().log_softmax(1), states.float().cpu()
