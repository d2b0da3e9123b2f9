"""The `ulens` object that a server puts on each of its answers."""

from __future__ import annotations

import math
from typing import Any

from ..files.formats import plain_values
from .baselines import BASELINES
from .policy import Decision, Policy
from .reading import UNKNOWN
from .spans import plain_spans
from .trace import Trace

_STEP_READINGS = ("entropy", "cone", "alignment", "shares")
_NEED_LOGPROB = [name for name, baseline in BASELINES.items() if baseline.reads == "logprob"]


def served(
    trace: Trace,
    policy: Policy | None,
    *,
    steps: bool = False,
    spans: str | None = None,
    adapted: bool = False,
) -> dict[str, Any]:
    """The trace's summary as plain JSON values, with the decision if there is a policy.

    Args:
        trace: The answer.
        policy: The server's, if it has one.
        steps: Whether to add the readings of every step.
        spans: The form of spans to add, if any.
        adapted: Whether an adapter gave the answer, so that no policy or reference is for it.
    """
    result = trace.summary()
    result["shares"] = result["readout_shares"]
    if adapted:
        result |= UNKNOWN._asdict()
    if math.isnan(trace.logprob[0]):  # the engine does not give the chosen tokens' logits
        for name in _NEED_LOGPROB:
            del result["baselines"][name]
    if policy is not None:
        decision = policy.decide(trace)
        if adapted and decision.reason in (None, "above threshold"):
            decision = Decision(False, "adapter", None)
        result["decision"] = "accept" if decision.accept else "defer"
        result["defer_reason"] = decision.reason
        result["error_probability"] = decision.error_probability
    if steps:
        result["steps"] = plain_values({name: getattr(trace, name) for name in _STEP_READINGS})
    return result | plain_spans(trace, spans)
