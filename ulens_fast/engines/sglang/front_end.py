"""In the tokenizer manager: from an ended answer to its `ulens` object, and on to its choice."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import AsyncGenerator
from typing import Any

from ...core.quantization import quantization_of
from ...core.serving.choices import Results
from ...core.serving.metrics import observe
from ...core.serving.scorer import Scorer, ServedModel
from ...core.serving.settings import Settings, requested
from ...fitting.references import references_by_name
from ...models.checkpoints import checkpoint_fingerprint
from .worker import Ended


class FrontEnd:
    """Scores the answers that pass through one tokenizer manager."""

    def __init__(self, settings: Settings, manager: Any) -> None:
        self._manager, config = manager, manager.model_config
        quantization = quantization_of(config.hf_config, config.quantization)
        served = ServedModel(
            tokenizer=manager.tokenizer,
            vocabulary=config.vocab_size,
            config=config.hf_text_config,
            quantization=quantization,
            references=functools.partial(references_by_name, config.model_path, quantization),
            identity=self._identity,
            reasoning_parser=manager.config_value("reasoning_parser"),
        )
        self._scorer = Scorer(settings, served)
        self._observe = functools.partial(observe, manager.served_model_name)
        self._fingerprint = functools.lru_cache(maxsize=1)(self._read_fingerprint)

    def result(self, request: Any, ended: Ended) -> dict[str, Any] | None:
        """The `ulens` object for a `GenerateReqInput` of one prompt."""
        self._identity()  # at the first answer: the files are there, and have not been replaced yet
        answer = dataclasses.replace(
            ended.answer, prompt=list(ended.answer.prompt), token_ids=list(ended.answer.token_ids)
        )
        counted = self._observe if self._manager.enable_metrics and request.log_metrics else None
        options = requested(request.sampling_params.get("custom_params"))
        record = self._scorer.rule.columns.unpack(ended.rows)
        return self._scorer.result(answer, record, options, bool(request.lora_path), counted)

    def _identity(self) -> dict[str, Any]:
        value = self._manager.config_value  # both change when weights are replaced in a live server
        path, version = value("model_path"), value("weight_version")
        return {
            "weights": self._fingerprint(path, version),
            "weight_version": version,
            "weights_dtype": str(self._manager.model_config.dtype).removeprefix("torch."),
        }

    def _read_fingerprint(self, path: str, version: str) -> str | None:
        value = self._manager.config_value
        return checkpoint_fingerprint(path, value("revision"), value("download_dir"))


def require_options(request: Any) -> None:
    """Raises ValueError for a `GenerateReqInput` that asks for what cannot be given."""
    every = request.sampling_params
    for params in every if isinstance(every, list) else [every]:
        requested(params.get("custom_params") if isinstance(params, dict) else None)
    wanted = request.return_hidden_states
    if any(wanted) if isinstance(wanted, list) else wanted:
        raise ValueError(
            "This server returns no hidden states, since ulens_fast takes that output."
        )


async def watch(outputs: AsyncGenerator[Any, None], results: Results) -> AsyncGenerator[Any, None]:
    """Passes a request's outputs through, and notes the result of each that has ended."""
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            if type(output) is list:
                results |= {i: one["meta_info"].get("ulens") for i, one in enumerate(output)}
            elif (about := output["meta_info"])["finish_reason"]:
                results[output.get("index", 0)] = about.get("ulens")
            yield output
