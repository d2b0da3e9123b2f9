"""Collecting the step record of one `generate` call without leaving the device."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ...core.reading import Floats
from ...core.steps import States, Step, StepReader
from ...ops import Readout

Judge = Callable[[Step, torch.Tensor], torch.Tensor]  # of a step and its tokens [B, 1]

_STEPS_PER_PAGE = 64


class _Series:
    """A tensor for each step, in pages that are allocated ahead.

    Keeping a small tensor from each step instead would split the free blocks that the logits
    reuse, and the heap would grow.
    """

    def __init__(self) -> None:
        self._pages: list[torch.Tensor] = []
        self._used = _STEPS_PER_PAGE  # of the last page
        self._places: tuple[torch.Tensor, ...] = ()  # its steps, which are cheaper to cut at once

    def __bool__(self) -> bool:
        return bool(self._pages)

    def next(self, like: torch.Tensor, *shape: int) -> torch.Tensor:
        """Where the next step goes. It has the dtype and device of `like`."""
        if self._used == _STEPS_PER_PAGE:
            self._pages.append(like.new_empty(_STEPS_PER_PAGE, *shape))
            self._places, self._used = self._pages[-1].unbind(), 0
        self._used += 1
        return self._places[self._used - 1]

    def latest(self, count: int | None = None) -> torch.Tensor:
        if count is not None and count <= self._used:
            return self._pages[-1][self._used - count : self._used]
        pages = self._pages if count is None else self._pages[-(count // _STEPS_PER_PAGE + 2) :]
        steps = torch.cat([*pages[:-1], pages[-1][: self._used]])
        return steps if count is None else steps[-count:]


class Recorder:
    """Each step is a `read` of its logits, a `choose` once it is sampled, and a `finish_step`."""

    def __init__(self, reader: StepReader) -> None:
        self._reader = reader
        self.steps = 0  # those that have been chosen
        self._pending: Step | None = None  # read, and not yet chosen
        self._out = Readout(torch.empty(0))  # one for all steps, so that they share its scratch
        # The kernel and the gather write straight into these, and rows are joined only on demand.
        self._readouts, self._further, self._token_logits = _Series(), _Series(), _Series()
        self._forced, self._done = _Series(), _Series()

    def read(self, logits: torch.Tensor, states: States) -> None:
        """Takes raw logits [B, V], and the states that produced them."""
        basis = self._reader.prepare(logits.device)[0]
        width = self._reader.columns.alignment.stop
        self._out.values = self._readouts.next(basis, logits.shape[0], width)
        self._pending = step = self._reader.read(logits, states, self._out)
        if step.further:
            further = torch.cat(step.further, 1)
            self._further.next(further, *further.shape).copy_(further)

    def choose(self, tokens: torch.Tensor, padding: int, judge: Judge | None) -> None:
        """Completes the step that was read last.

        Args:
            tokens: The sampled ids [B, 1].
            padding: The id that stands there for rows that have finished.
            judge: Says where decoding overrode the model, if anything could have.
        """
        step, self._pending = self._pending, None
        if step is None:
            raise RuntimeError("A token was chosen with no forward pass that the lens could read.")
        logits = step.logits
        if not 0 <= padding < logits.shape[1]:
            tokens = tokens.clamp(0, logits.shape[1] - 1)
        if tokens.device != logits.device:
            tokens = tokens.to(logits.device, non_blocking=tokens.is_cpu)
        torch.gather(logits, 1, tokens, out=self._token_logits.next(logits, *tokens.shape))
        if judge is not None:
            forced = judge(step, tokens)
            self._forced.next(forced, *forced.shape).copy_(forced)
        self.steps += 1

    def finish_step(self, done: torch.Tensor) -> None:
        """Takes the stopping criteria's verdict [B] on the tokens just chosen."""
        self._done.next(done, *done.shape).copy_(done)

    def latest(self, count: int | None = None) -> torch.Tensor:
        """The rows [count, B, width] of the last steps, or of all, on the device."""
        kept = (self._readouts, self._further, self._token_logits, self._forced)
        *read, token_logits, forced = (s.latest(count).flatten(0, 1) if s else None for s in kept)
        rows = self._reader.join([part for part in read if part is not None], token_logits, forced)
        return rows.view(-1, len(self._out.values), rows.shape[1])

    def lengths(self) -> list[int]:
        """How many steps each row took to finish."""
        done = self._done.latest().cpu().numpy()
        lengths: list[int] = np.where(done.any(0), done.argmax(0) + 1, self.steps).tolist()
        return lengths

    def records(self) -> list[Floats]:
        """Each sequence's record [steps, width], which may run on past its end."""
        return list(self.latest().cpu().numpy().swapaxes(0, 1))
