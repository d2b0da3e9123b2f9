"""The entry point. Check what it, `worker` and `responses` wrap when `SUPPORTED_VLLM` changes.

`register` wraps only constructors, which do nothing more unless their config names the plugin.
"""

from __future__ import annotations

import array
import functools
import os
from collections.abc import Callable
from typing import Any

from ...models.patch import Method, Patch, wrap_class
from ...ops.kernels import native
from . import refusals, responses
from .settings import is_enabled, is_pinned, pin, settings_of, validate_options
from .worker import start_worker


@functools.cache
def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    import vllm
    from vllm.config import VllmConfig

    @wrap_class(VllmConfig, "__post_init__")
    def configure(original: Method, self: Any) -> None:
        if wanted := is_enabled(self) and self.model_config is not None:
            refusals.require_version(vllm.__version__)
        original(self)
        if wanted and not is_pinned(self):  # vLLM derives further configs, for parts of a model
            chosen = settings_of(self)
            refusals.require_servable(self, chosen)
            pin(self, chosen)

    if vllm.__version__ not in refusals.SUPPORTED_VLLM:
        return
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.worker.worker_base import WorkerBase

    def constructor(owner: type, start: Callable[[Any, Any, Callable[[], None]], None]) -> None:
        @wrap_class(owner, "__init__")
        def construct(original: Method, self: Any, vllm_config: Any, *a: Any, **k: Any) -> None:
            build = functools.partial(original, self, vllm_config, *a, **k)
            start(self, vllm_config, build) if is_enabled(vllm_config) else build()

    constructor(WorkerBase, start_worker)
    constructor(Scheduler, _start_scheduler)
    constructor(LLMEngine, _start_front_end)
    constructor(AsyncLLM, _start_server)


def _start_scheduler(scheduler: Any, config: Any, build: Callable[[], None]) -> None:
    from .wire import send

    def update_from_output(original: Method, scheduler_output: Any, step: Any) -> Any:
        outputs = original(scheduler_output, step)
        send(step, outputs)
        return outputs

    build()
    Patch(scheduler, "update_from_output", update_from_output)


def _start_front_end(engine: Any, config: Any, build: Callable[[], None]) -> None:
    from vllm.tokenizers import cached_tokenizer_from_config

    from .front_end import FrontEnd

    chosen = settings_of(config)
    refusals.require_servable(config, chosen)  # it may have been pinned for another engine
    front_end = FrontEnd(chosen, config, cached_tokenizer_from_config(config.model_config))
    if os.path.isdir(config.model_config.model):  # so that a refusal need not wait for the engine
        front_end.start()
        build()
    else:
        build()
        front_end.start()

    def collective_rpc(
        original: Method, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        front_end.note_call(method, args, kwargs or {})
        return original(method, timeout, args, kwargs)

    def validate_params(original: Method, params: Any, *args: Any) -> Any:
        validate_options(getattr(params, "extra_args", None), config)
        return original(params, *args)

    Patch(engine, "collective_rpc", collective_rpc)
    Patch(engine.input_processor, "_validate_params", validate_params)
    score_outputs(engine.output_processor, front_end)


def score_outputs(processor: Any, front_end: Any) -> None:
    """What is kept of a request hangs on vLLM's own state for it, and ends with that."""
    from .wire import key_of, receive

    log, states = native.RowLog(front_end.width), processor.request_states

    def add_request(original: Method, request: Any, *args: Any, **kwargs: Any) -> None:
        original(request, *args, **kwargs)
        if (state := states.get(request.request_id)) and not hasattr(state, "ulens_rows"):
            result = functools.partial(
                front_end.result,
                request.prompt_token_ids or [],
                request.sampling_params,
                adapted=bool(state.lora_name),
            )
            # Streamed input has several prompts, and so no single answer.
            state.ulens_result = None if request.resumable else result
            state.ulens_stream = responses.stream_of(state.external_req_id)
            state.ulens_rows = native.RequestRows(log, key_of(request.request_id))

    def process_outputs(original: Method, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        receive(outputs, log)
        return original(outputs, *args, **kwargs)

    Patch(processor, "add_request", add_request)
    Patch(processor, "process_outputs", process_outputs)
    _wrap_outputs()


@functools.cache
def _wrap_outputs() -> None:
    from vllm.outputs import RequestOutput
    from vllm.v1.engine.output_processor import RequestState

    make_output = RequestState._new_completion_output

    # Without `wrap_class`, whose extra call would be paid for each token of a stream.
    def new_completion_output(self: Any, token_ids: Any, finish_reason: Any, stop: Any) -> Any:
        output = make_output(self, token_ids, finish_reason, stop)
        if finish_reason is not None and (result := getattr(self, "ulens_result", None)):
            ids = array.array("q", self.detokenizer.output_token_ids)
            rows = self.ulens_rows.record(self.prompt_len - 1, ids)
            output.ulens = result(ids, rows, output.finish_reason, stop)
            if self.ulens_stream is not None:
                results, first_choice = self.ulens_stream
                results[first_choice + output.index] = output.ulens
        return output

    RequestState._new_completion_output = new_completion_output

    @wrap_class(RequestOutput, "add")
    def merge(original: Method, self: Any, later: Any, aggregate: bool) -> None:
        original(self, later, aggregate)  # when a reader lags; it copies only the fields it knows
        for answer in later.outputs:
            if hasattr(answer, "ulens"):
                next(a for a in self.outputs if a.index == answer.index).ulens = answer.ulens


def _start_server(engine: Any, config: Any, build: Callable[[], None]) -> None:
    _start_front_end(engine, config, build)
    responses.wrap_endpoints()
