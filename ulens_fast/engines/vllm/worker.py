"""In the worker: one launch for each step's whole batch. It keeps nothing about any request."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch

from ...core.trace import Floats
from ...ops import fused_readout
from ...ops.result import ALIGNMENT
from .settings import Settings

_log = logging.getLogger("ulens_fast")


class StepReader:
    def __init__(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, vocabulary: int
    ) -> None:
        self._basis, self._backend = settings.space.basis.to(device), settings.backend
        self._logged: set[type] = set()
        # A missing back end is refused, and the kernel is compiled and checked, before any request.
        logits, states = (
            self._basis.new_zeros(1, n, dtype=dtype) for n in (vocabulary, len(self._basis))
        )
        fused_readout(logits, states, self._basis, backend=self._backend)

    def require_states(self, states: Sequence[torch.Tensor], tokens: int) -> None:
        shapes = [tuple(tensor.shape) for tensor in states]
        if [shape[1:] for shape in shapes] != [(len(self._basis),)] or shapes[0][0] < tokens:
            raise RuntimeError(
                f"ulens_fast needs one state of width {len(self._basis)} for each of {tokens} "
                f"tokens, and the model returned {shapes}."
            )

    def read(
        self, logits: torch.Tensor, states: Sequence[torch.Tensor], tokens: int, rows: torch.Tensor
    ) -> Floats:
        """The readouts [B, 6 + K] of raw logits [B, V] and of `rows` [B] of the tokens' states.

        The copy to the host is only queued. vLLM waits for this stream before it hands the step
        on, and the array may not be read until then.
        """
        try:
            self.require_states(states, tokens)
            readout = fused_readout(
                logits, states[0].index_select(0, rows), self._basis, backend=self._backend
            )
            return readout.values.to("cpu", non_blocking=True).numpy()
        except Exception as error:  # the answers are worth more than their scores
            if type(error) not in self._logged:
                _log.exception("A step could not be read, so its answers get no score.")
            self._logged.add(type(error))
            shape = len(logits), ALIGNMENT + self._basis.shape[1]
            return np.full(shape, math.nan, np.float32)
