"""In the front end: from a finished answer's rows to its `ulens` object and the histogram."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

from prometheus_client import Histogram

from ...core.finish_reasons import finish_reason_of
from ...core.flags import Padding
from ...core.rule import Answer, Rule
from ...core.served import served
from ...core.thinking import ThinkingFinder
from .settings import Settings, requested

_log = logging.getLogger("ulens_fast")

_BUCKETS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 10)


@functools.cache
def _histogram(*labels: str) -> Any:
    if labels:
        return _histogram().labels(*labels)
    names = ("model_name", "readout_at", "finish_reason")
    return Histogram("ulens_score", "U-lens score of each answer.", names, buckets=_BUCKETS)


class FrontEnd:
    """Scores one engine's answers. It refuses settings under which a marker would be missed."""

    def __init__(self, settings: Settings, config: Any, tokenizer: Any) -> None:
        tokenizer = getattr(tokenizer, "transformers_tokenizer", tokenizer)  # Mistral's wraps one
        model = config.model_config
        thinking = ThinkingFinder(settings.think_end, tokenizer, model.get_vocab_size())
        padding = Padding.of(tokenizer, model.hf_text_config)
        self._rule = Rule(settings.space, thinking, padding, references=settings.references)
        self._policy, self._model_name = settings.policy, model.served_model_name
        parser = config.structured_outputs_config.reasoning_parser
        if thinking.marker is None and parser and settings.think_end == "auto":
            raise ValueError(
                f"The reasoning parser {parser} expects thinking, but the tokenizer shows no "
                'marker. Give "think_end" as text or token ids, or null for no thinking.'
            )
        if settings.think_end is None and self._policy and self._policy.readout_at == "think_end":
            raise ValueError('The policy is for answers that think, and "think_end" is null.')

    def result(
        self,
        prompt: Sequence[int],
        params: Any,
        token_ids: Sequence[int],
        rows: bytearray,
        reason: str,
        stop: int | str | None,
        *,
        adapted: bool,
    ) -> dict[str, Any] | None:
        """The `ulens` object, or None for an answer with no token.

        Args:
            prompt: The request's token ids.
            params: Its `SamplingParams`.
            token_ids: Those generated.
            rows: Their step record.
            reason: vLLM's finish reason.
            stop: The stop string or token that ended the answer, if it was not the usual token.
            adapted: Whether a LoRA adapter generated it.
        """
        if not token_ids:
            return None
        try:
            record = self._rule.columns.unpack(rows)
            if len(record) < len(token_ids):
                raise RuntimeError(f"{len(record)} steps were read for {len(token_ids)} tokens.")
            answer = Answer(
                prompt=prompt,
                token_ids=token_ids,
                finish_reason=finish_reason_of(reason) or "unknown",
                end_token=reason == "stop" and not isinstance(stop, str),
                at_limit=len(token_ids) == params.max_tokens,
                stop_strings=() if params.include_stop_str_in_output else params.stop or (),
                flags=["forced"] * bool(params.trace_decode_token_ids),  # a replay of given tokens
            )
            trace = self._rule.trace(answer, record)
            # vLLM makes requests of one token for its own ends, such as beam search.
            if params.max_tokens != 1 and math.isfinite(score := trace.score):
                _histogram(self._model_name, trace.readout_at, trace.finish_reason).observe(score)
            return served(trace, self._policy, adapted=adapted, **requested(params.extra_args))
        except Exception:  # this runs in the loop that serves every request
            _log.exception("An answer could not be scored.")
            return None
