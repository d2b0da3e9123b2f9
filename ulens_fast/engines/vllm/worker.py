"""In the worker: one launch for each step's whole batch. It keeps no request's readings."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch

from ...core.flags import overrode
from ...core.reading import Floats
from ...core.steps import Columns, Step, StepReader
from .settings import Settings

_log = logging.getLogger("ulens_fast")


class WorkerSteps:
    """Each step is a `read`, a `judge` for each part that may have been overridden, and `rows`.

    A failure costs the step's answers their scores and nothing else.
    """

    def __init__(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, vocabulary: int
    ) -> None:
        self._reader = StepReader(Columns([settings.space]), settings.backend)
        self._block, self._width = settings.space.block, len(settings.space.basis)
        self._logged: set[type] = set()
        self._count = 0
        self._step: Step | None = None
        self._first: torch.Tensor | None = None  # [B, 1], the model's own choices
        self._forced: list[torch.Tensor] = []
        # A missing back end is refused, and the kernel is compiled and checked, before any request.
        logits, states = (
            torch.zeros(1, n, dtype=dtype, device=device) for n in (vocabulary, self._width)
        )
        self._reader.read(logits, {self._block: states})

    def require_states(self, states: Sequence[torch.Tensor], tokens: int) -> None:
        """Raises unless the model has returned one block's state for each token."""
        if len(states) != 1 or states[0].shape[1:] != (self._width,) or len(states[0]) < tokens:
            raise RuntimeError(
                f"ulens_fast needs one state of width {self._width} for each of {tokens} "
                f"tokens, and the model returned {[tuple(tensor.shape) for tensor in states]}."
            )

    def read(
        self,
        logits: torch.Tensor,
        states: Sequence[torch.Tensor],
        tokens: int,
        places: torch.Tensor,
        may_override: bool,
    ) -> None:
        """Takes raw logits [B, V], which are of `places` [B] among the states of `tokens`."""
        self._count, self._step, self._forced = logits.shape[0], None, []
        try:
            self.require_states(states, tokens)
            # Now, since a grammar will mask the logits in place.
            self._first = logits.argmax(1, keepdim=True) if may_override else None
            self._step = self._reader.read(logits, {self._block: states[0].index_select(0, places)})
        except Exception as error:
            self._give_up(error)

    @property
    def wants_judging(self) -> bool:
        """Whether `read` was told that something may override the model in this step."""
        return self._step is not None and self._first is not None

    def judge(self, processed: torch.Tensor, chosen: torch.Tensor) -> None:
        """Takes the step's next n rows: their scores [n, V], and the chosen tokens [n]."""
        assert self._step is not None and self._first is not None
        try:
            start = sum(map(len, self._forced))
            part = slice(start, start + len(chosen))
            # A draft that was never reached has no token, and its row is dropped.
            tokens = chosen.long().clamp(0, processed.shape[1] - 1)[:, None]
            shortfall = self._step.shortfall(tokens, part)
            self._forced.append(overrode(shortfall, self._first[part], processed, tokens))
        except Exception as error:
            self._give_up(error)

    def rows(self) -> Floats:
        """The step's rows [B, width].

        The copy to the host is only queued. vLLM waits for this stream before it hands the step
        on, and the array may not be read until then.
        """
        step, self._step = self._step, None
        if step is not None:
            try:
                forced = None if self._first is None else torch.cat(self._forced)
                return self._reader.rows(step, None, forced).to("cpu", non_blocking=True).numpy()
            except Exception as error:
                self._give_up(error)
        unread = np.full((self._count, self._reader.columns.width), math.nan, np.float32)
        unread[:, Columns.forced] = 0
        return unread

    def _give_up(self, error: Exception) -> None:
        self._step = None
        if type(error) not in self._logged:
            _log.exception("A step could not be read, so its answers get no score.")
        self._logged.add(type(error))
