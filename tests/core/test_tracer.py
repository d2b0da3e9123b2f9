"""`Tracer`, fed with made-up tensors. tests/engines/hf/test_conformance.py gives it a real loop."""

import math
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support import tiny
from tests.support.groundings import random_grounding
from ulens_fast import Policy, Tracer, attach
from ulens_fast.core.batches import ServerStep
from ulens_fast.core.settings import Settings
from ulens_fast.core.tracer import Series
from ulens_fast.ops import backends
from ulens_fast.ops.reference import reference_readout

V, D, BLOCK = 300, tiny.WIDTH, tiny.space().block


def tracer(**options):
    return Tracer(tiny.space(), think_end=None, **options)


def step(rows=1, **changed):
    made = {"logits": torch.randn(rows, V), "states": {BLOCK: torch.randn(rows, D)}}
    return made | {"tokens": torch.full([rows], 7)} | changed


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("seed", range(6))
def test_answers_that_join_and_leave_get_their_own_steps(seed, backend):
    draw, traced, fed, finished = random.Random(seed), tracer(backend=backend), {}, 0
    torch.manual_seed(seed)
    # One buffer for all steps, as under a CUDA graph.
    logits, states, tokens = torch.empty(6, V), torch.empty(6, D), torch.empty(6, dtype=torch.long)
    for _ in range(60):
        if (key := draw.choice("abcde")) not in fed:
            traced.start(key, [1, 2])
            fed[key] = []
        keys = draw.sample([*fed, None], draw.randint(1, len(fed) + 1))
        for _ in range(draw.choice([1, 1, 3, 40])):
            parts = [
                t[: len(keys)] for t in (logits.normal_(0, 3), states.normal_(), tokens.random_(V))
            ]
            traced.step(keys, parts[0], {BLOCK: parts[1]}, parts[2])
            for key, *row in zip(keys, *parts, strict=True):
                fed.get(key, []).append([part.clone() for part in row])
        if (key := draw.choice("abcdefgh")) not in fed:
            continue
        if not (rows := fed.pop(key)) or draw.random() < 0.3:
            traced.discard(key)
            continue
        trace, finished = traced.finish(key, "length"), finished + 1
        raw, read, ids = map(torch.stack, zip(*rows, strict=True))
        log_p = raw.double().log_softmax(1)
        assert trace.token_ids.tolist() == ids.tolist()
        np.testing.assert_allclose(trace.entropy, -(log_p.exp() * log_p).sum(1), 1e-4)
        np.testing.assert_allclose(trace.logprob, log_p.gather(1, ids[:, None])[:, 0], 1e-4, 1e-5)
        cosines = torch.nn.functional.normalize(read.double()) @ tiny.space().basis.double()
        np.testing.assert_allclose(trace.alignment, cosines, atol=1e-5)
    assert finished > 3
    for key in fed:
        traced.discard(key)
    assert not traced._runs


def test_a_step_never_waits_for_the_device():
    class Calls(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.add(function.__name__)
            return function(*args, **(kwargs or {}))

    waits = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__index__", "nonzero"}
    traced, called, one = tracer(backend="torch"), set(), step(2)
    for key in "ab":
        traced.start(key, [1])
    with Calls():
        for keys in ["ab"] * 10 + ["ba"]:
            traced.step(list(keys), **one, processed=[("ban", one["logits"])] * 2)
        assert not called & waits
        traced.finish("a")
    assert called & waits


def test_steps_after_the_end_token_do_not_count():
    seen = []
    traced = Tracer(tiny.space(), tiny.tokenizer(), on_trace=seen.append)
    traced.start(0, torch.tensor(tiny.ids("Hi")))
    for token in tiny.ids("ok<eos>ok"):
        traced.step([0], **step(tokens=torch.tensor([token], dtype=torch.int32)))
    trace = traced.finish(0, "max_tokens")
    assert ("".join(trace.tokens), trace.finish_reason, seen) == ("ok<eos>", "stop", [trace])


def test_logits_that_need_a_gradient_and_an_empty_batch_are_taken():
    (traced := tracer()).start(0, [1])
    traced.step([], **step(0))
    logits = torch.zeros(1, V, requires_grad=True).bfloat16()
    traced.step([0], **step(logits=logits), processed=[("Mine", logits + 1)])
    assert traced.finish(0, "length").entropy == pytest.approx([math.log(V)])


@pytest.mark.parametrize(
    ("keys", "given", "error", "message"),
    [
        (["b"], step(), ValueError, "'b' was never started"),
        (["a", "a"], step(2), ValueError, "one row for each answer"),
        (["a"], step(2), ValueError, r"logits must have shape \[1, V\], not \[2, 300\]"),
        (["a"], step(logits=torch.zeros(1, 1, V)), ValueError, "logits must have shape"),
        (["a"], step(logits=torch.zeros(1, 0)), ValueError, r"shape \[1, V\], not \[1, 0\]"),
        (["a"], step(processed=[(3, torch.zeros(1, V))]), TypeError, "pairs, not 3"),
        (["a"], step(tokens=[7]), TypeError, "tokens must be a tensor .* not list"),
        (["a"], step(states={}), ValueError, rf"each of the blocks \[{BLOCK}\]"),
        (["a"], step(states={BLOCK: torch.zeros(1, 5)}), ValueError, rf"shape \[1, {D}\]"),
        (["a"], step(processed=[("ban", torch.zeros(1, 5))]), ValueError, "scores of 'ban'"),
    ],
)
def test_a_malformed_step_is_refused_and_leaves_no_row(keys, given, error, message):
    (traced := tracer()).start("a", [1])
    with pytest.raises(error, match=message):
        traced.step(keys, **given)
    traced.step(["a"], **step())
    assert len(traced.finish("a")) == 1


def test_a_key_is_used_by_one_answer_at_a_time():
    (traced := tracer()).start("a", [1])
    with pytest.raises(ValueError, match="not None or in use"):
        traced.start("a", [1])
    with pytest.raises(ValueError, match="has had no step"):
        traced.finish("a")
    for prompt in (torch.ones(1, 2, dtype=torch.long), "Hi", {"input_ids": [1]}, [0.5], 3):
        with pytest.raises(ValueError, match="not a batch or a text"):
            traced.start("b", prompt)


def test_any_mapping_of_states_and_any_iterable_of_stages_is_read():
    (traced := tracer()).start(0, [1])
    logits = torch.arange(float(V))[None]
    states = types.MappingProxyType({BLOCK: torch.randn(1, D)})
    stages = zip(["ban"], [-logits], strict=True)
    traced.step([0], **step(logits=logits, states=states), processed=stages)
    trace = traced.finish(0, "length")
    assert (trace.has_nan, trace.overrides) == (False, ("ban",))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_steps_may_enter_and_leave_inference_mode(backend):
    (traced := tracer(backend=backend)).start(0, [1])
    for number in range(12):  # the buffers are made, and grow, in inference mode
        with torch.inference_mode(number % 2 == 0):
            one = step()
            traced.step([0], **one, processed=[("ban", one["logits"])])
    trace = traced.finish(0, "length")
    assert (trace.token_ids.tolist(), trace.has_nan) == ([7] * 12, False)


def test_only_the_latest_keys_keep_the_kernels_scratch(monkeypatch):
    def kernel(inputs, out):
        owners.add(out)
        reference_readout(inputs, out)

    traced, owners = tracer(backend="torch"), weakref.WeakSet()
    monkeypatch.setitem(backends.KERNELS, "torch", kernel)
    for key in "ab":
        traced.start(key, [1])
    for keys in ["ab", "ba"] * 3:
        traced.step(list(keys), **step(2))
    assert len(owners) == 1


def test_logits_whose_memory_does_not_hold_them_are_refused():
    (traced := tracer()).start("a", [1])
    freed = torch.zeros(2, V)[1:]
    freed.untyped_storage().resize_(0)
    for logits, message in [
        (freed, "memory of their own"),
        (torch._neg_view(freed.new_ones(1, V)), "negated"),
    ]:
        with pytest.raises(TypeError, match=message):
            traced.step(["a"], **step() | {"logits": logits})


def test_a_server_goes_on_judging_a_step_of_which_a_part_has_failed():
    server = ServerStep(Settings(tiny.space()), torch.device("cpu"), torch.float32, V)
    logits, chosen = torch.randn(2, V), torch.tensor([7, 7])
    server.read(logits, [torch.randn(2, D)], may_override=True, first_stage=1)
    server.judge(torch.zeros(1, 0), chosen[:1, None])
    server.judge(logits[1:], chosen[1:, None])
    assert server.rows(chosen)[:, 0].isnan().all()


def test_a_step_that_cannot_be_read_costs_only_its_answers_their_scores(monkeypatch, caplog):
    traced = tracer(backend="torch")
    for key in "ab":
        traced.start(key, [1])
    with monkeypatch.context() as broken:
        broken.setattr(traced.reader, "read", lambda *_, **__: 1 / 0)
        traced.step(["a"], **step())
        traced.step(["a"], **step())
    traced.step(["a", "b"], **step(2))
    assert [traced.finish(key).has_nan for key in "ab"] == [True, False]
    assert caplog.text.count("could not be read") == 1


def test_only_a_checkpoint_ties_its_traces_to_a_model(model, tmp_path):
    def trace_of(traced):
        traced.start(0, [1])
        traced.step([0], **step())
        traced.step([0], **step())
        return traced.finish(0)

    model.save_pretrained(tmp_path)
    grounding = random_grounding(model, BLOCK)
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        usual = lens.score([[1]] * 4, [tiny.ids(f"{n}<eos>") for n in range(4)])
    policy = Policy.fit(usual, defer=0.5)
    named = trace_of(tracer(checkpoint=tmp_path, grounding=grounding))
    assert policy.decide(named).reason in (None, "above threshold")
    assert named.grounding_id == grounding.id
    with pytest.raises(ValueError, match="its weights are unknown"):
        policy.decide(trace_of(tracer()))
    for options, message in [
        ({"grounding": grounding}, "for another model"),
        ({"grounding": True}, "needs checkpoint="),
        ({"grounding": True, "checkpoint": tmp_path}, "No grounding is bundled or cached"),
        ({"checkpoint": tmp_path / "absent"}, "is no folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            tracer(**options)
    assert trace_of(tracer(grounding=grounding.for_weights("unknown"))).ungrounded is not None


def test_a_series_keeps_every_step_as_it_grows_in_either_mode():
    steps = torch.arange(600.0).view(300, 2)
    series = Series(steps, 2)
    for number, step in enumerate(steps):
        with torch.inference_mode(number % 3 == 0):
            series.append(step)
    assert torch.equal(series.steps(), steps)
