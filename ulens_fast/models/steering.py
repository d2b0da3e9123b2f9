"""Adding alpha |h| u to the states of some blocks, at some positions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .anatomy import state_of, with_state
from .patch import Patches
from .per_thread import PerThread

# By model, for as long as each one's patches are in place.
STEERINGS: dict[Any, tuple[Steering, ...]] = {}


class _Slot:
    def __init__(self) -> None:
        self.where: torch.Tensor | None = None  # [B or 1, T or 1, 1], 1 at the pass's positions
        self.prompt_length = 0
        self.generating = False  # inside a call that is steered
        self.exempt = False  # inside a call that is not


class Steering:
    """`pushes` has each block's sum of alpha u. Without a `window`, it steers the prompt.

    A pass is steered only if its thread has said where, so that no fit ever is.
    """

    def __init__(self, pushes: Mapping[int, torch.Tensor], window: range | None) -> None:
        self._pushes, self.window, self.patches = pushes, window, Patches()
        self._pushes_at_all = any(bool(push.any()) for push in pushes.values())
        self._thread = PerThread(_Slot)

    @property
    def slot(self) -> _Slot:
        """This thread's state."""
        return self._thread.slot

    def moves(self, tokens: int) -> bool:
        """Whether it changes any state of an answer of that many tokens."""
        return self._pushes_at_all and (self.window is None or self.window.start < tokens)

    def covers(self, generated: Any) -> Any:
        """Whether to steer generated tokens of these numbers. The prompt's are negative."""
        if self.window is None:
            return generated < 0
        return (generated >= self.window.start) & (generated < self.window.stop)

    def forward_of(self, block: int) -> Callable[..., Any]:
        """The wrapper for that block's `forward`."""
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
def steerings_for_a_call(model: Any) -> Iterator[list[Steering]]:
    """Those that apply to a call that begins now. Whatever other threads do, they last it out."""
    with contextlib.ExitStack() as held:
        yield [
            steering
            for steering in STEERINGS.get(model, ())
            if steering.slot.generating
            or (not steering.slot.exempt and held.enter_context(steering.patches.held()))
        ]


@contextlib.contextmanager
def exempt_from(steerings: Sequence[Steering]) -> Iterator[None]:
    """This thread's passes are not steered by these, for a while."""
    before = [steering.slot.exempt for steering in steerings]
    try:
        for steering in steerings:
            steering.slot.exempt = True
        yield
    finally:
        for steering, exempt in zip(steerings, before, strict=True):
            steering.slot.exempt = exempt


@contextlib.contextmanager
def steered_pass(
    steerings: Sequence[Steering], prompt_lengths: Sequence[int], positions: range
) -> Iterator[None]:
    """Steers a pass of our own over `positions`, as `generate` would have steered it."""
    try:
        for steering in steerings:
            starts = torch.tensor(prompt_lengths, device="cpu")[:, None]
            generated = torch.tensor(positions, device="cpu") - starts
            steering.slot.where = steering.covers(generated)[..., None]
        yield
    finally:
        for steering in steerings:
            steering.slot.where = None
