"""The Prometheus histogram of scores."""

from __future__ import annotations

import functools
import math
from typing import Any

from ..trace import Trace

_BUCKETS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 10)


def observe(model_name: str, trace: Trace) -> None:
    """Counts an answer's score, if it has one."""
    if math.isfinite(score := trace.score):
        _histogram(model_name, trace.readout_at, trace.finish_reason).observe(score)


@functools.cache
def _histogram(*labels: str) -> Any:
    if labels:
        return _histogram().labels(*labels)
    # Not before: the import fixes where values are kept, which the server sets as it starts.
    from prometheus_client import Histogram

    names = ("model_name", "readout_at", "finish_reason")
    return Histogram("ulens_score", "U-lens score of each answer.", names, buckets=_BUCKETS)
