"""In the front end: from a finished answer's rows to its `ulens` object and the histogram."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ...core.finish_reasons import finish_reason_of
from ...core.overrides import BAN, bit_of
from ...core.quantization import quantization_of
from ...core.rule import Answer
from ...core.serving.metrics import observe
from ...core.serving.scorer import Scorer, ServedModel
from ...core.serving.settings import Settings, requested
from ...core.steps import Columns
from ...fitting.references import references_by_name
from ...models.checkpoints import checkpoint_fingerprint
from .settings import causes_of


class FrontEnd:
    """Scores one engine's answers, whose rows have this `width`."""

    def __init__(self, settings: Settings, config: Any, tokenizer: Any) -> None:
        self._config, model = config, config.model_config
        self._identity: dict[str, Any] = {}
        quantization = quantization_of(model.hf_config, model.quantization)
        served = ServedModel(
            tokenizer=getattr(
                tokenizer, "transformers_tokenizer", tokenizer
            ),  # Mistral's wraps one
            vocabulary=model.get_vocab_size(),
            config=model.hf_text_config,
            quantization=quantization,
            references=functools.partial(references_by_name, model.model, quantization),
            identity=self._identity.copy,
            reasoning_parser=config.structured_outputs_config.reasoning_parser,
        )
        self._scorer = Scorer(settings, served)
        self._causes = causes_of(config)
        self.width = settings.columns.width
        self._observe = functools.partial(observe, model.served_model_name)

    def note_weights(self) -> None:
        """Call it once the engine has started, by when their files have been downloaded."""
        model, cache = self._config.model_config, self._config.load_config.download_dir
        self._identity["weights"] = checkpoint_fingerprint(model.model, model.revision, cache)
        self._identity["weights_dtype"] = str(model.dtype).removeprefix("torch.")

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
        answer = Answer(
            prompt=prompt,
            token_ids=token_ids,
            finish_reason=finish_reason_of(reason) or "unknown",
            end_token=reason == "stop" and not isinstance(stop, str),
            at_limit=len(token_ids) == params.max_tokens,
            stop_strings=() if params.include_stop_str_in_output else params.stop or (),
            causes=self._causes,
        )
        # vLLM makes requests of one token for its own ends, such as beam search.
        counted = None if params.max_tokens == 1 else self._observe
        record = self._scorer.rule.columns.unpack(rows)
        if params.trace_decode_token_ids:  # given tokens replace those that were judged
            record = record.copy()
            unwanted = record[:, Columns.token_logit] < record[:, Columns.logit_max]
            record[:, Columns.overrides] = unwanted * bit_of(BAN)
        return self._scorer.result(answer, record, requested(params.extra_args), adapted, counted)
