"""Teacher forcing: the traces of answers that already exist."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch.nn.utils.rnn import pad_sequence

from ...core.flags import Padding, finish_reason_of, id_list
from ...core.reader import States
from ...core.reading import BATCH_TOKENS, Floats
from ...core.scorer import Answer
from ...core.trace import Trace
from ...models.anatomy import Anatomy
from ...models.given import (
    MAX_TOKENS,
    cache_after,
    checked_ids,
    for_rows,
    given_pass,
    like_lengths,
    require_unpadded,
)
from ...models.passes import evaluating, rewire
from ...models.shared_starts import sharing_groups
from ...models.steering import UNSTEERED, Steered
from .model import TracedModel

if TYPE_CHECKING:
    from transformers import Cache
    from transformers.utils import ModelOutput


_LOGITS_PER_CHUNK = 2**25


def check_answers(
    anatomy: Anatomy,
    padding: Padding,
    prompt_ids: Sequence[Sequence[int]],
    response_ids: Sequence[Sequence[int]],
    finish_reasons: Sequence[str | None] | None,
) -> list[Answer]:
    """The arguments of `Lens.score`, once they are known to be sound."""
    reasons = [None] * len(response_ids) if finish_reasons is None else finish_reasons
    if isinstance(reasons, str) or not len(prompt_ids) == len(response_ids) == len(reasons):
        raise ValueError(
            f"Each answer needs a prompt, a response and, if any are given, a finish reason; "
            f"got {len(prompt_ids)}, {len(response_ids)} and {finish_reasons!r:.60}."
        )
    answers, ends = [], end_tokens(anatomy)
    for index, given in enumerate(zip(prompt_ids, response_ids, reasons, strict=True)):
        prompt, response, reason = given
        name = f"answer {index}"
        ids = checked_ids(response, f"The response of {name}", anatomy.vocabulary)
        end = next((place for place, token in enumerate(ids, 1) if token in ends), None)
        answers.append(check_answer(anatomy, padding, prompt, ids[:end], reason, name))
    is_tensor = hasattr(prompt_ids, "shape")
    if is_tensor and any(rows := padding.padded_rows([answer.prompt for answer in answers])):
        raise ValueError(
            f"The prompt of answer {rows.index(True)} is padded to the length of the others. "
            "Pass each prompt without it: ids[attention_mask.bool()]."
        )
    return answers


def end_tokens(anatomy: Anatomy) -> list[int]:
    """The tokens at which the model's generation stops."""
    return id_list(anatomy.model.generation_config.eos_token_id)


def check_answer(
    anatomy: Anatomy,
    padding: Padding,
    prompt: Sequence[int],
    response: Sequence[int],
    reason: str | None,
    name: str,
) -> Answer:
    """One answer, whole but for any padding after it. Errors call it `name`."""
    prompt = checked_ids(prompt, f"The prompt of {name}", anatomy.vocabulary)
    response = checked_ids(response, f"The response of {name}", anatomy.vocabulary)
    require_unpadded(prompt, f"The prompt of {name}", padding)
    pads = {*padding.pads} - {*padding.closers}
    while len(response) > 1 and response[-1] in pads:
        response.pop()  # generate pads a row that a criterion has stopped
    length, limit = len(prompt) + len(response) - 1, min(anatomy.max_tokens, MAX_TOKENS)
    if length > limit:
        raise ValueError(f"Scoring {name} takes {length:,} positions; the limit is {limit:,}.")
    has_end = response[-1] in end_tokens(anatomy)
    reason = finish_reason_of(reason) or ("stop" if has_end else "unknown")
    return Answer(prompt, response, reason, has_end)


def traces_of(traced: TracedModel, answers: Sequence[Answer], batch_tokens: int) -> list[Trace]:
    """The answers' traces in their order, under any steering that this thread has entered."""
    with Steered.from_now(traced.anatomy.model) as steered:
        records = teacher_force(traced, answers, steered, batch_tokens)
    flagged = [replace(answer, flags=steered.flags(len(answer.token_ids))) for answer in answers]
    return list(map(traced.scorer.trace, flagged, records))


def teacher_force(
    traced: TracedModel,
    answers: Sequence[Answer],
    steered: Steered = UNSTEERED,
    batch_tokens: int = BATCH_TOKENS,
    embeddings: Sequence[torch.Tensor] | None = None,
) -> list[Floats]:
    """Each answer's step record, from one pass of the model. A shared start is read once.

    `embeddings` has each prompt as [P, D], to be read in place of its ids.
    """
    anatomy = traced.anatomy
    prompts: list[Sequence[int] | torch.Tensor]
    prompts = [*embeddings] if embeddings else [answer.prompt for answer in answers]
    starts = [len(prompt) for prompt in prompts]
    fed = []
    for answer, start in zip(answers, starts, strict=True):
        # The last token is an input only when the score needs the state that has read it.
        ids = list(answer.token_ids)
        fits = start + len(ids) <= anatomy.max_tokens
        reads_on = fits and traced.scorer.needs_last_token_read(answer.prompt, ids)
        fed.append(ids if reads_on else ids[:-1])
    lengths = [start + len(ids) for start, ids in zip(starts, fed, strict=True)]
    # Past `rescales_after`, a start alone would get other rotations than in the whole.
    may_share = {
        index: answer.prompt
        for index, answer in enumerate(answers)
        if not embeddings and lengths[index] <= anatomy.rescales_after
    }
    records = {}
    for group, cache in _groups(anatomy, len(answers), may_share, steered):
        read = 0 if cache is None else cache.get_seq_length()
        whole = [lengths[index] for index in group]
        for places in like_lengths(whole, batch_tokens, anatomy.rescales_after):
            batch = [group[place] for place in places]
            with torch.no_grad(), evaluating(anatomy.model):
                rows = [_input(traced, prompts[i][read:], fed[i]) for i in batch]
                states, decoded = given_pass(
                    anatomy,
                    pad_sequence(rows, batch_first=True),
                    traced.blocks,
                    anatomy.decoder,
                    steered,
                    [starts[i] for i in batch],
                    None if cache is None else for_rows(cache, len(batch)),
                )
                head = _Head(traced, type(decoded))
                finals = decoded.last_hidden_state
                del decoded  # which holds the batch's cache
                for row, index in enumerate(batch):
                    where = row, slice(starts[index] - 1 - read, lengths[index] - read)
                    chosen = answers[index].token_ids
                    records[index] = head.read(finals[where], _part(states, where), chosen)
                del states, finals
    return [records[index] for index in range(len(answers))]


def _groups(
    anatomy: Anatomy, count: int, prompts: dict[int, Sequence[int]], steered: Steered
) -> Iterator[tuple[list[int], Cache | None]]:
    """Yields each of `count` answers once: in a group with its start's cache, or in the rest."""
    rest = set(range(count))
    for start, group in sharing_groups(prompts):
        if (cache := cache_after(anatomy, start, steered)) is None:
            break
        rest -= {*group}
        yield group, cache
    yield sorted(rest), None


def _part(states: States, where: slice | tuple[int, slice]) -> States:
    return {block: state[where] for block, state in states.items()}


def _input(
    traced: TracedModel, prompt: Sequence[int] | torch.Tensor, fed: list[int]
) -> torch.Tensor:
    device = traced.anatomy.device
    if not isinstance(prompt, torch.Tensor):
        return torch.tensor([*prompt, *fed], device=device)
    embed = traced.anatomy.model.get_input_embeddings()
    answer = embed(torch.tensor(fed, dtype=torch.long, device=device))
    return torch.cat([prompt.to(answer), answer])


class _Head:
    """The model's own code after its decoder, cap and scale included, run on a chunk at a time."""

    def __init__(self, traced: TracedModel, output_type: type[ModelOutput]) -> None:
        self._traced, anatomy = traced, traced.anatomy
        self._chunk = chunk = [torch.empty(0)]
        self._run = rewire(
            anatomy, {anatomy.decoder: lambda *_, **__: output_type(last_hidden_state=chunk.pop())}
        )
        self._rows = max(1, _LOGITS_PER_CHUNK // anatomy.vocabulary)

    def read(self, finals: torch.Tensor, states: States, token_ids: Sequence[int]) -> Floats:
        """Takes the decoder's output and the read blocks', [T or T + 1, D], for T tokens."""
        reader, parts = self._traced.reader, []
        targets = torch.tensor([*token_ids, 0])[: len(finals)]
        for start in range(0, len(finals), self._rows):
            rows = slice(start, start + self._rows)
            self._chunk[:] = [finals[None, rows]]
            unused_ids = torch.zeros_like(targets[None, rows], device=self._traced.anatomy.device)
            logits = self._run(input_ids=unused_ids).logits[0]
            parts.append(reader.read(logits, _part(states, rows), targets[rows]))
            del logits  # so that two chunks of logits never exist at once
        return torch.cat(parts).cpu().numpy()
