"""Ending an answer early once the model has been unsure for a while."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...core.steps import Columns


class StopWhenUncertain:
    """Ends a row when cone x entropy, averaged over its last `window` steps, passes `limit`.

    It also stops a row whose readings are NaN. The trace's `finish_reason` is "aborted".

    Args:
        lens: The `Lens` on the model that generates.
        limit: No number suits every model. Take the 80th percentile of that average's peak, over
            usual answers of yours.
        window: No row is stopped before this many steps.

    Example:
        model.generate(**inputs, stopping_criteria=[StopWhenUncertain(lens, limit)])
    """

    def __init__(self, lens: Any, limit: float, window: int = 32) -> None:
        if math.isnan(limit):
            raise ValueError("limit must be a number, not NaN.")
        if not isinstance(window, int) or window < 1:
            raise ValueError(f"window must be a whole number of steps from 1, not {window!r}.")
        self.lens, self.limit, self.window = lens, limit, window

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        """Which rows to stop now, as bools [B]."""
        recorder = self.lens._recorder_of_this_thread()
        if recorder.steps < self.window:
            return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        latest = recorder.latest(self.window)
        uncertainty = (latest[..., Columns.cone] * latest[..., Columns.entropy]).mean(0)
        return ~(uncertainty <= self.limit).to(input_ids.device)
