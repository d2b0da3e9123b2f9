"""Collecting the step record of one `generate` call without leaving the device."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ...core.reading import Floats
from ...core.steps import Columns, States, StepReader
from ...ops import Readout

# Of a step's rows, its raw logits and its tokens [B, 1].
Judge = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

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


class Recorder:
    """A step is `pending`, is `read` once it has been sampled, and ends with `finish_step`.

    Attributes:
        pending: The model's logits [B, T, V] and the states behind the last of them. `generate`
            gives its processors a copy, so they stay raw.
        steps: How many have been read.
    """

    def __init__(self, reader: StepReader) -> None:
        self._reader = reader
        self.steps = 0
        self.pending: tuple[torch.Tensor, States] | None = None
        self._out = Readout(torch.empty(0))  # one for all steps, so that they share its scratch
        self._rows, self._done = _Series(), _Series()

    def read(self, input_ids: torch.Tensor, judge: Judge | None) -> None:
        """Writes the pending step's rows.

        Args:
            input_ids: [B, L], which end with the tokens that were sampled.
            judge: Says where decoding overrode the model, if anything could have.
        """
        if self.pending is None:
            raise RuntimeError("A token was chosen with no forward pass that the lens could read.")
        (logits, states), self.pending, reader = self.pending, None, self._reader
        basis = reader.prepare(logits.device)[0]
        self._out.values = rows = self._rows.next(basis, logits.shape[0], reader.columns.width)
        reader.read(logits.select(1, -1), states, input_ids.select(1, -1), out=self._out)
        if judge is not None:
            rows[:, Columns.forced, None] = judge(rows, logits[:, -1], input_ids[:, -1:])
        self.steps += 1

    def finish_step(self, done: torch.Tensor) -> None:
        """Takes the stopping criteria's verdict [B] on the tokens just chosen."""
        self._done.next(done, *done.shape).copy_(done)

    def latest(self, count: int | None = None) -> torch.Tensor:
        """The rows [count, B, width] of the last steps, or of all, on the device."""
        return self._rows.latest(count)

    def lengths(self) -> list[int]:
        """How many steps each row took to finish."""
        done = self._done.latest().cpu().numpy()
        lengths: list[int] = np.where(done.any(0), done.argmax(0) + 1, self.steps).tolist()
        return lengths

    def records(self) -> list[Floats]:
        """Each sequence's record [steps, width], which may run on past its end."""
        return list(self.latest().cpu().numpy().swapaxes(0, 1))
