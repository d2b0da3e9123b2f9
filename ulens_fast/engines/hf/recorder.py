"""Buffers that collect the steps of one `generate` call without leaving the device."""

from __future__ import annotations

import numpy as np
import torch

from ...ops import Readout
from ...ops.reference import top_logit_mean
from ...ops.result import ALIGNMENT
from ...trace import Steps
from .reader import Reader

_FIRST_CAPACITY = 256


class Recorder:
    """Each step is a `read` of its logits, then a `choose` once its tokens are sampled."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.steps = 0  # those that have been chosen
        self._logits: torch.Tensor | None = None  # of a step that is read and not yet chosen
        self._buffers: dict[str, torch.Tensor] = {}  # each [capacity, B, ...]
        self._out = Readout(torch.empty(0))

    def read(self, logits: torch.Tensor, states: torch.Tensor) -> None:
        """Takes raw logits [B, V] and states [B, D]."""
        if not self._buffers:
            self._allocate(logits)
        elif self.steps == self._buffers["readouts"].shape[0]:
            self._grow()
        self._out.values = self._buffers["readouts"][self.steps]
        self._reader.read(logits, states, self._out)
        if self._reader.deepconf:
            self._buffers["top_logits"][self.steps] = top_logit_mean(logits)
        self._logits = logits

    def choose(self, tokens: torch.Tensor) -> None:
        """Takes the sampled ids [B, 1]."""
        logits, self._logits = self._logits, None
        if logits is None:
            raise RuntimeError("A token was chosen with no forward pass that the lens could read.")
        # Finished rows are padded, perhaps with an id that has no logit.
        index = tokens.to(logits.device).clamp(0, logits.shape[1] - 1)
        torch.gather(logits, 1, index, out=self._buffers["token_logits"][self.steps])
        self.steps += 1

    def finish_step(self, done: torch.Tensor) -> None:
        """Takes the stopping criteria's verdict [B] on the tokens just chosen."""
        self._buffers["done"][self.steps - 1].copy_(done, non_blocking=done.is_cpu)

    def latest(self, count: int) -> torch.Tensor:
        """The readouts [count, B, 6 + K] of the last steps chosen, on the device."""
        return self._buffers["readouts"][self.steps - count : self.steps]

    def lengths(self) -> list[int]:
        """How many steps each row took to finish."""
        done = self._buffers["done"][: self.steps].cpu().numpy()
        lengths: list[int] = np.where(done.any(0), done.argmax(0) + 1, self.steps).tolist()
        return lengths

    def rows(self, token_ids: list[list[int]]) -> list[Steps]:
        """The steps of each row's tokens, with the one after them where that was read."""
        read = self.steps + (self._logits is not None)
        host = {name: kept[:read].float().cpu().numpy() for name, kept in self._buffers.items()}
        return [
            Steps(
                token_ids=ids,
                readouts=host["readouts"][: len(ids) + 1, row],
                token_logits=host["token_logits"][: len(ids), row, 0],
                top_logits=host["top_logits"][: len(ids), row] if "top_logits" in host else None,
            )
            for row, ids in enumerate(token_ids)
        ]

    def _allocate(self, logits: torch.Tensor) -> None:
        size, columns = (
            (_FIRST_CAPACITY, len(logits)),
            ALIGNMENT + len(self._reader.rule.space.names),
        )
        self._buffers = {
            "readouts": logits.new_empty(*size, columns, dtype=torch.float32),
            "token_logits": logits.new_empty(*size, 1),
            "done": logits.new_empty(size, dtype=torch.bool),
        }
        if self._reader.deepconf:
            self._buffers["top_logits"] = logits.new_empty(size, dtype=torch.float32)

    def _grow(self) -> None:
        for name, old in self._buffers.items():
            self._buffers[name] = new = old.new_empty(len(old) * 3 // 2, *old.shape[1:])
            new[: len(old)] = old
