"""The "torch" back end: the readout in plain PyTorch, which the kernels must match."""

from __future__ import annotations

import math

import torch

from .result import Readout


def readout(logits: torch.Tensor, hidden: torch.Tensor, basis: torch.Tensor, out: Readout) -> None:
    """Fills `out` from logits [B, V], states [B, D] and a basis [D, K]."""
    with torch.inference_mode():  # which may write to a result made in either mode
        out.values.copy_(torch.cat([_of_logits(logits), _of_state(hidden, basis)], dim=1))


def strengths(alignment: torch.Tensor) -> torch.Tensor:
    """softplus(sqrt(K) * unit(a)) for [..., K]. The cone is its length."""
    return torch.nn.functional.softplus(math.sqrt(alignment.shape[-1]) * _unit(alignment))


def _of_logits(logits: torch.Tensor) -> torch.Tensor:
    x = logits.float()
    counts = x != -math.inf
    top = x.amax(1)
    shifted = torch.where(counts, x - top[:, None], -math.inf)
    weights = shifted.exp()
    mass = weights.sum(1)
    entropy = mass.log() - torch.where(weights > 0, weights * shifted, 0).sum(1) / mass
    total = torch.where(counts, x, 0).sum(1)
    columns = torch.stack([entropy, top + mass.log(), top, total, counts.sum(1).float()], dim=1)
    return torch.where((x < math.inf).all(1, keepdim=True), columns, math.nan)


def _of_state(hidden: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    # Not a matrix product, which autocast or TF32 would round.
    alignment = (_unit(hidden.float())[:, :, None] * basis).sum(1)
    return torch.cat([strengths(alignment).norm(dim=1, keepdim=True), alignment], dim=1)


def _unit(x: torch.Tensor) -> torch.Tensor:
    largest = x.abs().amax(-1, keepdim=True)
    x = x / torch.where(largest == 0, 1, largest)  # so that the squares cannot overflow
    return x / x.square().sum(-1, keepdim=True).sqrt().clamp(min=1)


def top_logit_mean(logits: torch.Tensor) -> torch.Tensor:
    """The mean of each row's 20 largest logits [B], for the DeepConf baseline."""
    top = logits.topk(min(20, logits.shape[1]), sorted=False).values.float()
    counts = top != -math.inf
    return torch.where(counts, top, 0).sum(1) / counts.sum(1)
