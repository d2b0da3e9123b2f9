"""Adding alpha |h| u to the states of some blocks, at some positions."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .anatomy import state_of, with_state

# By model, for as long as each `steer` context lasts.
ACTIVE: dict[Any, list[Steering]] = {}


class _Slot:
    def __init__(self) -> None:
        self.where: torch.Tensor | None = None  # [B or 1, T or 1, 1], 1 at the pass's positions
        self.prompt_length = 0
        self.generating = False


class _PerThread(threading.local):
    # The slot is a plain object because compiled code loses assignments to a thread-local.
    def __init__(self) -> None:
        self.slot = _Slot()


class Steering:
    """`pushes` has each block's sum of alpha u. Without a `window`, it steers the prompt.

    A pass is steered only if its thread has said where, so that no fit ever is.
    """

    def __init__(self, pushes: Mapping[int, torch.Tensor], window: range | None) -> None:
        self._pushes, self.window = pushes, window
        self._thread = _PerThread()

    @property
    def slot(self) -> _Slot:
        return self._thread.slot

    def covers(self, generated: Any) -> Any:
        """Whether to steer generated tokens of these numbers. The prompt's are negative."""
        if self.window is None:
            return generated < 0
        return (generated >= self.window.start) & (generated < self.window.stop)

    def forward_of(self, block: int) -> Callable[..., Any]:
        push = self._pushes[block]

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output, where = original(*args, **kwargs), self._thread.slot.where
            if where is None:
                return output
            state = state_of(output)
            wide = torch.promote_types(state.dtype, torch.float32)
            length = torch.linalg.vector_norm(state, dim=-1, keepdim=True, dtype=wide)
            step = length * where.to(state.device) * push.to(state.device)
            return with_state(output, (state + step).to(state.dtype))

        return forward


@contextlib.contextmanager
def steered_pass(model: Any, prompt_lengths: Sequence[int], length: int) -> Iterator[None]:
    """Steers a pass of our own over `length` positions, as `generate` would have steered it."""
    steerings = list(ACTIVE.get(model, ()))
    try:
        for steering in steerings:
            starts = torch.tensor(prompt_lengths, device="cpu")[:, None]
            generated = torch.arange(length, device="cpu") - starts
            steering.slot.where = steering.covers(generated)[..., None]
        yield
    finally:
        for steering in steerings:
            steering.slot.where = None
