"""In the worker: one launch for each step's whole batch. It keeps nothing about any request."""

from __future__ import annotations

import logging
import math

import torch

from ...ops import fused_readout
from ...ops.result import ALIGNMENT
from ...trace import Floats
from .settings import Settings

_log = logging.getLogger("ulens_fast")


class StepReader:
    def __init__(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, vocabulary: int
    ) -> None:
        self._basis, self._backend = settings.space.basis.to(device), settings.backend
        self._failed = False
        # A missing back end is refused, and the kernel is compiled and checked, before any request.
        logits, states = (
            self._basis.new_zeros(1, n, dtype=dtype) for n in (vocabulary, len(self._basis))
        )
        fused_readout(logits, states, self._basis, backend=self._backend)

    def read(self, logits: torch.Tensor, states: torch.Tensor | None, rows: torch.Tensor) -> Floats:
        """The readouts [B, 6 + K] of raw logits [B, V] and of `rows` [B] of `states` [tokens, D].

        The copy to the host is only queued. vLLM waits for this stream before it hands the step
        on, and the array may not be read until then.
        """
        try:
            if states is None:
                raise RuntimeError("The model returned no state for each token of this step.")
            readout = fused_readout(
                logits, states.index_select(0, rows), self._basis, backend=self._backend
            )
            return readout.values.to("cpu", non_blocking=True).numpy()
        except (
            RuntimeError,
            ValueError,
            TypeError,
        ):  # the answers are worth more than their scores
            if not self._failed:
                _log.exception(
                    "A step could not be read. Answers that hold such a step get no score."
                )
            self._failed = True
            shape = len(logits), ALIGNMENT + self._basis.shape[1]
            return torch.full(shape, math.nan, dtype=torch.float32, device="cpu").numpy()
