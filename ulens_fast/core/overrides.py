"""Where decoding overrode the model, and which of its causes did.

An engine processes a step's logits in stages, each of one cause. It numbers its causes, and a
step's record holds the sum of 2**number over those that overrode the model there.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .reading import Floats

BAN, BUDGET, GRAMMAR, PENALTY, TEMPERATURE = "ban", "budget", "grammar", "penalty", "temperature"
CAUSES = (BAN, BUDGET, GRAMMAR, PENALTY, TEMPERATURE)  # a caller's own processors follow these
# The flag for any cause but a penalty. Of an answer that was saved with no cause, it is the cause.
FORCED = "forced"

_MOST_CAUSES = 24  # the whole bits of a float32; any further causes count as the last of these


class Stage(NamedTuple):
    """One part of a step's processing."""

    bits: int  # of its cause, from `bit_of`
    scores: torch.Tensor  # [B, V], as it left them


def bit_of(cause: str, causes: Sequence[str] = CAUSES) -> int:
    """What stands for one of an engine's `causes` in a step's record."""
    return _bit(causes.index(cause))


def own_cause(processor: object) -> str:
    """The name of a caller's own processor: its class's, or a function's own."""
    return str(getattr(processor, "__name__", type(processor).__name__))


def causes_in(column: Floats, causes: Sequence[str]) -> tuple[str, ...]:
    """The sorted causes that any of these steps [T] has recorded."""
    if not np.count_nonzero(column):
        return ()
    bits = int(np.bitwise_or.reduce(column.astype(np.int64)))
    return tuple(sorted({cause for number, cause in enumerate(causes) if bits & _bit(number)}))


def forces(causes: Collection[str]) -> bool:
    """Whether any of them is more than a penalty, which is a part of sampling."""
    return any(cause != PENALTY for cause in causes)


def is_allowed(cause: str, allowed: Collection[str]) -> bool:
    """What was fitted on answers that were forced by no known cause allows all but a ban."""
    return cause in allowed or (FORCED in allowed and cause != BAN)


def checked_causes(given: object) -> tuple[str, ...]:
    """Those that a file lists. Raises ValueError for anything but a list of names."""
    if not isinstance(given, (list, tuple)) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"overrides must be a list of names, not {given!r:.60}.")
    return tuple(given)


def overriding(
    shortfall: torch.Tensor,
    first_choice: torch.Tensor,
    stages: Sequence[Stage],
    chosen: torch.Tensor,
    temperature: torch.Tensor | float | None = None,
) -> torch.Tensor:
    """The bits [B, 1] of the stages that overrode the model at one step.

    Processing overrode the model if the model would have preferred another token, and the chosen
    one was either lifted above that first choice, or had its odds against it more than doubled.
    Cutting off the tail, or a temperature up to 1, never does that. Neither does a ban on tokens
    that the model did not want. The blame goes to each stage that did the same to its own input.

    Args:
        shortfall: [B, 1], the chosen token's raw logit less the largest raw logit.
        first_choice: [B, 1], the id of that largest one.
        stages: In their order. The last one's scores are those that the token was chosen from.
        chosen: [B, 1], its id.
        temperature: One, or [B, 1], if it is still to be applied to the last stage's scores.
    """

    def gap(scores: torch.Tensor, leader: torch.Tensor, last: bool) -> torch.Tensor:
        plain = scores.gather(1, chosen) - scores.gather(1, leader)
        return plain / temperature if last and temperature is not None else plain

    overridden = _lifted(shortfall, gap(stages[-1].scores, first_choice, last=True))
    if len(stages) == 1:
        return overridden * stages[0].bits
    blamed, leader = torch.zeros_like(chosen), first_choice
    for stage in stages:
        last = stage is stages[-1]
        blamed |= _lifted(shortfall, gap(stage.scores, leader, last)) * stage.bits
        if not last:
            leader = stage.scores.argmax(1, keepdim=True)
            shortfall = gap(stage.scores, leader, last=False)
    return overridden * blamed


def _bit(number: int) -> int:
    return 1 << min(number, _MOST_CAUSES - 1)


def _lifted(shortfall: torch.Tensor, gap: torch.Tensor) -> torch.Tensor:
    """`gap` is what has become of the chosen token's `shortfall` against the leader."""
    plain = gap < (shortfall + math.log(2)).clamp(max=0)
    return (shortfall < 0) & ~plain
