"""In the tokenizer manager: from an ended answer to its `ulens` object, and on to its choice."""

from __future__ import annotations

import array
import contextlib
import functools
import math
import os
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...core.choices import FilledResponse, Results
from ...core.flags import BAN, finish_reason_of
from ...core.identity import Identity, quantization_of, with_cache
from ...core.reporter import Reporter, Result, ServedModel, observe
from ...core.scorer import Answer, Stored
from ...core.settings import Settings, ours_in, requested
from ...fitting.checkpoint import served_checkpoint
from ..parts import Proceed
from .worker import KEY, Ended

if TYPE_CHECKING:
    from sglang.srt.entrypoints.openai.serving_base import OpenAIServingBase, OpenAIServingRequest
    from sglang.srt.managers.io_struct import AbortReq, GenerateReqInput
    from sglang.srt.managers.tokenizer_manager import ReqState, TokenizerManager
    from starlette.requests import Request

Awaited = Callable[[], Awaitable[object]]
Outputs = AsyncGenerator[Any, None]  # each is a dict, or for a whole batch a list of them


class FrontEnd:
    """Scores the answers that pass through one tokenizer manager."""

    def __init__(self, settings: Settings, manager: TokenizerManager) -> None:
        self._manager, config = manager, manager.model_config
        served = ServedModel(
            tokenizer=manager.tokenizer,
            vocabulary=config.vocab_size,
            config=config.hf_text_config,
            dtype=str(config.dtype).removeprefix("torch."),
            sampling_defaults=config.get_default_sampling_params(),
            reasoning_parser=manager.config_value("reasoning_parser"),
        )
        self._reporter, self._started = Reporter(settings, served), False
        self._observe = functools.partial(observe, manager.served_model_name)
        self._ended: Sequence[Ended | None] = ()  # of the message that is being read
        self._update_others = manager.update_request_meta_info
        if os.path.isdir(config.model_path):  # so that a refusal need not wait for the engine
            self._start()

    def note_start(self, proceed: Proceed) -> object:
        """The engine has loaded its weights, so their files are there."""
        self._start()
        return proceed()

    def generate(
        self, proceed: Callable[[], Outputs], asked: GenerateReqInput, request: Request | None
    ) -> Outputs:
        """Checks a request's options, and has its results put among those of its HTTP request."""
        if not hasattr(asked, "stream"):  # it is for an embedding, which SGLang will refuse
            return proceed()
        self._start()
        require_options(asked, self._reporter.settings.allow_traces)
        results = getattr(request, "scope", {}).get(KEY)
        if results is not None and _is_one_stream(asked):
            asked.ulens_results = results  # `_watch` would cost a generator's turn for each token
            return proceed()
        if getattr(request, "scope", {}).get("path") == "/generate":
            return _watch(proceed(), {}, functools.partial(self._take_options, asked, request))
        return _watch(proceed(), {} if results is None else results)

    async def _take_options(self, asked: GenerateReqInput, request: Request) -> None:
        """SGLang's own interface has dropped those at the top level of the request."""
        if ours := ours_in(await request.json()):
            asked.sampling_params = every = asked.sampling_params or {}
            for params in every if isinstance(every, list) else [every]:
                params["custom_params"] = {**(params.get("custom_params") or {}), **ours}
            require_options(asked, self._reporter.settings.allow_traces)

    def lose_weights(self, proceed: Awaited) -> Awaitable[object]:
        """The running server is sent weights that no file holds."""
        self._start()
        self._reporter.lose_weights()
        return proceed()

    async def reload_weights(self, proceed: Awaited) -> object:
        """The running server loads a checkpoint. Until it has, its weights are unknown."""
        try:
            return await self.lose_weights(proceed)
        finally:
            self._reporter.reload(*self._checkpoint())

    def update_request_meta_info(
        self,
        meta_info: dict[str, object],
        state: ReqState,
        customized_info: dict[str, list[Ended | None]],
        index: int,
        finish_reason: dict[str, object] | None,
    ) -> None:
        """SGLang calls it for each request of a message in which any has ended."""
        if customized_info:
            self._ended = customized_info.pop(KEY, self._ended)
            self._update_others(meta_info, state, customized_info, index, finish_reason)
        if finish_reason:
            ended = self._ended[index]
            meta_info[KEY] = self._result(state.obj, finish_reason, ended) if ended else None
            getattr(state.obj, "ulens_results", {})[0] = meta_info[KEY]

    def _result(
        self, request: GenerateReqInput, reason: dict[str, object], ended: Ended
    ) -> Result | None:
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
        allow_traces = self._reporter.settings.allow_traces
        options = requested(request.sampling_params.get("custom_params"), allow_traces)
        record = self._reporter.scorer.columns.unpack(rows)
        return self._reporter.result(answer, record, options, bool(request.lora_path), counted)

    def _start(self) -> None:
        """The first call needs the weights' files, and may raise as `Reporter.start` does."""
        if not self._started:
            self._reporter.start(*self._checkpoint())
            self._started = True
            print(self._reporter.description(), file=sys.stderr)

    def _checkpoint(self) -> tuple[Identity, Stored]:
        config, value = self._manager.model_config, self._manager.config_value
        weights = quantization_of(config.hf_config, config.quantization)
        quantization = with_cache(weights, value("kv_cache_dtype"))
        source = value("model_path"), value("revision"), value("download_dir")
        return served_checkpoint(*source, config.hf_text_config.num_hidden_layers, quantization)


async def check_readings(_disaggregation_mode: str, manager: TokenizerManager) -> None:
    """Holds two short answers against what SGLang says of them, before the server listens.

    Both sides come from the same logits, so they agree in any dtype. Greedy answers leave the
    server's random numbers as they were.
    """
    from sglang.srt.managers.io_struct import GenerateReqInput

    size = manager.model_config.vocab_size

    async def ask(**options: object) -> tuple[Result | None, float, int]:
        params = {"temperature": 0, "max_new_tokens": 2, "ignore_eos": True, **options}
        asked = GenerateReqInput(
            input_ids=[size // 3], sampling_params=params, return_logprob=True, log_metrics=False
        )
        [output] = [output async for output in manager.generate_request(asked, None)]
        logprobs, ids, _ = zip(*output["meta_info"]["output_token_logprobs"], strict=True)
        return output["meta_info"][KEY], -sum(logprobs) / len(logprobs), ids[0]

    preferred, manager.preferred_sampling_params = manager.preferred_sampling_params, None
    plain, nll, first = await ask()
    biased, _, _ = await ask(logit_bias={str((first + size // 2) % size): 1000})
    manager.preferred_sampling_params = preferred
    if plain is None or biased is None:
        fault = "nothing came through build_additional_customized_info and update_request_meta_info"
    elif not nll < 0.99 * math.log(size):
        return  # placeholder weights give flat logits or NaN, by which nothing can be checked
    elif (read := plain["baselines"]["mean_nll"]) is None or abs(read - nll) > 0.02 * (1 + nll):
        fault = f"forward_observer and sampling_observer read a mean NLL of {read}, not {nll:.3f}"
    elif BAN not in biased["overrides"]:
        fault = "a bias did not show in apply_logit_bias and _adjust_after_watermark"
    else:
        return
    raise RuntimeError(f"ulens_fast cannot serve with this SGLang. In a self-check, {fault}.")


def require_options(request: GenerateReqInput, allow_traces: bool) -> None:
    """Raises ValueError for a request that asks for what cannot be given."""
    every, wanted = request.sampling_params, request.return_hidden_states
    for params in every if isinstance(every, list) else [every]:
        requested(params.get("custom_params") if isinstance(params, dict) else None, allow_traces)
    if any(wanted) if isinstance(wanted, list) else wanted:
        raise ValueError(
            "This server returns no hidden states, since ulens_fast takes that output."
        )


def _is_one_stream(request: GenerateReqInput) -> bool:
    params, ids = request.sampling_params, request.input_ids
    one_prompt = isinstance(request.text, str) or (bool(ids) and isinstance(ids[0], int))
    return bool(request.stream) and one_prompt and isinstance(params, dict) and params.get("n") == 1


async def _watch(outputs: Outputs, results: Results, first: Awaited | None = None) -> Outputs:
    """Passes a request's outputs through. An answer that was aborted in the queue gets a None."""
    async with contextlib.aclosing(outputs):
        if first is not None:
            await first()
        async for output in outputs:
            if type(output) is list:
                results.update(enumerate(one["meta_info"].setdefault(KEY) for one in output))
            elif output["meta_info"].get("finish_reason"):
                results[output.get("index", 0)] = output["meta_info"].setdefault(KEY)
            yield output


def abort(proceed: Proceed, manager: TokenizerManager, message: AbortReq) -> object:
    """Gives that None to a stream that is not watched."""
    if state := manager.rid_to_state.get(message.rid):
        getattr(state.obj, "ulens_results", {})[0] = None
    return proceed()


async def respond(
    proceed: Awaited, endpoint: OpenAIServingBase, body: OpenAIServingRequest, request: Request
) -> object:
    """Puts each `ulens` object on its choice, in a chat or a completion."""
    from sglang.srt.entrypoints.openai import protocol
    from sglang.srt.utils.json_response import model_json_response

    is_chat = isinstance(body, protocol.ChatCompletionRequest)
    has_choices = is_chat or isinstance(body, protocol.CompletionRequest)
    joins_answers = getattr(endpoint, "_doc_splitter", None)
    if request is None or not has_choices or joins_answers:
        return await proceed()
    try:
        if ours := ours_in(await request.json()):
            body.custom_params = {**(body.custom_params or {}), **ours}
    except ValueError as error:
        return endpoint.create_error_response(str(error))
    results: Results = {}
    request.scope[KEY] = results
    response = model_json_response(await proceed())
    return FilledResponse(response, results, range(body.n or 1) if is_chat else ())
