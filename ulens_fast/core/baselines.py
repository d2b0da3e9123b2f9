"""The rival scores that the same pass gives. For each, higher means more likely wrong."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .reading import Floats


class Baseline(NamedTuple):
    """A score over the whole answer: `value` of the `Trace` attribute named by `reads`."""

    title: str
    reads: str
    value: Callable[[Any], float]


def mean(values: Floats) -> float:
    """Summed in float64."""
    return float(np.add.reduce(values, dtype=np.float64)) / len(values)


BASELINES = {
    "length": Baseline("length", "token_ids", lambda ids: float(len(ids))),
    "thinking_length": Baseline("thinking length", "thinking_steps", float),
    "msp": Baseline("MSP", "logprob", lambda logprob: -math.exp(logprob[0])),
    "predictive_entropy": Baseline("predictive entropy", "entropy", mean),
    "max_entropy": Baseline("max entropy", "entropy", lambda entropy: float(entropy.max())),
    "mean_nll": Baseline("mean NLL", "logprob", lambda logprob: -mean(logprob)),
    "self_certainty": Baseline("Self-Certainty", "self_certainty", mean),
    "deepconf": Baseline("DeepConf", "top_logprob", mean),
}
