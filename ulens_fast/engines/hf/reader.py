"""What every way of decoding shares: the tap on the readout block, the kernel and the rule."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from ...core.trace import Rule
from ...models.anatomy import Anatomy, state_of
from ...models.fingerprint import fingerprint, revision
from ...ops import Readout, fused_readout
from ...ops.result import ALIGNMENT

States = dict[int, torch.Tensor]  # [B, D] for each block that is read

BLOCK_DID_NOT_RUN = (
    "The readout block did not run. If it was replaced, or the lens was detached during "
    "generation, attach again."
)


class _Slot:
    def __init__(self) -> None:
        self.listening = False
        self.state: torch.Tensor | None = None


class _PerThread(threading.local):
    # The slot is a plain object because compiled code loses assignments to a thread-local.
    def __init__(self) -> None:
        self.slot = _Slot()


class Tap:
    """Hands the readout block's output to the thread that ran it, if that thread is listening.

    `forward` is traced into compiled models, where the assignment becomes an output of the graph.
    """

    def __init__(self, leader: Tap | None = None) -> None:
        """A tap on a further block listens whenever its `leader` does."""
        self._thread = _PerThread()
        self._switch: _PerThread = self._thread if leader is None else leader._thread

    @property
    def slot(self) -> _Slot:
        return self._thread.slot

    def forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if self._switch.slot.listening:
            slot = self._thread.slot
            # Continuous batching packs requests into one row and says where each one ends.
            ends = kwargs.get("logits_indices")
            state = state_of(output)
            # Copied, so that a long prompt's states are freed and later blocks cannot change it.
            slot.state = state[:, -1].clone() if ends is None else state[0, ends]
        return output

    def take(self) -> torch.Tensor:
        """The states [B, D] that produced the latest logits."""
        slot = self._thread.slot
        state, slot.state = slot.state, None
        if state is None:
            raise RuntimeError(BLOCK_DID_NOT_RUN)
        return state


class Reader:
    """One model, read through one rule."""

    def __init__(
        self, anatomy: Anatomy, rule: Rule, backend: str, deepconf: bool, own_space: bool
    ) -> None:
        self.anatomy, self.rule, self.backend, self.deepconf = anatomy, rule, backend, deepconf
        self.tap = Tap()
        further = {space.block for space in rule.extra.values()} - {rule.space.block}
        self.taps = {rule.space.block: self.tap} | {block: Tap(self.tap) for block in further}
        self.blocks = {block: anatomy.blocks[block] for block in self.taps}
        self.extra_columns = sum(len(space.names) for space in rule.extra.values())
        self._bases: dict[torch.device, list[torch.Tensor]] = {}
        # A space that the caller chose is theirs to keep in step with the weights.
        self._weights = None if own_space else fingerprint(anatomy)
        self._revision = None if own_space else revision(anatomy.model)

    def take(self) -> States:
        return {block: tap.take() for block, tap in self.taps.items()}

    def read(self, logits: torch.Tensor, states: States, out: Readout | None = None) -> Readout:
        """The kernel on logits [B, V] and the readout block's states, on the logits' device."""
        return self._run(logits, states[self.rule.space.block], self.basis_on(logits.device), out)

    def read_extra(self, logits: torch.Tensor, states: States) -> torch.Tensor:
        """The further spaces' alignments [B, sum of K], with no second look at the logits."""
        alignments, bases = [], self._bases_on(logits.device)[1:]
        for space, basis in zip(self.rule.extra.values(), bases, strict=True):
            values = basis.new_empty(len(logits), ALIGNMENT + basis.shape[1])
            out = Readout(values, owns_scratch=False)  # it may be in a captured graph
            alignments.append(self._run(logits[:, :1], states[space.block], basis, out).alignment)
        return alignments[0] if len(alignments) == 1 else torch.cat(alignments, dim=1)

    def _run(
        self, logits: torch.Tensor, states: torch.Tensor, basis: torch.Tensor, out: Readout | None
    ) -> Readout:
        if states.device != logits.device:
            states = states.to(logits.device)
        if logits.dtype is torch.float64 or states.dtype is torch.float64:
            logits, states = logits.float(), states.float()
        return fused_readout(logits, states, basis, backend=self.backend, out=out)

    def basis_on(self, device: torch.device) -> torch.Tensor:
        return self._bases_on(device)[0]

    def _bases_on(self, device: torch.device) -> list[torch.Tensor]:
        if device not in self._bases:
            spaces = (self.rule.space, *self.rule.extra.values())
            self._bases[device] = [space.basis.to(device) for space in spaces]
        return self._bases[device]

    def require_fitted_weights(self) -> None:
        """Raises if the space was fitted by `attach` for weights that are no longer in use."""
        if self._weights is None or (now := revision(self.anatomy.model)) == self._revision:
            return
        if fingerprint(self.anatomy) != self._weights:
            raise RuntimeError(
                "The model's weights or active adapters have changed since attach() chose its "
                "space. Detach and attach again to get a space for them, or attach with "
                "space=lens.space to keep this one."
            )
        self._revision = now
