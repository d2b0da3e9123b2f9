"""The stages of vLLM's plugin, on vLLM's own messages and request states."""

from __future__ import annotations

import array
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
from ulens_fast.core.batches import ServerStep
from ulens_fast.core.settings import Settings
from ulens_fast.engines.vllm import hooks, wire
from ulens_fast.engines.vllm.front_end import FrontEnd
from ulens_fast.engines.vllm.worker import ask_for_states, read_steps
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


class ThinkingBudgetState:
    add_request = apply = None


def worker(settings: Settings | None) -> Callable[[], Any]:
    batch = SimpleNamespace(
        logits_indices=torch.arange(REQUESTS, device=DEVICE),
        num_tokens=REQUESTS,
        num_draft_tokens=0,
        has_prefill=False,
        positions=torch.zeros(REQUESTS, dtype=torch.int64, device=DEVICE),
        idx_mapping_np=np.arange(REQUESTS),
    )
    sampler = SimpleNamespace(
        may_mask_logits=np.zeros(REQUESTS, dtype=bool),
        logits_processors=[],
        thinking_budget_state=ThinkingBudgetState(),
        sampling_states=SimpleNamespace(apply_temperature=None),
        add_request=None,
        sample=lambda *_: (None, None),
    )
    runner = SimpleNamespace(
        execute_model_state=SimpleNamespace(aux_hidden_states=[STATES], input_batch=batch),
        model_state=SimpleNamespace(compute_sample_logits=lambda _: LOGITS),
        sampler=sampler,
        vllm_config=SimpleNamespace(model_config=SimpleNamespace(logits_processors=None)),
        rejection_sampler=None,
        masked_token_ids=None,
        model=SimpleNamespace(set_aux_hidden_state_layers=lambda layers: None),
        pp_handler=None,
        speculator=None,
        req_states=SimpleNamespace(
            add_request=lambda name: None,
            req_id_to_index={name: slot for slot, name in enumerate(IDS)},
        ),
    )
    tokens = [[7] for _ in IDS]

    sampled = [SimpleNamespace(sampled_token_ids=torch.tensor(tokens, device=DEVICE))]

    def sample() -> Any:
        sampler.sample(runner.model_state.compute_sample_logits(STATES), None)
        return sampled

    def sample_tokens(grammar_output: None) -> Any:
        runner.sample()
        return SimpleNamespace(model_runner_output=ModelRunnerOutput(IDS, tokens))

    runner.sample, runner.sample_tokens = sample, sample_tokens
    if settings:
        reader = ServerStep(settings, DEVICE, torch.float32, WIDTH)
        read_steps(runner, reader, ask_for_states(runner, [1], []))
    for name in IDS:
        runner.req_states.add_request(name)
    return lambda: runner.sample_tokens(None).model_runner_output


def front_end(settings: Settings) -> tuple[Any, FrontEnd]:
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
    processor, scoring = (
        OutputProcessor(None, collect_stats=False),
        FrontEnd(settings, config, None),
    )
    processor.process_outputs = lambda outputs: None  # which is vLLM's own time
    hooks.score_outputs(processor, scoring)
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
            sampling_params=SamplingParams(max_tokens=1024),
            arrival_time=0.0,
            **dict.fromkeys(blank),
        )
        processor.add_request(request, None)
    return processor, scoring


def stages(settings: Settings) -> Stages:
    processor, scoring = front_end(settings)
    states = processor.request_states
    step, plain_step = worker(settings)(), worker(None)()
    want = fused_readout(LOGITS, STATES, settings.space.basis.to(DEVICE)).values.cpu().numpy()
    message, plain_message = (
        EngineCoreOutputs(outputs=[EngineCoreOutput(name, [7]) for name in IDS]) for _ in range(2)
    )
    encoder, decoder = MsgpackEncoder(), MsgpackDecoder(EngineCoreOutputs)

    def send() -> None:
        message.outputs[0].ec_transfer_params = None
        wire.send(step, {0: message})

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
        ids, state = array.array("q", ANSWER), states[IDS[0]]
        return state.ulens_result(ids, state.ulens_rows.record(0, ids), "stop", None)

    def start() -> None:
        wire.key_of(IDS[0])  # in the worker
        native.RequestRows(log, wire.key_of(IDS[0]))

    received, log = round_trip(message), native.RowLog(scoring.width)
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
