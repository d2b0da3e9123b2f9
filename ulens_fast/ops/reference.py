"""The readout in plain PyTorch: the "torch" back end, and what every kernel is checked against."""

from __future__ import annotations

import math

import torch

from .arguments import (
    LOGIT_MAX,
    OVERRIDES,
    TOKEN_LOGIT,
    TOP_LOGITS,
    Inputs,
    Readout,
    plain_inputs,
)


def reference_readout(inputs: Inputs, out: Readout) -> None:
    """Fills each row of `out`."""
    inputs = plain_inputs(inputs, out.values)
    with torch.inference_mode():  # which may write to a result made in either mode
        if not inputs.only_tail:
            out.values.copy_(_rows(inputs))
        finish_rows(inputs, out.values)


def _rows(inputs: Inputs) -> torch.Tensor:
    """The last two columns of any tail are zero."""
    x, states, places = inputs.logits.float(), inputs.states, inputs.places
    if places is not None:
        states = [_at(state, 0, places[:, None].expand(-1, state.shape[1])) for state in states]
    # Not a matrix product, which autocast or TF32 would round.
    alignments = [
        (_unit(state.float())[:, :, None] * basis).sum(1)
        for state, basis in zip(states, inputs.bases, strict=True)
    ]
    columns = [_of_logits(x), strengths(alignments[0]).norm(dim=1, keepdim=True), *alignments]
    if inputs.tail == 3:
        is_sound = columns[0][:, :1].isfinite()  # the entropy shows a NaN or +inf logit
        columns.append(torch.where(is_sound, _top_mean(x), math.nan))
    if inputs.tail:
        columns.append(x.new_zeros(len(x), 2))
    return torch.cat(columns, dim=1)


def finish_rows(inputs: Inputs, rows: torch.Tensor) -> None:
    """Writes any first choices, and the last two columns of any tail, for rows that are read."""
    logits, stage, first = inputs.logits, inputs.stage, inputs.first_choices
    if not inputs.only_tail and (stage is not None or first is not None):
        found = torch.where(rows[:, LOGIT_MAX].isnan(), 0, logits.argmax(1))
        first = found if first is None else first.copy_(found)
    if inputs.tail and inputs.tokens is None:
        rows[:, TOKEN_LOGIT] = math.nan
    if not inputs.tail or inputs.tokens is None:
        return
    tokens = inputs.tokens[:, None]
    rows[:, TOKEN_LOGIT, None] = _at(logits, 1, tokens)
    if stage is not None and first is not None:
        gap = _at(stage.scores, 1, tokens).float() - _at(stage.scores, 1, first[:, None]).float()
        if inputs.temperatures is not None:
            gap = gap / inputs.temperatures
        rows[:, OVERRIDES, None] = lifted(shortfall_of(rows), gap) * stage.bits


def shortfall_of(rows: torch.Tensor) -> torch.Tensor:
    """The chosen tokens' logits less the largest: [B, 1]."""
    return rows[:, TOKEN_LOGIT, None] - rows[:, LOGIT_MAX, None]


def lifted(shortfall: torch.Tensor, gap: torch.Tensor) -> torch.Tensor:
    """Whether processing overrode the model, by making a `gap` of the chosen token's `shortfall`.

    It did if the model would have preferred another token, and the chosen one was either lifted
    above that first choice, or had its odds against it more than doubled. Cutting off the tail, or
    a temperature up to 1, never does that. Nor does a ban on tokens that the model did not want.
    """
    plain = gap < (shortfall + math.log(2)).clamp(max=0)
    return (shortfall < 0) & ~plain


def strengths(alignment: torch.Tensor) -> torch.Tensor:
    """softplus(sqrt(K) * unit(a)) for [..., K]. The cone is its length."""
    return torch.nn.functional.softplus(math.sqrt(alignment.shape[-1]) * _unit(alignment))


def _of_logits(x: torch.Tensor) -> torch.Tensor:
    counts = x != -math.inf
    top = x.amax(1)
    shifted = torch.where(counts, x - top[:, None], -math.inf)
    weights = shifted.exp()
    mass = weights.sum(1)
    entropy = mass.log() - torch.where(weights > 0, weights * shifted, 0).sum(1) / mass
    total = torch.where(counts, x, 0).sum(1)
    columns = torch.stack([entropy, top + mass.log(), top, total, counts.sum(1).float()], dim=1)
    return torch.where((x < math.inf).all(1, keepdim=True), columns, math.nan)


def _top_mean(x: torch.Tensor) -> torch.Tensor:
    top = x.topk(min(TOP_LOGITS, x.shape[1]), sorted=False).values
    counts = top != -math.inf
    return (torch.where(counts, top, 0) / counts.sum(1, keepdim=True)).sum(1, keepdim=True)


def _at(values: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    inside = index.long().clamp(0, values.shape[dim] - 1)
    return torch.where(inside == index, values.gather(dim, inside), math.nan)


def _unit(x: torch.Tensor) -> torch.Tensor:
    largest = x.abs().amax(-1, keepdim=True)
    x = x / torch.where(largest == 0, 1, largest)  # so that the squares cannot overflow
    return x / x.square().sum(-1, keepdim=True).sqrt().clamp(min=1)
