"""Teacher forcing: the steps of answers that already exist."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ...core.trace import Floats, Steps
from ...models.anatomy import state_of
from ...models.batches import BATCH_TOKENS, like_lengths
from ...models.passes import evaluating, rewire, up_to
from ...models.steering import steered_pass
from ...ops.reference import top_logit_mean
from .reader import BLOCK_DID_NOT_RUN, Reader, States

Prompt = list[int] | torch.Tensor  # token ids, or their embeddings [P, D]

_LOGITS_PER_CHUNK = 2**25


def teacher_force(
    reader: Reader,
    prompts: Sequence[Prompt],
    responses: Sequence[list[int]],
    batch_tokens: int = BATCH_TOKENS,
) -> Iterator[tuple[int, Steps]]:
    """Yields (index, steps) for each answer, longest first, from one pass of the model."""
    # The last token is an input only when the score needs the state that has read it.
    fed = [
        ids
        if reader.rule.needs_last_token_read(ids)
        and len(prompt) + len(ids) <= reader.anatomy.max_tokens
        else ids[:-1]
        for prompt, ids in zip(prompts, responses, strict=True)
    ]
    lengths = [len(prompt) + len(ids) for prompt, ids in zip(prompts, fed, strict=True)]
    for batch in like_lengths(lengths, batch_tokens, reader.anatomy.rescales_after):
        with torch.no_grad(), evaluating(reader.anatomy.model):
            inputs = _inputs(reader, [prompts[i] for i in batch], [fed[i] for i in batch])
            starts, longest = [len(prompts[i]) for i in batch], lengths[batch[0]]
            with steered_pass(reader.anatomy.model, starts, longest):
                states, decoded = _run_decoder(reader, inputs)
            head = _Head(reader, decoded)
            finals = decoded.last_hidden_state
            spans = [slice(len(prompts[i]) - 1, lengths[i]) for i in batch]
            steps = [
                head.read(finals[row, span], _part(states, (row, span)), responses[i])
                for row, (i, span) in enumerate(zip(batch, spans, strict=True))
            ]
            del states, decoded, finals
        yield from zip(batch, steps, strict=True)


def _part(states: States, where: Any) -> States:
    return {block: state[where] for block, state in states.items()}


def _inputs(reader: Reader, prompts: list[Prompt], fed: list[list[int]]) -> dict[str, torch.Tensor]:
    """Padded on the right, where a causal model needs no mask and positions stay as they are."""
    embed, device = reader.anatomy.model.get_input_embeddings(), reader.anatomy.device
    rows = []
    for prompt, ids in zip(prompts, fed, strict=True):
        if isinstance(prompt, torch.Tensor):
            answer = embed(torch.tensor(ids, dtype=torch.long, device=device))
            rows.append(torch.cat([prompt.to(answer), answer]))
        else:
            rows.append(torch.tensor(prompt + ids, device=device))
    name = "input_ids" if rows[0].ndim == 1 else "inputs_embeds"
    return {name: pad_sequence(rows, batch_first=True)}


def _run_decoder(reader: Reader, inputs: dict[str, torch.Tensor]) -> tuple[States, Any]:
    """The read blocks' states [B, T, D] and the decoder's output. The head does not run."""
    states = {}

    def keep(block, _, output):
        states[block] = state_of(output).clone()
        return output

    import functools

    watchers = {m: functools.partial(keep, b) for b, m in reader.blocks.items()}
    decoded = up_to(reader.anatomy, reader.anatomy.decoder, watchers)(**inputs)
    if len(states) < len(watchers):
        raise RuntimeError(BLOCK_DID_NOT_RUN)
    return states, decoded


class _Head:
    """The model's own code after its decoder, cap and scale included, run on a chunk at a time."""

    def __init__(self, reader: Reader, decoded: Any) -> None:
        self._reader = reader
        self._chunk = chunk = [torch.empty(0)]
        output_type = type(decoded)
        self._run = rewire(
            reader.anatomy,
            {reader.anatomy.decoder: lambda *_, **__: output_type(last_hidden_state=chunk.pop())},
        )
        self._rows = max(1, _LOGITS_PER_CHUNK // reader.anatomy.vocabulary)

    def read(self, finals: torch.Tensor, states: States, token_ids: list[int]) -> Steps:
        """Takes the decoder's output and the read blocks', [T or T + 1, D], for T tokens."""
        reader, count = self._reader, len(token_ids)
        targets = torch.tensor([*token_ids, 0])[: len(finals), None]
        readouts, token_logits, top_logits, extra = [], [], [], []
        for start in range(0, len(finals), self._rows):
            rows = slice(start, start + self._rows)
            self._chunk[:] = [finals[None, rows]]
            unused_ids = torch.zeros_like(targets[rows].T, device=reader.anatomy.device)
            logits = self._run(input_ids=unused_ids).logits[0]
            readouts.append(reader.read(logits, _part(states, rows)).values)
            if reader.extra_columns:
                extra.append(reader.read_extra(logits, _part(states, rows)))
            token_logits.append(logits.gather(1, targets[rows].to(logits.device))[:, 0])
            if reader.deepconf:
                top_logits.append(top_logit_mean(logits))
            del logits

        def host(parts: list[torch.Tensor]) -> Floats:
            return torch.cat(parts).float().cpu().numpy()

        top = host(top_logits)[:count] if top_logits else None
        further = host(extra) if extra else None
        return Steps(token_ids, host(readouts), host(token_logits)[:count], top, further)
