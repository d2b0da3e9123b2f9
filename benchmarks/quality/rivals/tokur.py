"""TokUR (Zhang et al. 2025): how much the next token's distribution moves when weights do.

Departures: it follows a second-hand description, not the authors' code. The epistemic term is
averaged over the answer's tokens, and all answers see the same five perturbations.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..subject import Subject

PASSES, RANK, NOISE = 5, 8, 0.1
_ANSWERS_AT_ONCE = 128


def tokur(subject: Subject) -> list[float]:
    directions = top_directions(subject.model)
    pairs, scores = subject.pairs(), []
    for start in range(0, len(pairs), _ANSWERS_AT_ONCE):
        group = pairs[start : start + _ANSWERS_AT_ONCE]
        mean_p: list[Any] = [0] * len(group)
        mean_entropy: list[Any] = [0] * len(group)
        for seed in range(PASSES):
            with perturbed(directions, seed):
                for index, log_p, _ in subject.force(group):
                    mean_p[index] += log_p.exp() / PASSES
                    mean_entropy[index] += _entropy(log_p.exp()) / PASSES
        scores += [
            (_entropy(p) - h).mean().item() for p, h in zip(mean_p, mean_entropy, strict=True)
        ]
    return scores


def top_directions(model: torch.nn.Module) -> dict[torch.nn.Linear, torch.Tensor]:
    """The leading left singular vectors [out, RANK] of each query and key weight."""
    layers = [m for name, m in model.named_modules() if name.endswith(("q_proj", "k_proj"))]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no q_proj or k_proj layers to perturb.")
    weights = {layer: layer.weight.detach().float() for layer in layers}
    return {m: torch.linalg.eigh(w @ w.T).eigenvectors[:, -RANK:] for m, w in weights.items()}


@contextlib.contextmanager
def perturbed(directions: dict[torch.nn.Linear, torch.Tensor], seed: int) -> Iterator[None]:
    """Each layer acts as if its weight were W + U noise^T."""
    generator = torch.Generator().manual_seed(seed)
    with contextlib.ExitStack() as hooks:
        for layer, left in directions.items():
            noise = NOISE * torch.randn(layer.in_features, RANK, generator=generator)
            factors = noise.to(layer.weight), left.T.to(layer.weight)
            hooks.enter_context(
                layer.register_forward_hook(lambda _, x, y, f=factors: y + x[0] @ f[0] @ f[1])
            )
        yield


def _entropy(p: torch.Tensor) -> torch.Tensor:
    return torch.special.entr(p).sum(1, dtype=torch.float64)
