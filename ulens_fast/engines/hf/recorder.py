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

    def on_host(self) -> Floats:
        return self.latest().float().cpu().numpy()


class Recorder:
    """Each step is a `read` of its logits, a `choose` once it is sampled, and a `finish_step`."""

    def __init__(self, reader: StepReader) -> None:
        self._reader = reader
        self.steps = 0  # those that have been chosen
        self._pending: Step | None = None  # read, and not yet chosen
        self._out: Readout | None = None  # one for all steps, so that they share its scratch
        self._rows, self._done = _Series(), _Series()

    def read(self, logits: torch.Tensor, states: States) -> None:
        """Takes raw logits [B, V], and the states that produced them."""
        self._pending = self._reader.read(logits, states, self._out)
        self._out = self._pending.readout

    def choose(self, tokens: torch.Tensor | None, padding: int, judge: Judge | None = None) -> None:
        """Records the step that was read last.

        Args:
            tokens: The sampled ids [B, 1], or None for a step that only reads the last token.
            padding: The id that stands there for rows that have finished.
            judge: Says where decoding overrode the model, if anything could have.
        """
        step, self._pending = self._pending, None
        if step is None:
            raise RuntimeError("A token was chosen with no forward pass that the lens could read.")
        forced, (count, vocabulary) = None, step.logits.shape
        if tokens is not None:
            if not 0 <= padding < vocabulary:
                tokens = tokens.clamp(0, vocabulary - 1)
            if tokens.device != step.logits.device:
                tokens = tokens.to(step.logits.device, non_blocking=tokens.is_cpu)
            forced = None if judge is None else judge(step, tokens)
            self.steps += 1
        out = self._rows.next(step.readout.values, count, self._reader.columns.width)
        self._reader.rows(step, tokens, forced, out)

    def finish_step(self, done: torch.Tensor) -> None:
        """Takes the stopping criteria's verdict [B] on the tokens just chosen."""
        self._done.next(done, *done.shape).copy_(done)

    def latest(self, count: int) -> torch.Tensor:
        """The rows [count, B, width] of the last steps, on the device."""
        return self._rows.latest(count)

    def lengths(self) -> list[int]:
        """How many steps each row took to finish."""
        done = self._done.on_host()
        lengths: list[int] = np.where(done.any(0), done.argmax(0) + 1, self.steps).tolist()
        return lengths

    def records(self) -> list[Floats]:
        """Each sequence's record [steps, width], which may run on past its end."""
        return list(self._rows.on_host().swapaxes(0, 1))
