"""Every private method of vLLM that the plugin wraps. Check each when `SUPPORTED_VLLM` changes.

`register` wraps only constructors, which do nothing more unless their config names the plugin.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...models.patch import Method, Patch, wrap_class
from . import refusals, responses
from .settings import Settings, is_enabled, is_pinned, pin, validate_options
from .worker import WorkerSteps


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
            chosen = Settings.of(self)
            refusals.require_servable(self, chosen)
            pin(self, chosen.space)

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

    constructor(WorkerBase, _start_worker)
    constructor(Scheduler, _start_scheduler)
    constructor(LLMEngine, _start_front_end)
    constructor(AsyncLLM, _start_server)


def _start_worker(worker: Any, config: Any, build: Callable[[], None]) -> None:
    build()

    def init_device(original: Method) -> None:
        original()
        runner = worker.model_runner
        if not hasattr(runner, "_init_runtime_state"):
            raise ValueError(f"ulens_fast cannot read vLLM's {type(runner).__name__}.")
        Patch(runner, "_init_runtime_state", functools.partial(_tap, runner))

    Patch(worker, "init_device", init_device)


def _tap(runner: Any, init_runtime_state: Method, **options: Any) -> None:
    """Runs once the weights are loaded, before anything is compiled or captured."""
    model, chosen = runner.model, Settings.of(runner.vllm_config, judges=False)
    refusals.require_readable(model, runner.parallel_config)
    # The path that feeds EAGLE-3, which compiled graphs and pipeline stages already carry.
    model.set_aux_hidden_state_layers((chosen.space.block + 1,))
    runner.use_aux_hidden_state_outputs = True
    if runner.pp_handler is not None:
        runner.pp_handler.configure_aux_hidden_state_relay(model)
    init_runtime_state(**options)
    if not runner.is_last_pp_rank:
        return
    steps = WorkerSteps(chosen, runner.device, runner.dtype, runner.vocab_size)

    def first_pass(execute_model: Method, *args: Any, **kwargs: Any) -> Any:
        once.remove()
        output = execute_model(*args, **kwargs)
        if kwargs.get("dummy_run") and (state := runner.execute_model_state):  # still starting up
            steps.require_states(state.aux_hidden_states, state.input_batch.num_tokens)
        return output

    once = Patch(runner, "execute_model", first_pass)
    read_steps(runner, steps)


def read_steps(runner: Any, steps: WorkerSteps) -> None:
    """Has each step's rows ride on the runner's output."""
    from .wire import with_rows

    step: dict[str, Any] = {}  # lives for one call of sample_tokens
    overridden = _watch_sampler(runner, steps)

    def compute_sample_logits(original: Method, hidden_states: Any) -> Any:
        logits = original(hidden_states)  # raw: no mask, bias, penalty or temperature yet
        if step:
            batch = step["batch"]
            may_override = step["masked"] or bool(
                np.count_nonzero(overridden[batch.idx_mapping_np])
            )
            steps.read(logits, step["states"], batch.num_tokens, batch.logits_indices, may_override)
        return logits

    def sample(original: Method, *args: Any) -> Any:
        sampled = original(*args)
        if step:  # before vLLM marks the place in the stream that it will wait for
            step["rows"] = steps.rows()
        return sampled

    def sample_tokens(original: Method, grammar_output: Any) -> Any:
        if (state := runner.execute_model_state) is None:
            return original(grammar_output)
        masked = grammar_output is not None or runner.masked_token_ids is not None
        step.update(states=state.aux_hidden_states, batch=state.input_batch, masked=masked)
        try:
            output = pending = original(grammar_output)
            if not hasattr(pending, "model_runner_output"):  # wrapped to wait for KV checksums
                pending = pending.output
            pending.model_runner_output = with_rows(
                pending.model_runner_output, step["rows"], state.input_batch.cu_num_logits_np
            )
            return output
        finally:
            step.clear()

    Patch(runner.model_state, "compute_sample_logits", compute_sample_logits)
    Patch(runner, "sample", sample)
    Patch(runner, "sample_tokens", sample_tokens)


def _watch_sampler(runner: Any, steps: WorkerSteps) -> Any:
    """Shows `steps` what was sampled. Returns, by request slot, whether more than plain sampling
    applies: a bias, penalty, ban, thinking budget, temperature above 1 or operator's processor.
    """
    sampler = runner.sampler
    overridden = np.zeros_like(sampler.may_mask_logits)

    def add_request(original: Method, slot: int, params: Any) -> None:
        overridden[slot] = params.temperature > 1
        original(slot, params)

    def add_to_stage(original: Method, slot: int, params: Any) -> Any:
        applies = original(slot, params)
        overridden[slot] |= bool(applies)
        return applies

    def sample(original: Method, *args: Any, **kwargs: Any) -> Any:
        chosen, processed = result = original(*args, **kwargs)
        if steps.wants_judging:
            steps.judge(processed, chosen)
        return result

    def verify(original: Method, *args: Any) -> Any:
        """Under speculation, a request has a row for each draft."""
        processed, chosen, _ = result = original(*args)
        if steps.wants_judging:
            drafts = args[-2]  # each row's place among its request's
            by_row = chosen[(drafts == 0).cumsum(0) - 1, drafts.long()]
            steps.judge(processed, by_row)
        return result

    Patch(sampler, "add_request", add_request)
    for stage in (*sampler.logits_processors, sampler.thinking_budget_state):
        Patch(stage, "add_request", add_to_stage)
    Patch(sampler, "sample", sample)
    if runner.rejection_sampler is not None:
        Patch(runner.rejection_sampler, "_verify", verify)
    return overridden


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

    chosen = Settings.of(config)
    refusals.require_servable(config, chosen)  # it may have been pinned for another engine
    front_end = FrontEnd(chosen, config, cached_tokenizer_from_config(config.model_config))
    build()

    def validate_params(original: Method, params: Any, *args: Any) -> Any:
        validate_options(getattr(params, "extra_args", None))
        return original(params, *args)

    Patch(engine.input_processor, "_validate_params", validate_params)
    score_outputs(engine.output_processor, front_end)


def score_outputs(processor: Any, front_end: Any) -> None:
    """What is kept of a request hangs on vLLM's own state for it, and ends with that."""
    from .wire import Receiver

    receiver, states = Receiver(), processor.request_states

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
            state.ulens_rows = bytearray()

    def process_outputs(original: Method, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        receiver.deliver(outputs, states)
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
            ids = self.detokenizer.output_token_ids
            output.ulens = result(ids, self.ulens_rows, output.finish_reason, stop)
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
