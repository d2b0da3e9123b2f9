"""Host time that the plugin adds to a step of 256 requests: python -m benchmarks.serving.host_time

Each stage runs on vLLM's own messages and request states, with the plugin and without, in turns.
The model is left out, and so is the kernel's arithmetic, which on a GPU is not the host's. With no
GPU, the launch is the CPU kernel's, after the checks that a GPU's gets. It exits with 1 if a total
is over 300 microseconds.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor, RequestState
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from ulens_fast import Space, fused_readout
from ulens_fast.engines.vllm import hooks, responses, wire
from ulens_fast.engines.vllm.front_end import FrontEnd
from ulens_fast.engines.vllm.settings import Settings
from ulens_fast.engines.vllm.worker import WorkerSteps
from ulens_fast.ops import dispatch
from ulens_fast.ops.backends import KERNELS

REQUESTS, ANSWER_TOKENS, WIDTH, TARGET = 256, 512, 16, 300
IDS = [f"chatcmpl-{number:032x}-{number:08x}" for number in range(REQUESTS)]
LAST_FRAME = (
    f'data: {{"id":"{IDS[0]}","object":"chat.completion.chunk","created":0,"model":"model",'
    '"choices":[{"index":0,"delta":{"content":""},"finish_reason":"stop"}]}\n\n'
)
SETTINGS = Settings(Space(torch.eye(WIDTH, 4), list("abcd"), 0), None, None, "auto")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LOGITS, STATES = torch.randn(2, REQUESTS, WIDTH, device=DEVICE)


def added(on: Callable[[], object], off: Callable[[], object] = lambda: None) -> float:
    """The median difference, in microseconds."""
    differences = []
    for _ in range(1000):
        start = time.perf_counter()
        on()
        middle = time.perf_counter()
        off()
        differences.append(2 * middle - start - time.perf_counter())
    return 1e6 * statistics.median(differences)


def worker(plugin: bool) -> Callable[[], Any]:
    batch = SimpleNamespace(
        logits_indices=torch.arange(REQUESTS, device=DEVICE),
        cu_num_logits_np=np.arange(REQUESTS + 1, dtype=np.int32),
        num_tokens=REQUESTS,
        idx_mapping_np=np.arange(REQUESTS),
    )
    sampler = SimpleNamespace(
        may_mask_logits=np.zeros(REQUESTS, dtype=bool),
        logits_processors=[],
        thinking_budget_state=SimpleNamespace(add_request=None),
        add_request=None,
        sample=lambda *_: (None, None),
    )
    runner = SimpleNamespace(
        execute_model_state=SimpleNamespace(aux_hidden_states=[STATES], input_batch=batch),
        model_state=SimpleNamespace(compute_sample_logits=lambda _: LOGITS),
        sampler=sampler,
        rejection_sampler=None,
        masked_token_ids=None,
    )
    tokens = [[7] for _ in IDS]

    def sample() -> None:
        sampler.sample(runner.model_state.compute_sample_logits(STATES), None)

    def sample_tokens(grammar_output: None) -> Any:
        runner.sample()
        return SimpleNamespace(model_runner_output=ModelRunnerOutput(IDS, tokens))

    runner.sample, runner.sample_tokens = sample, sample_tokens
    if plugin:
        hooks.read_steps(runner, WorkerSteps(SETTINGS, DEVICE, torch.float32, WIDTH))
    return lambda: runner.sample_tokens(None).model_runner_output


def arithmetic() -> float:
    """What the CPU kernel spends on all rows but the first."""
    if DEVICE.type != "cpu":
        return 0
    basis, calls = SETTINGS.space.basis, []
    for rows in (REQUESTS, 1):
        inputs = LOGITS[:rows], STATES[:rows], basis
        calls.append(functools.partial(KERNELS["cpu"], *inputs, fused_readout(*inputs)))
    return added(*calls)


def front_end() -> tuple[dict[str, Any], FrontEnd]:
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            get_vocab_size=lambda: WIDTH, hf_text_config=None, served_model_name="model"
        ),
        structured_outputs_config=SimpleNamespace(reasoning_parser=""),
    )
    processor, scoring = (
        OutputProcessor(None, collect_stats=False),
        FrontEnd(SETTINGS, config, None),
    )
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
            sampling_params=SamplingParams(),
            arrival_time=0.0,
            **dict.fromkeys(blank),
        )
        processor.add_request(request, None)
    return processor.request_states, scoring


def stream(output: Any, plugin: bool) -> Callable[[], None]:
    """Takes a frame for each request through a chat stream's layers."""

    async def outputs() -> AsyncIterator[Any]:
        while True:
            yield output

    async def frames(source: AsyncIterator[Any]) -> Any:
        async for _ in source:
            yield "data: {}\n\n"

    results: responses.Results = {}
    watched = frames(responses.watch(outputs(), results) if plugin else outputs())
    source = responses.fill_stream(watched, results) if plugin else watched

    async def take() -> None:
        for _ in IDS:
            await anext(source)

    def run() -> None:
        with contextlib.suppress(StopIteration):
            take().send(None)

    return run


def main() -> int:
    torch.set_num_threads(1)
    dispatch.resolved_to_cpu = set()  # no short cut for CPU tensors
    plain_output = RequestState._new_completion_output
    (states, scoring), receiver = front_end(), wire.Receiver()
    step, plain_step = worker(True)(), worker(False)()
    want = fused_readout(LOGITS, STATES, SETTINGS.space.basis.to(DEVICE)).values.cpu().numpy()
    message, plain_message = (
        EngineCoreOutputs(outputs=[EngineCoreOutput(name, [7]) for name in IDS]) for _ in range(2)
    )
    encoder, decoder = MsgpackEncoder(), MsgpackDecoder(EngineCoreOutputs)

    def send() -> None:
        message.outputs[0].ec_transfer_params = None
        wire.send(step, {0: message})

    def deliver() -> None:
        received.outputs[0].ec_transfer_params = cargo
        receiver.deliver(received.outputs, states)

    def round_trip(sent: Any) -> Any:
        return decoder.decode(encoder.encode(sent))

    def make_outputs(method: Callable[..., Any]) -> list[Any]:
        return [method(state, [7], None, None) for state in states.values()]

    send()
    received = round_trip(message)
    cargo = received.outputs[0].ec_transfer_params
    deliver()
    kept = np.stack([np.frombuffer(state.ulens_rows, np.float32) for state in states.values()])
    assert np.array_equal(kept[:, : want.shape[1]], want)
    answer = np.random.default_rng(0).integers(0, 2000, ANSWER_TOKENS).tolist()
    rows = bytearray(np.resize(kept, (ANSWER_TOKENS, kept.shape[1])).tobytes())
    finish = functools.partial(
        scoring.result,
        [1],
        SamplingParams(max_tokens=1024),
        answer,
        rows,
        "stop",
        None,
        adapted=False,
    )
    assert finish()["score"] > 0
    ended = {0: finish()}
    output = SimpleNamespace(outputs=make_outputs(plain_output)[:1])

    every = {
        "worker: launch and copy": added(worker(True), worker(False)) - arithmetic(),
        "worker to scheduler: pickle": added(
            lambda: pickle.loads(pickle.dumps(step, 5)),
            lambda: pickle.loads(pickle.dumps(plain_step, 5)),
        ),
        "scheduler": added(send),
        "scheduler to front end: msgpack": added(
            lambda: round_trip(message), lambda: round_trip(plain_message)
        ),
        "front end: keeping rows": added(deliver),
        f"front end: scoring answers of {ANSWER_TOKENS} tokens": (
            added(finish) * REQUESTS / ANSWER_TOKENS
        ),
    }
    streamed = {
        "front end: making outputs": added(
            lambda: make_outputs(RequestState._new_completion_output),
            lambda: make_outputs(plain_output),
        ),
        "front end: passing frames": added(stream(output, True), stream(output, False)),
        "front end: rewriting last frames": (
            added(lambda: responses._with_results(LAST_FRAME, ended.get)) * REQUESTS / ANSWER_TOKENS
        ),
    }
    totals = {"total": sum(every.values())}
    totals["total if every request streams"] = totals["total"] + sum(streamed.values())
    for name, microseconds in (every | streamed | totals).items():
        print(f"{name:45}{microseconds:6.0f} us")
    return int(max(totals.values()) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
