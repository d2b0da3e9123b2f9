"""`Tap`: how the states of the blocks that are read get out of a running model."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from ...core.steps import States
from ...models.anatomy import state_of
from ...models.given_pass import BLOCK_DID_NOT_RUN
from ...models.per_thread import PerThread


class _Slot:
    def __init__(self) -> None:
        self.listening = False
        self.states: dict[int, torch.Tensor] = {}


class Tap:
    """Hands the outputs of `blocks` to the thread that ran them, if that thread is listening."""

    def __init__(self, blocks: Collection[int]) -> None:
        self._count, self._thread = len(blocks), PerThread(_Slot)

    @property
    def slot(self) -> _Slot:
        """This thread's state."""
        return self._thread.slot

    def forward_of(self, block: int) -> Callable[..., Any]:
        """The wrapper for that block. In a compiled model its assignment becomes a graph output."""

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output, slot = original(*args, **kwargs), self._thread.slot
            if slot.listening:
                # Continuous batching packs requests into one row and says where each one ends.
                ends, state = kwargs.get("logits_indices"), state_of(output)
                # A copy lets a long prompt's states be freed, and no later block can change it.
                slot.states[block] = (
                    torch.select_copy(state, 1, -1) if ends is None else state[0, ends]
                )
            return output

        return forward

    def take(self) -> States:
        """The states [B, D] that produced the latest logits."""
        slot = self._thread.slot
        states, slot.states = slot.states, {}
        if len(states) < self._count:
            raise RuntimeError(BLOCK_DID_NOT_RUN)
        return states
