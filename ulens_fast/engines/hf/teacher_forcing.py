"""Teacher forcing: the step records of answers that already exist."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ...core.reading import BATCH_TOKENS, Floats
from ...core.rule import Answer
from ...core.steps import States
from ...core.trace import Trace
from ...models.batches import like_lengths
from ...models.given_pass import given_pass
from ...models.passes import evaluating, rewire
from ...models.steering import Steering, steerings_for_a_call
from .scored_model import ScoredModel

_LOGITS_PER_CHUNK = 2**25


def traces_of(scored: ScoredModel, answers: Sequence[Answer], batch_tokens: int) -> list[Trace]:
    """The answers' traces in their order, under any steering that this thread has entered."""
    traces = {}
    with steerings_for_a_call(scored.anatomy.model) as steerings:
        for index, record in teacher_force(scored, answers, steerings, batch_tokens):
            answer = answers[index]
            if any(steering.moves(len(answer.token_ids)) for steering in steerings):
                answer = dataclasses.replace(answer, flags=["steered"])
            traces[index] = scored.rule.trace(answer, record)
    return [traces[index] for index in range(len(answers))]


def teacher_force(
    scored: ScoredModel,
    answers: Sequence[Answer],
    steerings: Sequence[Steering] = (),
    batch_tokens: int = BATCH_TOKENS,
    embeddings: Sequence[torch.Tensor] | None = None,
) -> Iterator[tuple[int, Floats]]:
    """Yields (index, step record) for each answer, longest first, from one pass of the model.

    `embeddings` has each prompt as [P, D], to be read in place of its ids.
    """
    anatomy = scored.anatomy
    prompts: Sequence[Any] = embeddings or [answer.prompt for answer in answers]
    fed = []
    for answer, prompt in zip(answers, prompts, strict=True):
        # The last token is an input only when the score needs the state that has read it.
        ids = list(answer.token_ids)
        fits = len(prompt) + len(ids) <= anatomy.max_tokens
        fed.append(
            ids if fits and scored.rule.needs_last_token_read(answer.prompt, ids) else ids[:-1]
        )
    lengths = [len(prompt) + len(ids) for prompt, ids in zip(prompts, fed, strict=True)]
    for batch in like_lengths(lengths, batch_tokens, anatomy.rescales_after):
        with torch.no_grad(), evaluating(anatomy.model):
            inputs = pad_sequence([_input(scored, prompts[i], fed[i]) for i in batch], True)
            starts = [len(prompts[i]) for i in batch]
            states, decoded = given_pass(
                anatomy, inputs, scored.blocks, anatomy.decoder, steerings, starts
            )
            head, records = _Head(scored, decoded), []
            for row, index in enumerate(batch):
                where = row, slice(starts[row] - 1, lengths[index])
                finals = decoded.last_hidden_state[where]
                records.append(head.read(finals, _part(states, where), answers[index].token_ids))
            del states, decoded, finals
        yield from zip(batch, records, strict=True)


def _part(states: States, where: Any) -> States:
    return {block: state[where] for block, state in states.items()}


def _input(scored: ScoredModel, prompt: Sequence[int] | torch.Tensor, fed: list[int]) -> Any:
    device = scored.anatomy.device
    if not isinstance(prompt, torch.Tensor):
        return torch.tensor([*prompt, *fed], device=device)
    embed = scored.anatomy.model.get_input_embeddings()
    answer = embed(torch.tensor(fed, dtype=torch.long, device=device))
    return torch.cat([prompt.to(answer), answer])


class _Head:
    """The model's own code after its decoder, cap and scale included, run on a chunk at a time."""

    def __init__(self, scored: ScoredModel, decoded: Any) -> None:
        self._scored, anatomy = scored, scored.anatomy
        self._chunk = chunk = [torch.empty(0)]
        output_type = type(decoded)
        self._run = rewire(
            anatomy, {anatomy.decoder: lambda *_, **__: output_type(last_hidden_state=chunk.pop())}
        )
        self._rows = max(1, _LOGITS_PER_CHUNK // anatomy.vocabulary)

    def read(self, finals: torch.Tensor, states: States, token_ids: Sequence[int]) -> Floats:
        """Takes the decoder's output and the read blocks', [T or T + 1, D], for T tokens."""
        reader, parts = self._scored.reader, []
        targets = torch.tensor([*token_ids, 0])[: len(finals)]
        for start in range(0, len(finals), self._rows):
            rows = slice(start, start + self._rows)
            self._chunk[:] = [finals[None, rows]]
            unused_ids = torch.zeros_like(targets[None, rows], device=self._scored.anatomy.device)
            logits = self._run(input_ids=unused_ids).logits[0]
            parts.append(reader.read(logits, _part(states, rows), targets[rows]))
            del logits  # so that two chunks of logits never exist at once
        return torch.cat(parts).cpu().numpy()
