"""Collecting the steps of one `generate` call without leaving the device."""

from __future__ import annotations

import numpy as np
import torch

from ...core.trace import Floats, Steps
from ...ops import Readout
from ...ops.reference import top_logit_mean
from ...ops.result import ALIGNMENT
from .reader import Reader, States

_STEPS_PER_PAGE = 256


class _Series:
    """A tensor for each step, in pages that are allocated ahead.

    Keeping a small tensor from each step instead would split the free blocks that the logits
    reuse, and the heap would grow.
    """

    def __init__(self) -> None:
        self._pages: list[torch.Tensor] = []
        self._used = _STEPS_PER_PAGE  # of the last page

    def next(self, like: torch.Tensor, *shape: int) -> torch.Tensor:
        """Where the next step goes. It has the dtype and device of `like`."""
        if self._used == _STEPS_PER_PAGE:
            self._pages.append(like.new_empty(_STEPS_PER_PAGE, *shape))
            self._used = 0
        self._used += 1
        return self._pages[-1][self._used - 1]

    def latest(self, count: int | None = None) -> torch.Tensor:
        if count is not None and count <= self._used:
            return self._pages[-1][self._used - count : self._used]
        pages = self._pages if count is None else self._pages[-(count // _STEPS_PER_PAGE + 2) :]
        steps = torch.cat([*pages[:-1], pages[-1][: self._used]])
        return steps if count is None else steps[-count:]

    def on_host(self) -> Floats:
        return self.latest().float().cpu().numpy()


class Recorder:
    """Each step is a `read` of its logits, a `choose` once it is sampled, and a `finish_step`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.steps = 0  # those that have been chosen
        self._logits: torch.Tensor | None = None  # of a step that is read and not yet chosen
        self._out = Readout(torch.empty(0))  # one for all steps, so that they share its scratch
        self._readouts, self._token_logits = _Series(), _Series()
        self._top_logits, self._extra, self._done = _Series(), _Series(), _Series()

    def read(self, logits: torch.Tensor, states: States) -> None:
        """Takes raw logits [B, V]."""
        basis, batch = self._reader.basis_on(logits.device), logits.shape[0]
        self._out.values = self._readouts.next(basis, batch, ALIGNMENT + basis.shape[1])
        self._reader.read(logits, states, self._out)
        if self._reader.deepconf:
            self._top_logits.next(basis, batch).copy_(top_logit_mean(logits))
        if columns := self._reader.extra_columns:
            self._extra.next(basis, batch, columns).copy_(self._reader.read_extra(logits, states))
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
        torch.gather(logits, 1, tokens, out=self._token_logits.next(logits, *tokens.shape))
        self.steps += 1

    def finish_step(self, done: torch.Tensor) -> None:
        """Takes the stopping criteria's verdict [B] on the tokens just chosen."""
        self._done.next(done, *done.shape).copy_(done)

    def latest(self, count: int) -> torch.Tensor:
        """The readouts [count, B, 6 + K] of the last steps read, on the device."""
        return self._readouts.latest(count)

    def latest_extra(self) -> Floats:
        """The further spaces' alignments [B, sum of K] at the last step read."""
        return self._extra.latest(1)[0].cpu().numpy()

    def lengths(self) -> list[int]:
        """How many steps each row took to finish."""
        done = self._done.on_host()
        lengths: list[int] = np.where(done.any(0), done.argmax(0) + 1, self.steps).tolist()
        return lengths

    def rows(self, token_ids: list[list[int]]) -> list[Steps]:
        """The steps of each row's tokens, with the one after them where that was read."""
        readouts, token_logits = self._readouts.on_host(), self._token_logits.on_host()
        top_logits = self._top_logits.on_host() if self._reader.deepconf else None
        extra = self._extra.on_host() if self._reader.extra_columns else None
        return [
            Steps(
                token_ids=ids,
                readouts=readouts[: len(ids) + 1, row],
                token_logits=token_logits[: len(ids), row, 0],
                top_logits=None if top_logits is None else top_logits[: len(ids), row],
                extra=None if extra is None else extra[:, row],
            )
            for row, ids in enumerate(token_ids)
        ]
