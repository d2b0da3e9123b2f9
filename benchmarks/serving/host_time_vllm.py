"""The stages of vLLM's plugin, on vLLM's own messages and request states."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor, RequestState
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from ulens_fast import fused_readout
from ulens_fast.core.settings import Settings
from ulens_fast.engines.vllm.front_end import FrontEnd
from ulens_fast.engines.vllm.hooks import ReadingWorker
from ulens_fast.engines.vllm.worker import Tap, key_of, send_rows
from ulens_fast.ops.kernels import native

from .timing import (
    ANSWER,
    ANSWER_TOKENS,
    DEVICE,
    ENDS,
    IDS,
    LOGITS,
    REQUESTS,
    STATES,
    WIDTH,
    Stages,
    added,
    arithmetic,
    mean_time,
    streaming,
)

PLAIN_OUTPUT = RequestState._new_completion_output  # before the plugin wraps it
PARAMS = SamplingParams(max_tokens=1024)


class ThinkingBudgetState:
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        return False

    apply = add_request


class Worker:
    """It calls what vLLM's worker and model runner call in a step, and does none of their work."""

    def __init__(self) -> None:
        batch = SimpleNamespace(
            logits_indices=torch.arange(REQUESTS, device=DEVICE),
            num_tokens=REQUESTS,
            num_draft_tokens=0,
            has_prefill=False,
            positions=torch.zeros(REQUESTS, dtype=torch.int64, device=DEVICE),
            idx_mapping_np=np.arange(REQUESTS),
        )
        self.tokens = [[7] for _ in IDS]
        sampled = [SimpleNamespace(sampled_token_ids=torch.tensor(self.tokens, device=DEVICE))]

        def sample(input_batch: object, grammar_output: None) -> list[SimpleNamespace]:
            runner.sampler.sample(runner.model_state.compute_sample_logits(STATES), None)
            return sampled

        self.model_runner = runner = SimpleNamespace(
            execute_model=lambda dummy_run=False: None,
            execute_model_state=SimpleNamespace(aux_hidden_states=[STATES], input_batch=batch),
            sample=sample,
            model_state=SimpleNamespace(compute_sample_logits=lambda _: LOGITS),
            sampler=SimpleNamespace(
                logits_processors=[],
                thinking_budget_state=ThinkingBudgetState(),
                sample=lambda *_: (None, None),
            ),
            req_states=SimpleNamespace(index_to_req_id=dict(enumerate(IDS))),
            vllm_config=SimpleNamespace(model_config=SimpleNamespace(logits_processors=None)),
            device=DEVICE,
            dtype=torch.float32,
            vocab_size=WIDTH,
            max_num_reqs=REQUESTS,
            **dict.fromkeys(["rejection_sampler", "masked_token_ids", "speculator"]),
        )

    def sample_tokens(self, grammar_output: None) -> SimpleNamespace:
        self.model_runner.sample(self.model_runner.execute_model_state.input_batch, grammar_output)
        return SimpleNamespace(model_runner_output=ModelRunnerOutput(IDS, self.tokens))


class TappedWorker(ReadingWorker, Worker):
    pass


def worker(settings: Settings | None) -> Callable[[], ModelRunnerOutput]:
    made = TappedWorker() if settings else Worker()
    if settings:
        made._ulens_tap = Tap(made.model_runner, settings, settings.blocks, [])
    for slot in range(REQUESTS):
        made.model_runner.sampler.thinking_budget_state.add_request(slot, PARAMS)

    def step() -> ModelRunnerOutput:
        made.model_runner.execute_model()
        return made.sample_tokens(None).model_runner_output

    return step


def front_end(settings: Settings) -> OutputProcessor:
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            get_vocab_size=lambda: WIDTH,
            hf_text_config=None,
            dtype=torch.float32,
            get_diff_sampling_param=dict,
            logits_processors=None,
            model="model",
            revision=None,
            served_model_name="model",
        ),
        structured_outputs_config=SimpleNamespace(reasoning_parser=""),
    )
    processor = OutputProcessor(None, collect_stats=False)
    processor.process_outputs = lambda engine_core_outputs: None  # which is vLLM's own time
    FrontEnd(settings, config, None).watch(processor)
    for name in IDS:
        blank = (
            "mm_features",
            "pooling_params",
            "lora_request",
            "cache_salt",
            "data_parallel_rank",
        )
        request = EngineCoreRequest(
            request_id=name,
            external_req_id=name,
            prompt_token_ids=[1],
            sampling_params=PARAMS,
            arrival_time=0.0,
            **dict.fromkeys(blank),
        )
        processor.add_request(request, None)
    return processor


def stages(settings: Settings) -> Stages:
    processor = front_end(settings)
    states = processor.request_states
    step, plain_step = worker(settings)(), worker(None)()
    want = fused_readout(LOGITS, STATES, settings.space.basis.to(DEVICE)).values.cpu().numpy()
    message, plain_message = (
        EngineCoreOutputs(outputs=[EngineCoreOutput(name, [7]) for name in IDS]) for _ in range(2)
    )
    encoder, decoder = MsgpackEncoder(), MsgpackDecoder(EngineCoreOutputs)

    def send() -> None:
        message.outputs[0].ec_transfer_params = None
        send_rows(step, {0: message})

    def deliver() -> None:
        received.outputs[0].ec_transfer_params = next(cargoes)
        processor.process_outputs(received.outputs)

    def cargo_at(position: int) -> Any:
        step.cargo[2][:] = position
        send()
        return round_trip(message).outputs[0].ec_transfer_params

    def round_trip(sent: Any) -> Any:
        return decoder.decode(encoder.encode(sent))

    def make_outputs(method: Callable[..., Any]) -> list[Any]:
        return [method(state, [7], None, None) for state in states.values()]

    def finish() -> Any:
        ended.ulens_finish(ended, last)
        return last.ulens

    def start() -> None:
        key_of(IDS[0])  # in the worker
        native.RequestRows(log, key_of(IDS[0]))

    ended = copy.copy(states[IDS[0]])
    ended.detokenizer = SimpleNamespace(output_token_ids=ANSWER)
    last = SimpleNamespace(index=0, finish_reason="stop", stop_reason=None)
    received, log = round_trip(message), native.RowLog(settings.columns.width)
    cargoes = iter(list(map(cargo_at, range(ANSWER_TOKENS))))
    # The mean over a whole answer, so that the growth of its record counts.
    keeping = mean_time(deliver, ANSWER_TOKENS)
    kept = [state.ulens_rows.record(0, ANSWER[:1]) for state in states.values()]
    assert np.array_equal(
        np.frombuffer(b"".join(kept), np.float32).reshape(REQUESTS, -1)[:, : want.shape[1]], want
    )
    assert finish()["score"] > 0

    every = {
        "worker: launch and copy": added(worker(settings), worker(None)) - arithmetic(settings),
        "worker to scheduler: pickle": added(
            lambda: pickle.loads(pickle.dumps(step, 5)),
            lambda: pickle.loads(pickle.dumps(plain_step, 5)),
        ),
        "scheduler": added(send),
        "scheduler to front end: msgpack": added(
            lambda: round_trip(message), lambda: round_trip(plain_message)
        ),
        "front end: keeping rows": keeping,
        "starting requests": added(start) * ENDS,
        f"front end: scoring answers of {ANSWER_TOKENS} tokens": added(finish) * ENDS,
    }
    streamed = {
        "front end: making outputs": added(
            lambda: make_outputs(RequestState._new_completion_output),
            lambda: make_outputs(PLAIN_OUTPUT),
        ),
        **streaming(finish()),
    }
    return every, streamed
