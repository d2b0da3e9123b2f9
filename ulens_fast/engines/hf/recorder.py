"""Collecting the steps of one `generate` call without leaving the device."""

from __future__ import annotations

import numpy as np
import torch

from ...ops import Readout
from ...ops.reference import top_logit_mean
from ...trace import Floats, Steps
from .reader import Reader

_STEPS_PER_PAGE = 128


class _Series:
    """A tensor for each step. They are packed into pages, so that most steps cost no copy."""

    def __init__(self) -> None:
        self._pages: list[torch.Tensor] = []
        self._loose: list[torch.Tensor] = []

    def append(self, step: torch.Tensor) -> None:
        if len(self._loose) == _STEPS_PER_PAGE:
            self._pages.append(torch.stack(self._loose))
            self._loose = []
        self._loose.append(step)

    def latest(self, count: int) -> torch.Tensor:
        if count <= len(self._loose):
            return torch.stack(self._loose[-count:])
        pages = self._pages[-(count // _STEPS_PER_PAGE + 1) :]
        return torch.cat([*pages, torch.stack(self._loose)])[-count:]

    def on_host(self) -> Floats:
        return torch.cat([*self._pages, torch.stack(self._loose)]).float().cpu().numpy()


class Recorder:
    """Each step is a `read` of its logits, a `choose` once it is sampled, and a `finish_step`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.steps = 0  # those that have been chosen
        self._logits: torch.Tensor | None = None  # of a step that is read and not yet chosen
        self._out: Readout | None = None
        self._readouts, self._token_logits = _Series(), _Series()
        self._top_logits, self._done = _Series(), _Series()

    def read(self, logits: torch.Tensor, states: torch.Tensor) -> None:
        """Takes raw logits [B, V] and states [B, D]."""
        if self._out is not None:  # only its scratch memory is used again
            self._out.values = torch.empty_like(self._out.values)
        self._out = self._reader.read(logits, states, self._out)
        self._readouts.append(self._out.values)
        if self._reader.deepconf:
            self._top_logits.append(top_logit_mean(logits))
        self._logits = logits

    def choose(self, tokens: torch.Tensor, padding: int) -> None:
        """Takes the sampled ids [B, 1], which are `padding` for rows that have finished."""
        logits, self._logits = self._logits, None
        if logits is None:
            raise RuntimeError("A token was chosen with no forward pass that the lens could read.")
        if not 0 <= padding < logits.shape[1]:
            tokens = tokens.clamp(0, logits.shape[1] - 1)
        if tokens.device != logits.device:
            tokens = tokens.to(logits.device, non_blocking=tokens.is_cpu)
        self._token_logits.append(logits.gather(1, tokens))
        self.steps += 1

    def finish_step(self, done: torch.Tensor) -> None:
        """Takes the stopping criteria's verdict [B] on the tokens just chosen."""
        self._done.append(done)

    def latest(self, count: int) -> torch.Tensor:
        """The readouts [count, B, 6 + K] of the last steps read, on the device."""
        return self._readouts.latest(count)

    def lengths(self) -> list[int]:
        """How many steps each row took to finish."""
        done = self._done.on_host()
        lengths: list[int] = np.where(done.any(0), done.argmax(0) + 1, self.steps).tolist()
        return lengths

    def rows(self, token_ids: list[list[int]]) -> list[Steps]:
        """The steps of each row's tokens, with the one after them where that was read."""
        readouts, token_logits = self._readouts.on_host(), self._token_logits.on_host()
        top_logits = self._top_logits.on_host() if self._reader.deepconf else None
        return [
            Steps(
                token_ids=ids,
                readouts=readouts[: len(ids) + 1, row],
                token_logits=token_logits[: len(ids), row, 0],
                top_logits=None if top_logits is None else top_logits[: len(ids), row],
            )
            for row, ids in enumerate(token_ids)
        ]
