"""The "torch" back end: the readout in plain PyTorch, which the kernels must match."""

from __future__ import annotations

import math

import torch

from .result import TOP_LOGITS, Inputs, Readout


def readout(inputs: Inputs, out: Readout) -> None:
    """Fills each row of `out`."""
    logits, states, bases, tail, tokens, places = inputs
    with torch.inference_mode():  # which may write to a result made in either mode
        x = logits.float()
        if places is not None:
            states = [_at(state, 0, places[:, None].expand(-1, state.shape[1])) for state in states]
        # Not a matrix product, which autocast or TF32 would round.
        alignments = [
            (_unit(state.float())[:, :, None] * basis).sum(1)
            for state, basis in zip(states, bases, strict=True)
        ]
        columns = [_of_logits(x), strengths(alignments[0]).norm(dim=1, keepdim=True), *alignments]
        zero = torch.zeros_like(x[:, :1])
        if tail == 3:
            columns.append(_top_mean(x) + 0 * columns[0][:, :1])
        if tail:
            columns += [zero + math.nan if tokens is None else _at(x, 1, tokens[:, None]), zero]
        out.values.copy_(torch.cat(columns, dim=1))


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
