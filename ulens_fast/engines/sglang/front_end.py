"""In the tokenizer manager: from an ended answer to its `ulens` object, and on to its choice."""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import os
import sys
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from ...core.choices import Results
from ...core.flags import finish_reason_of
from ...core.identity import Identity, quantization_of, with_cache
from ...core.reporter import Reporter, ServedModel, observe
from ...core.scorer import Answer, Stored
from ...core.settings import Settings, requested
from ...fitting.stored import served_checkpoint
from .worker import Ended

KEY = "ulens"


class FrontEnd:
    """Scores the answers that pass through one tokenizer manager."""

    def __init__(self, settings: Settings, manager: Any) -> None:
        self._manager, config = manager, manager.model_config
        served = ServedModel(
            tokenizer=manager.tokenizer,
            vocabulary=config.vocab_size,
            config=config.hf_text_config,
            dtype=str(config.dtype).removeprefix("torch."),
            sampling_defaults=config.get_default_sampling_params(),
            reasoning_parser=manager.config_value("reasoning_parser"),
        )
        self._reporter = Reporter(settings, served)
        self._observe = functools.partial(observe, manager.served_model_name)
        self._started = False
        if os.path.isdir(config.model_path):  # so that a refusal need not wait for the engine
            self.start()

    def start(self) -> None:
        """Call it once the weights' files are there. Raises ValueError as `Reporter.start` does."""
        if not self._started:
            self._reporter.start(*self._checkpoint())
            self._started = True
            print(self._reporter.description(), file=sys.stderr)

    def note_reload(self) -> None:
        """The running server has loaded a checkpoint."""
        self._reporter.reload(*self._checkpoint())

    def note_update(self) -> None:
        """The running server is sent weights that no file holds."""
        self._reporter.lose_weights()

    def score(self, message: Any, ended: Sequence[Ended | None]) -> None:
        """Leaves each ended answer's `ulens` object in its finish reason, for `watch` to take.

        A stream of one answer has it put among its `ulens_results` instead.
        SGLang's own way into `meta_info` would cost a call for each request of the message.
        """
        for place in itertools.compress(itertools.count(), message.finished_reasons):
            reason, one = message.finished_reasons[place], ended[place]
            if state := self._manager.rid_to_state.get(message.rids[place]):
                result = one and self._result(state.obj, reason, one)
                if (results := getattr(state.obj, "ulens_results", None)) is None:
                    reason[KEY] = result
                else:
                    results[0] = result

    def _result(self, request: Any, reason: Any, ended: Ended) -> dict[str, Any] | None:
        prompt, tokens, rows, limit, trims, causes = ended
        ids, matched = array.array("q", tokens), reason.get("matched")
        answer = Answer(
            prompt=array.array("q", prompt),
            token_ids=ids,
            finish_reason=finish_reason_of(reason["type"]) or "unknown",
            end_token=isinstance(matched, int),
            at_limit=len(ids) == limit,
            # SGLang looks for a pattern in the text as it does for a string.
            stop_strings=[matched] if trims and isinstance(matched, str) else (),
            causes=causes,
            trims_stop=trims,
        )
        counted = self._observe if self._manager.enable_metrics and request.log_metrics else None
        options = requested(
            request.sampling_params.get("custom_params"), self._reporter.settings.allow_traces
        )
        record = self._reporter.scorer.columns.unpack(rows)
        return self._reporter.result(answer, record, options, bool(request.lora_path), counted)

    def _checkpoint(self) -> tuple[Identity, Stored]:
        config, value = self._manager.model_config, self._manager.config_value
        weights = quantization_of(config.hf_config, config.quantization)
        quantization = with_cache(weights, value("kv_cache_dtype"))
        source = value("model_path"), value("revision"), value("download_dir")
        return served_checkpoint(*source, config.hf_text_config.num_hidden_layers, quantization)


def is_one_stream(request: Any) -> bool:
    """Whether a `GenerateReqInput` streams a single answer to a single prompt."""
    params, ids = request.sampling_params, request.input_ids
    one_prompt = isinstance(request.text, str) or (bool(ids) and isinstance(ids[0], int))
    return bool(request.stream) and one_prompt and isinstance(params, dict) and params.get("n") == 1


def require_options(request: Any, allow_traces: bool) -> None:
    """Raises ValueError for a `GenerateReqInput` that asks for what cannot be given."""
    every = request.sampling_params
    for params in every if isinstance(every, list) else [every]:
        requested(params.get("custom_params") if isinstance(params, dict) else None, allow_traces)
    wanted = request.return_hidden_states
    if any(wanted) if isinstance(wanted, list) else wanted:
        raise ValueError(
            "This server returns no hidden states, since ulens_fast takes that output."
        )


async def watch(outputs: AsyncGenerator[Any, None], results: Results) -> AsyncGenerator[Any, None]:
    """Passes a request's outputs through. Each result goes to `meta_info`, and `results`."""
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            if type(output) is list:
                results.update(enumerate(_moved(one["meta_info"]) for one in output))
            elif output["meta_info"].get("finish_reason"):
                results[output.get("index", 0)] = _moved(output["meta_info"])
            yield output


def _moved(about: dict[str, Any]) -> Any:
    about[KEY] = (about.get("finish_reason") or {}).pop(KEY, None)
    return about[KEY]
