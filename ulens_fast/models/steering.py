"""Adding alpha |h| u to the states of some blocks, at some positions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from .anatomy import BlockOutput, state_of, with_state
from .patch import Method, Patches, PerThread

# By model, for as long as each one's patches are in place.
STEERINGS: dict[nn.Module, tuple[Steering, ...]] = {}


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

    def covers(self, generated: torch.Tensor) -> torch.Tensor:
        """Whether to steer generated tokens of these numbers. The prompt's are negative."""
        if self.window is None:
            return generated < 0
        return (generated >= self.window.start) & (generated < self.window.stop)

    def forward_of(self, block: int) -> Method:
        """The wrapper for that block's `forward`."""
        push = self._pushes[block]

        def forward(original: Method, *args: object, **kwargs: object) -> BlockOutput:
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


class Steered:
    """The steerings that hold for one call. It is all that the lens knows of steering."""

    def __init__(self, steerings: Sequence[Steering] = ()) -> None:
        self._steerings = steerings

    @classmethod
    def in_generate(cls, model: nn.Module) -> Steered:
        """The steerings of the call of `generate` that this thread is in."""
        return cls([steering for steering in STEERINGS.get(model, ()) if steering.slot.generating])

    @classmethod
    @contextlib.contextmanager
    def from_now(cls, model: nn.Module) -> Iterator[Steered]:
        """The steerings of a call of our own, which last it out whatever other threads do."""
        with contextlib.ExitStack() as held:

            def applies(steering: Steering) -> bool:
                if steering.slot.generating:
                    return True
                return not steering.slot.exempt and held.enter_context(steering.patches.held())

            yield cls(list(filter(applies, STEERINGS.get(model, ()))))

    def flags(self, tokens: int) -> list[str]:
        """The flags that steering gives an answer of that many tokens."""
        return ["steered"] if any(steering.moves(tokens) for steering in self._steerings) else []

    def alone(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Keeps any steering that began after the call off this thread's passes."""
        return exempt_from([one for one in STEERINGS.get(model, ()) if one not in self._steerings])

    @contextlib.contextmanager
    def over(self, prompt_lengths: Sequence[int], positions: range) -> Iterator[None]:
        """Steers a pass of our own over `positions`, as `generate` would have steered it."""
        try:
            for steering in self._steerings:
                starts = torch.tensor(prompt_lengths, device="cpu")[:, None]
                generated = torch.tensor(positions, device="cpu") - starts
                steering.slot.where = steering.covers(generated)[..., None]
            yield
        finally:
            for steering in self._steerings:
                steering.slot.where = None


UNSTEERED = Steered()
