"""What only a GPU can show. The kernels' numbers are checked in test_readout.py."""

import contextlib
import warnings

import pytest
import torch
import transformers as tf
from accelerate import dispatch_model

from tests.support import oracle, tiny
from tests.support.continuous import PROMPTS, engine, generation
from tests.support.continuous import assert_right as assert_request_right
from tests.support.decoding import INPUTS, check
from tests.support.fits import uncached
from tests.support.readout_cases import assert_right, logit_rows, state_and_basis
from ulens_fast import attach, fused_readout
from ulens_fast.ops import resolve_backend
from ulens_fast.ops.readout import readout_op

pytestmark = pytest.mark.gpu
each_backend = pytest.mark.parametrize("backend", ["cuda", "triton"])


def inputs(seed=0):
    tensors = logit_rows(50_257, seed).bfloat16(), *state_and_basis(12, 768, 4, seed)
    return [tensor.cuda() for tensor in tensors]


def on_gpu(batch):
    return {name: tensor.cuda() for name, tensor in batch.items()}


def test_auto_is_cuda():
    assert resolve_backend("auto", torch.device("cuda", 0)) == "cuda"


@each_backend
@pytest.mark.parametrize("reuse", [True, False])
def test_graph_replay(backend, reuse):
    static, graph = inputs(), torch.cuda.CUDAGraph()
    out = fused_readout(*static, backend=backend)
    with torch.cuda.graph(graph):
        for _ in range(3):
            out = fused_readout(*static, backend=backend, out=out if reuse else None)
    for seed in (1, 2, 3):
        for tensor, fresh in zip(static, inputs(seed), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        assert_right(out, *static)


@each_backend
def test_two_streams_at_once(backend):
    given = [inputs(0), inputs(1)]
    want = [fused_readout(*tensors, backend=backend).values for tensors in given]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], [[], []]
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that both queues fill before either runs
    for _ in range(100):
        for stream, tensors, kept in zip(streams, given, results, strict=True):
            with torch.cuda.stream(stream):
                kept.append(fused_readout(*tensors, backend=backend).values)
    torch.cuda.synchronize()
    for kept, values in zip(results, want, strict=True):
        assert torch.equal(torch.stack(kept), values.expand(100, -1, -1))


@each_backend
def test_it_runs_on_the_callers_stream(backend):
    logits, hidden, basis = inputs()
    late, out = torch.zeros_like(logits), fused_readout(logits, -hidden, basis, backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        fused_readout(late.copy_(logits), hidden, basis, backend=backend, out=out)
    torch.cuda.synchronize()
    assert_right(out, logits, hidden, basis)


@each_backend
def test_a_full_chip_gives_the_bits_of_one_row_every_time(backend):
    logits, hidden, basis = inputs()
    alone = fused_readout(logits, hidden, basis, backend=backend).values.repeat(50, 1)
    logits, hidden, out = logits.repeat(50, 1), hidden.repeat(50, 1), None
    for shift in range(20):  # so that stale partial sums would show
        out = fused_readout(
            logits.roll(shift, 0), hidden.roll(shift, 0), basis, backend=backend, out=out
        )
        assert torch.equal(out.values, alone.roll(shift, 0))


@each_backend
def test_offsets_beyond_32_bits(backend):
    logits, hidden, basis = inputs()
    apart = logits.new_empty(2**31 + 60_000).as_strided((2, 50_257), (2**31 + 8, 1))
    apart.copy_(logits[2:4])
    assert_right(fused_readout(apart, hidden[:2], basis, backend=backend), apart, hidden[:2], basis)


@each_backend
def test_one_launch_for_each_call(backend):
    given = inputs()
    out = fused_readout(*given, backend=backend)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fused_readout(*given, backend=backend, out=out)
        torch.cuda.synchronize()
    [launch] = [event for event in profile.events() if event.device_type.name == "CUDA"]
    assert "readout_kernel" in launch.name


@each_backend
def test_a_second_device(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    given = [tensor.to(1) for tensor in inputs()]
    assert_right(fused_readout(*given, backend=backend), *given)
    assert torch.cuda.current_device() == 0


@each_backend
def test_opcheck_and_inductors_graphs(backend):
    logits, hidden, basis = inputs()
    torch.library.opcheck(readout_op, (logits, [hidden], [basis], 0, None, None, backend))
    step = torch.compile(
        lambda *given: fused_readout(*given, backend=backend),
        fullgraph=True,
        mode="reduce-overhead",
    )
    for seed in range(4):
        assert_right(step(*inputs(seed)), *inputs(seed))


@pytest.mark.parametrize(
    "settings", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str
)
def test_generate(model, settings):
    check(model.cuda(), on_gpu(INPUTS), **settings)


def test_attach_adds_no_sync_for_each_token(model):
    def syncs(tokens, attached):
        lens = attach(model, space=tiny.space(), think_end=None) if attached else None
        with lens or contextlib.nullcontext(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model.generate(**on_gpu(INPUTS), max_new_tokens=tokens, min_new_tokens=tokens)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    model.cuda()
    syncs(2, True)
    assert syncs(20, True) - syncs(10, True) == syncs(20, False) - syncs(10, False) > 0


def test_fit(model):
    assert oracle.lowest_cosine(uncached(model), uncached(tiny.model().cuda()).basis) > 0.9999


def test_a_head_on_another_device(model, tmp_path):
    model.save_pretrained(tmp_path)
    split = dispatch_model(
        tf.AutoModelForCausalLM.from_pretrained(tmp_path),
        {"model": 0, "lm_head": "cpu"},
        main_device="cpu",
    )
    with attach(split, space=tiny.space(), think_end=None) as lens:
        split.generate(**INPUTS, max_new_tokens=4)
        scored = lens.score(oracle.unpadded(INPUTS), [trace.token_ids for trace in lens.last])
    for trace, prompt in zip(lens.last + scored, oracle.unpadded(INPUTS) * 2, strict=True):
        oracle.assert_teacher_forced(trace, model, lens.space, prompt)


@pytest.mark.parametrize("overlapped", [False, True])
def test_continuous_batching_with_cuda_graphs(model, overlapped):
    with attach(model.cuda(), space=tiny.space(), think_end=None):
        results = model.generate_batch(
            PROMPTS, **generation(), **engine(use_cuda_graph=True, use_async_batching=overlapped)
        )
    assert len(results) == len(PROMPTS)
    for output in results.values():
        assert_request_right(output, model)
