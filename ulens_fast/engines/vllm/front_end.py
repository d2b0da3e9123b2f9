"""In the front end: from a finished answer's rows to its `ulens` object and the histogram."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.flags import BAN, BUDGET, bit_of, finish_reason_of
from ...core.identity import Identity, quantization_of, with_cache
from ...core.reader import Columns
from ...core.reporter import Reporter, ServedModel, observe, without_further_calls
from ...core.scorer import Answer, Stored
from ...core.settings import Settings, requested
from ...fitting.stored import served_checkpoint
from .settings import FIRST_CALL_ONLY, causes_of


class FrontEnd:
    """Scores one engine's answers, whose rows have this `width`."""

    def __init__(self, settings: Settings, config: Any, tokenizer: Any) -> None:
        self._config, model = config, config.model_config
        served = ServedModel(
            tokenizer=getattr(tokenizer, "transformers_tokenizer", tokenizer),  # as Mistral's has
            vocabulary=model.get_vocab_size(),
            config=model.hf_text_config,
            dtype=str(model.dtype).removeprefix("torch."),
            sampling_defaults=model.get_diff_sampling_param(),
            reasoning_parser=config.structured_outputs_config.reasoning_parser,
        )
        self._reporter = Reporter(settings, served)
        self._causes, self._source = causes_of(config), (model.model, model.revision)
        self.width = settings.columns.width
        self._observe = functools.partial(observe, model.served_model_name)

    def start(self) -> None:
        """Call it once the weights' files are there. Raises ValueError as `Reporter.start` does."""
        self._reporter.start(*self._checkpoint())
        print(self._reporter.description(), file=sys.stderr)

    def note_call(self, method: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Takes a call that goes to the workers, some of which replace the weights."""
        if method == "reload_weights" and not args and kwargs.get("weights_iterator") is None:
            if path := kwargs.get("weights_path"):  # which a worker keeps for later reloads too
                self._source = path, None
            self._reporter.reload(*self._checkpoint())
        elif method in ("reload_weights", "start_weight_update", "update_weights"):
            self._reporter.lose_weights()

    def _checkpoint(self) -> tuple[Identity, Stored]:
        config, model = self._config, self._config.model_config
        weights = quantization_of(model.hf_config, model.quantization)
        quantization = with_cache(weights, config.cache_config.cache_dtype)
        depth, cache = model.hf_text_config.num_hidden_layers, config.load_config.download_dir
        return served_checkpoint(*self._source, cache, depth, quantization)

    def result(
        self,
        prompt: Sequence[int],
        params: Any,
        token_ids: Sequence[int],
        rows: bytes,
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
        causes = self._causes
        bans = params.logit_bias or params.allowed_token_ids or params.bad_words
        if params.min_tokens and not bans:  # vLLM keeps a least length in its stage of biases
            causes = [BUDGET if cause == BAN else cause for cause in causes]
        trims = not params.include_stop_str_in_output
        answer = Answer(
            prompt=prompt,
            token_ids=token_ids,
            finish_reason=finish_reason_of(reason) or "unknown",
            end_token=reason == "stop" and not isinstance(stop, str),
            at_limit=len(token_ids) == params.max_tokens,
            stop_strings=[stop] if trims and isinstance(stop, str) else (),
            causes=causes,
            trims_stop=trims,
        )
        # vLLM makes requests of one token for its own ends, such as beam search.
        counted = None if params.max_tokens == 1 else self._observe
        record = self._reporter.scorer.columns.unpack(rows)
        if params.trace_decode_token_ids:  # given tokens replace those that were judged
            record = record.copy()
            unwanted = record[:, Columns.token_logit] < record[:, Columns.logit_max]
            record[:, Columns.overrides] = unwanted * bit_of(BAN)
        options = requested(params.extra_args, self._reporter.settings.allow_traces)
        result = self._reporter.result(answer, record, options, adapted, counted)
        if result is not None and FIRST_CALL_ONLY in (params.extra_args or {}):
            return without_further_calls(result)
        return result
