"""Ending an answer early once the model has been unsure for a while."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from ...ops.result import CONE, ENTROPY

if TYPE_CHECKING:
    from .lens import Lens


class StopWhenUncertain:
    """Ends a row when cone x entropy, averaged over its last `window` steps, passes `limit`.

    Pass it in `generate(..., stopping_criteria=[...])`. It never stops a row before `window`
    steps, and stops one whose readings are NaN. The trace's `finish_reason` is "aborted".
    """

    def __init__(self, lens: Lens, limit: float, window: int = 32) -> None:
        if math.isnan(limit):
            raise ValueError("limit must be a number, not NaN.")
        if not isinstance(window, int) or window < 1:
            raise ValueError(f"window must be a whole number of steps from 1, not {window!r}.")
        self.lens, self.limit, self.window = lens, limit, window

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        recorder = self.lens._recorder_of_this_thread()
        if recorder.steps < self.window:
            return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        latest = recorder.latest(self.window)
        uncertainty = (latest[..., CONE] * latest[..., ENTROPY]).mean(0)
        return ~(uncertainty <= self.limit).to(input_ids.device)
