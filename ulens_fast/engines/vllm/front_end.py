"""In the front end: from a finished answer's rows to its `ulens` object and the histogram."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from prometheus_client import Histogram

from ...core.marker import find_marker
from ...core.policy import why_never_accepted
from ...core.trace import Rule, Steps, Trace, plain_values
from ...ops.result import ALIGNMENT
from .settings import Settings

_log = logging.getLogger("ulens_fast")

_BUCKETS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 10)
_STEP_READINGS = ("entropy", "cone", "alignment", "shares")
# The kernel runs before sampling, so it does not know the chosen token's probability.
_NEED_LOGPROBS = ("msp", "mean_nll")


@functools.cache
def _histogram() -> Histogram:
    labels = ("model_name", "readout_at", "finish_reason")
    return Histogram("ulens_score", "U-lens score of each answer.", labels, buckets=_BUCKETS)


class Scorer:
    def __init__(self, settings: Settings, config: Any, tokenizer: Any) -> None:
        tokenizer = getattr(tokenizer, "transformers_tokenizer", tokenizer)  # Mistral's wraps one
        marker = find_marker(settings.think_end, tokenizer, config.model_config.get_vocab_size())
        self._rule, self._policy = Rule(settings.space, marker, tokenizer), settings.policy()
        self._model_name = config.model_config.served_model_name
        parser = config.structured_outputs_config.reasoning_parser
        if marker is None and parser and settings.think_end == "auto":
            raise ValueError(
                f"The reasoning parser {parser} expects thinking, but the tokenizer shows no "
                'marker. Give "think_end" as text or token ids, or null for no thinking.'
            )
        if marker is None and self._policy is not None and self._policy.readout_at == "think_end":
            raise ValueError(
                f"The policy in {settings.policy_file} is for answers that think, and no marker "
                'is set. Give "think_end".'
            )

    def result(
        self,
        token_ids: Sequence[int],
        rows: bytearray,
        reason: str,
        *,
        steps: bool,
        adapted: bool,
        counted: bool,
    ) -> dict[str, Any] | None:
        """None for an answer with no token. `adapted` says that a LoRA adapter generated it.

        Only a `counted` answer enters the histogram: vLLM makes requests of one token for its own
        ends, such as beam search.
        """
        if not token_ids:
            return None
        try:
            trace = self._trace(token_ids, rows, reason)
            result = trace.summary()
            for name in _NEED_LOGPROBS:
                del result["baselines"][name]
            result["shares"] = result["readout_shares"]
            if self._policy is not None:
                result |= self._decide(trace, adapted)
            if steps:
                result["steps"] = plain_values(
                    {name: getattr(trace, name) for name in _STEP_READINGS}
                )
            if counted and math.isfinite(score := trace.score):
                labels = self._model_name, trace.readout_at, trace.finish_reason
                _histogram().labels(*labels).observe(score)
            return result
        except Exception:  # this runs in the loop that serves every request
            _log.exception("An answer could not be scored.")
            return None

    def _trace(self, token_ids: Sequence[int], rows: bytearray, reason: str) -> Trace:
        columns = ALIGNMENT + len(self._rule.space.names)
        readouts = np.frombuffer(rows, np.float32).reshape(-1, columns)
        if len(readouts) < len(token_ids):
            raise RuntimeError(f"{len(readouts)} steps were read for {len(token_ids)} tokens.")
        unknown = np.full(len(token_ids), np.nan, np.float32)
        steps = Steps(token_ids, readouts[: len(token_ids) + 1], unknown)
        return self._rule.trace(steps, reason if reason in ("stop", "length") else "aborted")

    def _decide(self, trace: Trace, adapted: bool) -> dict[str, Any]:
        policy = self._policy
        assert policy is not None
        why = why_never_accepted(trace)
        if why is None and policy.readout_at not in (None, trace.readout_at):
            why = "other rule"
        if why is None and adapted:
            why = "adapter"
        chance = policy.probability(trace.score) if why is None else None
        if why is None and not policy.accepts(trace):
            why = "above threshold"
        decision = "accept" if why is None else "defer"
        return {"decision": decision, "defer_reason": why, "error_probability": chance}
