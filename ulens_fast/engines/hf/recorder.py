"""Collecting the step record of one `generate` call without leaving the device."""

from __future__ import annotations

import functools
import math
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

    def __init__(self, like: torch.Tensor, *shape: int) -> None:
        """A step has this shape, and the dtype and device of `like`."""
        self._new_page = functools.partial(like.new_empty, _STEPS_PER_PAGE, *shape)
        self._pages: list[torch.Tensor] = []
        self._used = _STEPS_PER_PAGE  # of the last page
        self._address, self._bytes = 0, math.prod(shape) * like.itemsize  # of that page; of a step
        self._places: tuple[torch.Tensor, ...] = ()  # its steps, which are cheaper to cut at once

    def advance(self) -> int:
        """Makes room for a step, and returns its address."""
        if self._used == _STEPS_PER_PAGE:
            self._pages.append(page := self._new_page())
            self._address, self._places, self._used = page.data_ptr(), (), 0
        self._used += 1
        return self._address + (self._used - 1) * self._bytes

    def newest(self) -> torch.Tensor:
        """That step."""
        self._places = self._places or self._pages[-1].unbind()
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
        self._direct: Callable[..., bool] | None = None
        self._several = False
        self._rows: _Series  # from the first step on
        self._done: _Series | None = None

    def read(self, input_ids: torch.Tensor, judge: Judge | None) -> None:
        """Writes the pending step's rows.

        Args:
            input_ids: [B, L], which end with the tokens that were sampled.
            judge: Says what overrode the model, if anything could have.
        """
        if self.pending is None:
            raise RuntimeError("A token was chosen with no forward pass that the lens could read.")
        (logits, states), self.pending = self.pending, None
        if not self.steps:
            self._begin(logits)
        address = self._rows.advance()
        if not (self._direct and self._direct(logits, states, input_ids, address)):
            self._out.values = self._rows.newest()
            self._reader.read(logits.select(1, -1), states, input_ids.select(1, -1), out=self._out)
        if judge is not None:
            rows = self._rows.newest()
            rows[:, Columns.overrides, None] = judge(rows, logits[:, -1], input_ids[:, -1:])
        self.steps += 1

    def _begin(self, logits: torch.Tensor) -> None:
        reader, (batch, _, vocabulary) = self._reader, logits.shape
        self._rows = _Series(reader.prepare(logits.device)[0], batch, reader.columns.width)
        if direct := reader.direct(logits.device):
            self._direct = direct.of_last_steps(batch, vocabulary, reader.blocks).read
        self._several = batch > 1

    def finish_step(self, done: torch.Tensor) -> None:
        """Takes the stopping criteria's verdict [B] on the tokens just chosen."""
        if self._several:  # a single row ends where its sequence does
            self._done = self._done or _Series(done, *done.shape)
            self._done.advance()
            self._done.newest().copy_(done)

    def latest(self, count: int | None = None) -> torch.Tensor:
        """The rows [count, B, width] of the last steps, or of all, on the device."""
        return self._rows.latest(count)

    def lengths(self) -> list[int]:
        """How many steps each row took to finish."""
        if self._done is None:
            return [self.steps]
        done = self._done.latest().cpu().numpy()
        lengths: list[int] = np.where(done.any(0), done.argmax(0) + 1, self.steps).tolist()
        return lengths

    def records(self) -> list[Floats]:
        """Each sequence's record [steps, width], which may run on past its end."""
        return list(self.latest().cpu().numpy().swapaxes(0, 1))
