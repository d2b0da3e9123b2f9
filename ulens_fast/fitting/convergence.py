"""Averaging over a corpus in rounds, until two halves of what was read give the same basis.

The result is continuous in the pulled-back vectors. A hard stop could fall one way in float32 and
the other in bfloat16, and then many rounds later, on a basis that a policy would take for another
space. So the result is a blend of running means. Each round's mean gets a share that grows with how
far its agreement exceeds what is enough, and the fit ends when the shares add up to one. The rounds
depend on the corpus alone, and not on any batch size.
"""

from __future__ import annotations

import math
import random
from typing import Any

import torch

from .basis import nearest_orthonormal
from .checkpoint import Checkpoint

# Halves at this cosine put their sum at about 0.992 to the basis of an endless corpus.
ENOUGH = 0.97
FEWEST_PROMPTS = 16  # fewer could agree by chance
_WHOLE_SHARE = 0.003  # the excess that ends a fit at once; about what one round gains
_SPLITS = 8


def converged_mean(
    saved: Checkpoint, cotangents: torch.Tensor, prompts: list[list[int]]
) -> tuple[torch.Tensor, list[dict[str, Any]]]:
    """The mean v^T J [blocks, K, D] over enough `prompts`, and what each block records of it."""
    draw = random.Random(0).random  # whose stream Python keeps the same in every release
    prompts = sorted(prompts, key=lambda _: draw())  # they come by length, and perhaps by topic
    rounds: list[torch.Tensor] = []
    parts = []
    done, needed, unshared = 0, FEWEST_PROMPTS, 1.0
    while unshared > 0:
        # Rounds grow, so that a fit which takes a large corpus whole keeps few sums.
        group = prompts[done : done + max(2, done // 12)]
        done += len(group)
        saved.expect("rounds", len(cotangents) * min(max(needed, done), len(prompts)))
        rounds.append(saved.sum(f"round {len(rounds)}", cotangents, group))
        if done == len(prompts):
            share = unshared
        elif done >= FEWEST_PROMPTS:
            lowest = min(agreement(rounds))
            share = min(unshared, (lowest - ENOUGH) / _WHOLE_SHARE)
            needed = math.ceil(done * (1 - lowest) / (1 - ENOUGH))
        else:
            continue
        if share > 0:
            parts.append(share / done * torch.stack(rounds).sum(0))
            unshared -= share
    saved.expect("rounds", len(cotangents) * done)
    mean = torch.stack(parts).sum(0)
    if len(rounds) == 1:
        return mean, [{"prompts": done, "agreement": None, "converged": False}] * len(mean)
    return mean, [
        {"prompts": done, "agreement": round(cosine, 4), "converged": cosine >= ENOUGH}
        for cosine in agreement(rounds)
    ]


def agreement(rounds: list[torch.Tensor]) -> list[float]:
    """For each block, the lowest of the K cosines between the bases of two halves of `rounds`.

    Each cosine is a mean over several splits, which all part the rounds 2i and 2i + 1.
    """
    stacked, cosines = torch.stack(rounds), []
    for mask in range(1, 2 * _SPLITS, 2):
        side = torch.tensor([(n & mask).bit_count() % 2 == 0 for n in range(len(rounds))])
        one, other = (nearest_orthonormal(stacked[half].sum(0)) for half in (side, ~side))
        cosines.append((one * other).sum(-2))
    return torch.stack(cosines).mean(0).amin(1).tolist()
