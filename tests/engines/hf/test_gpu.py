"""What only a GPU, or its stand-in, can show. tests/ops checks the kernels' numbers."""

import functools

import pytest
import torch
import transformers as tf
from accelerate import dispatch_model

from tests.support import oracle, tiny
from tests.support.continuous import PROMPTS, engine, generation
from tests.support.continuous import assert_right as assert_request_right
from tests.support.decoding import INPUTS, ONE, check
from tests.support.fits import uncached
from tests.support.gpu import DEVICE, IS_REAL, OTHER, cuda, launches_of, syncs_of
from tests.support.readout_cases import assert_right, logit_rows, state_and_basis
from ulens_fast import attach, fused_readout, steer
from ulens_fast.core.batches import ServerStep
from ulens_fast.core.flags import bit_of
from ulens_fast.core.settings import Settings
from ulens_fast.engines.hf.decoder import Decoder, Request, Sampling
from ulens_fast.ops import resolve_backend
from ulens_fast.ops.readout import readout_op

pytestmark = pytest.mark.gpu
each_backend = pytest.mark.parametrize("backend", ["cuda", "triton"])


def inputs(seed=0):
    tensors = logit_rows(50_257, seed).bfloat16(), *state_and_basis(12, 768, 4, seed)
    return [tensor.to(DEVICE) for tensor in tensors]


def on_gpu(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def test_auto_is_cuda():
    assert resolve_backend("auto", DEVICE) == "cuda"


@each_backend
@pytest.mark.parametrize("reuse", [True, False])
def test_graph_replay(backend, reuse):
    static, graph = inputs(), cuda.CUDAGraph()
    out = fused_readout(*static, backend=backend)
    with cuda.graph(graph):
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
    streams, results = [cuda.Stream(), cuda.Stream()], [[], []]
    for stream in streams:
        stream.wait_stream(cuda.current_stream())
        with cuda.stream(stream):
            cuda._sleep(50_000_000)  # so that both queues fill before either runs
    for _ in range(100):
        for stream, tensors, kept in zip(streams, given, results, strict=True):
            with cuda.stream(stream):
                kept.append(fused_readout(*tensors, backend=backend).values)
    cuda.synchronize()
    for kept, values in zip(results, want, strict=True):
        assert torch.equal(torch.stack(kept), values.expand(100, -1, -1))


@each_backend
def test_it_runs_on_the_callers_stream(backend):
    logits, hidden, basis = inputs()
    late, out = torch.zeros_like(logits), fused_readout(logits, -hidden, basis, backend=backend)
    cuda.synchronize()
    with cuda.stream(cuda.Stream()):
        cuda._sleep(50_000_000)
        fused_readout(late.copy_(logits), hidden, basis, backend=backend, out=out)
    cuda.synchronize()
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
    assert launches_of(lambda: fused_readout(*given, backend=backend, out=out)) == 1


@each_backend
def test_a_second_device(backend):
    if cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    given = [tensor.to(OTHER) for tensor in inputs()]
    assert_right(fused_readout(*given, backend=backend), *given)
    assert cuda.current_device() == 0


@each_backend
def test_opcheck_and_inductors_graphs(backend):
    logits, hidden, basis = inputs()
    torch.library.opcheck(readout_op, (logits, [hidden], [basis], 0, None, None, backend))
    step = torch.compile(
        lambda *given: fused_readout(*given, backend=backend),
        fullgraph=True,
        **({"mode": "reduce-overhead"} if IS_REAL else {"backend": "aot_eager"}),
    )
    for seed in range(4):
        assert_right(step(*inputs(seed)), *inputs(seed))


@pytest.mark.parametrize(
    "settings", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str
)
def test_generate(model, settings):
    check(model.to(DEVICE), on_gpu(INPUTS), **settings)


@pytest.mark.parametrize(
    "settings",
    [{}, {"min_new_tokens": 99}, {"do_sample": True, "repetition_penalty": 1.1}],
    ids=["plain", "a least length", "sampled with a penalty"],
)
def test_attach_adds_one_launch_and_no_sync_for_each_token(model, settings):
    def for_four_tokens(count):
        given = {**on_gpu(ONE), **settings, "eos_token_id": tiny.VOCABULARY}
        runs = [functools.partial(model.generate, **given, max_new_tokens=n) for n in (2, 3, 7)]
        _, few, more = map(count, runs)
        return more - few

    model.to(DEVICE)
    launches, syncs = for_four_tokens(launches_of), for_four_tokens(syncs_of)
    with attach(model, space=tiny.space(), think_end=None):
        assert for_four_tokens(syncs_of) == syncs > 0
        assert for_four_tokens(launches_of) == launches + 4 * 2  # and the copy of the state


def test_a_batch_adds_no_sync_for_each_token(model):
    def syncs(tokens):
        settings = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        return syncs_of(lambda: model.generate(**on_gpu(INPUTS), **settings))

    model.to(DEVICE)
    syncs(2)
    bare = syncs(20) - syncs(10)
    with attach(model, space=tiny.space(), think_end=None):
        syncs(2)
        assert syncs(20) - syncs(10) == bare > 0


@pytest.mark.parametrize(("stage", "launches"), [(0, 1), (bit_of("grammar"), 3)])
def test_the_launches_of_a_servers_step(stage, launches):
    server = ServerStep(Settings(tiny.space()), DEVICE, torch.float32, 300)
    logits, states = logit_rows(300)[2:5].to(DEVICE), torch.ones(3, tiny.WIDTH, device=DEVICE)
    scores, chosen, rows = -logits, logits.argmin(1), []

    def step():
        server.read(logits, [states], may_override=bool(stage), first_stage=stage)
        if server.wants_judging:
            server.judge(scores, chosen[:, None])
        rows.append(server.rows(chosen))

    assert syncs_of(step) == 0
    assert launches_of(step) == launches
    assert rows[0][:, -2:].tolist() == [[logit, stage] for logit in logits.amin(1).tolist()]


@pytest.fixture(params=["one device", "two devices"])
def placed(request):
    """The tiny model on the device, or spread as `--device auto` would spread it."""
    if request.param == "one device":
        return tiny.model().to(DEVICE)
    if cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    places = {f"model.layers.{n}": DEVICE if n < 3 else OTHER for n in range(tiny.DEPTH)}
    places |= dict.fromkeys(["model.embed_tokens", "model.rotary_emb"], DEVICE)
    places |= dict.fromkeys(["model.norm", "lm_head"], OTHER)
    model = tiny.model()
    places = {name: str(device) for name, device in places.items()}
    return dispatch_model(model, places, skip_keys=model._skip_keys_device_placement)


def test_a_placed_model_answers_under_processors(placed):
    check(placed, on_gpu(INPUTS), do_sample=True, temperature=1.5, repetition_penalty=1.2)


def test_a_placed_model_scores_answers_that_share_a_start(placed, model):
    prompts = [[5] * 200 + [n] for n in range(3)]
    with attach(placed, space=tiny.space(), think_end=None) as lens:
        traces = lens.score(prompts, [[7, 8]] * 3)
    for trace, prompt in zip(traces, prompts, strict=True):
        oracle.assert_teacher_forced(trace, model, tiny.space(), prompt)


def test_a_placed_model_answers_for_eval(placed, model):
    prompts = [tiny.ids(text) for text in ("abc d", "abc ef")]
    with attach(placed, tiny.tokenizer(), space=tiny.space(), think_end=None) as lens:
        decoder = Decoder(lens._attached(), Sampling(0.7, 5, 0.9, 0, 1.1, (3,)), ())
    for reply in decoder.answer([Request(ids, "", len(ids)) for ids in prompts], 2):
        oracle.assert_teacher_forced(reply.trace, model, tiny.space(), prompts[reply.index])


def test_a_placed_model_is_steered(placed, model):
    spaces, [prompt] = [tiny.space(block=n) for n in (1, 3)], oracle.unpadded(ONE)
    with (
        attach(placed, space=tiny.space(), think_end=None) as lens,
        steer(placed, {"east": 0.3}, spaces=spaces),
    ):
        placed.generate(**on_gpu(ONE), max_new_tokens=3)
    steered = oracle.steered(model, spaces, {"east": 0.3}, range(len(prompt)))
    oracle.assert_teacher_forced(lens.last[0], steered, tiny.space(), prompt)


def test_fit(placed, model):
    assert oracle.lowest_cosine(uncached(model), uncached(placed).basis) > 0.9999


def test_a_head_on_another_device(model, tmp_path):
    model.save_pretrained(tmp_path)
    split = dispatch_model(
        tf.AutoModelForCausalLM.from_pretrained(tmp_path),
        {"model": str(DEVICE), "lm_head": "cpu"},
        main_device="cpu",
    )
    with attach(split, space=tiny.space(), think_end=None) as lens:
        split.generate(**INPUTS, max_new_tokens=4)
        scored = lens.score(oracle.unpadded(INPUTS), [trace.token_ids for trace in lens.last])
    for trace, prompt in zip(lens.last + scored, oracle.unpadded(INPUTS) * 2, strict=True):
        oracle.assert_teacher_forced(trace, model, lens.space, prompt)


@pytest.mark.parametrize("overlapped", [False, True])
def test_continuous_batching_with_cuda_graphs(model, overlapped):
    if overlapped and not IS_REAL:
        pytest.skip("transformers overlaps its steps only on a real GPU")
    with attach(model.to(DEVICE), space=tiny.space(), think_end=None):
        results = model.generate_batch(
            PROMPTS, **generation(), **engine(use_cuda_graph=IS_REAL, use_async_batching=overlapped)
        )
    assert len(results) == len(PROMPTS)
    for output in results.values():
        assert_request_right(output, model)
