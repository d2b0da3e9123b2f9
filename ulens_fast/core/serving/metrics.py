"""The Prometheus histogram of scores, and the counter of answers."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

_BUCKETS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 10)


def observe(model_name: str, ulens: Mapping[str, Any] | None) -> None:
    """Counts one answer by its `ulens` object, which is None if it could not be scored."""
    if ulens is None:
        _answers(model_name, "none", "none", "error").inc()
        return
    scored = isinstance(score := ulens["score"], float) and math.isfinite(score)
    if scored:
        _scores(model_name, ulens["readout_at"], ulens["finish_reason"]).observe(score)
    flags = ",".join(ulens["flags"]) or "none"
    _answers(
        model_name, ulens.get("decision", "none"), flags, "none" if scored else "no_score"
    ).inc()


@functools.cache
def _scores(*labels: str) -> Any:
    return _families()[0].labels(*labels)


@functools.cache
def _answers(*labels: str) -> Any:
    return _families()[1].labels(*labels)


@functools.cache
def _families() -> tuple[Any, Any]:
    # Not before: the import fixes where values are kept, which the server sets as it starts.
    from prometheus_client import Counter, Histogram

    of_scores = ("model_name", "readout_at", "finish_reason")
    of_answers = ("model_name", "decision", "flags", "failure")
    return (
        Histogram("ulens_score", "U-lens score of each answer.", of_scores, buckets=_BUCKETS),
        Counter("ulens_answers", "Answers, by decision, flags and failure.", of_answers),
    )
