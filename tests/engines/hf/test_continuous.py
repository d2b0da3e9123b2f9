"""Continuous batching gives a trace for each request."""

import pytest
import torch
import transformers as tf

from tests.support import tiny
from tests.support.continuous import PROMPTS, assert_right, engine, generation
from tests.support.decoding import EXTRA, assert_each_space_is_read_alone
from ulens_fast import attach
from ulens_fast.ops import backends
from ulens_fast.ops.reference import reference_readout


@pytest.mark.parametrize(
    ("decoding", "batching"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 0.5, "top_k": 5}, {"seed": 1}),
        ({"do_sample": True, "num_return_sequences": 2}, {"seed": 1}),
    ],
    ids=str,
)
def test_generate_batch(model, decoding, batching):
    def generate():
        return model.generate_batch(PROMPTS, **generation(**decoding), **engine(**batching))

    plain, seen = generate(), []
    with attach(model, space=tiny.space(), think_end=None, on_trace=seen.append) as lens:
        results = generate()
    assert results.keys() == plain.keys()  # transformers 5.17 returns no further samples
    assert len(seen) == len(PROMPTS) * decoding.get("num_return_sequences", 1)
    assert lens.last == [output.ulens for output in results.values()]
    for name, output in results.items():
        assert output.generated_tokens == plain[name].generated_tokens
        assert_right(output, model)


def test_further_spaces(model):
    with attach(model, space=tiny.space(), think_end=None, extra=EXTRA):
        results = model.generate_batch(PROMPTS, **generation(), **engine())
    assert len(results) == len(PROMPTS)
    for output in results.values():
        assert_each_space_is_read_alone(output.ulens, model, output.prompt_ids)


def test_preempted_requests(model, monkeypatch):
    state = tf.generation.continuous_batching.requests.RequestState
    restart, restarts = state.create_equivalent_initial_request, []
    monkeypatch.setattr(
        state, "create_equivalent_initial_request", lambda s: restarts.append(1) or restart(s)
    )
    size = "page_size" if hasattr(tf.ContinuousBatchingConfig, "page_size") else "block_size"
    with attach(model, space=tiny.space(), think_end=None):
        results = model.generate_batch(
            [tiny.ids(f"number {i}") for i in range(4)],
            **generation(max_new_tokens=40, eos_token_id=-1),
            **engine(num_blocks=10, **{size: 8}),
        )
    assert restarts
    assert len(results) == 4
    for output in results.values():
        assert_right(output, model)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_marker(model, is_last):
    greedy = model.generate(torch.tensor(PROMPTS[2:3]), max_new_tokens=3)[0, -3:].tolist()
    settings = generation(eos_token_id=greedy[2]) if is_last else generation()
    with attach(model, space=tiny.space(), think_end=greedy[1:]):
        results = list(model.generate_batch(PROMPTS[1:3], **settings, **engine()).values())
    assert_right(results[0], model)
    assert_right(results[1], model, marker_at=2)
    assert results[1].ulens.finish_reason == ("stop" if is_last else "length")


def test_the_manager_with_streaming_and_cancelling(model, lens):
    with model.continuous_batching_context_manager(**generation(), **engine()) as manager:
        manager.add_request(PROMPTS[0], "gone", 5000, streaming=True, eos_token_id=-1)
        assert manager.get_result(timeout=60).ulens is None
        manager.cancel_request("gone")
        manager.add_request(PROMPTS[2], "kept", streaming=True)
        while not (output := manager.get_result(timeout=60)).is_finished():
            assert output.ulens is None
        [watcher] = lens._watchers
    assert not watcher._tracer._answers
    assert output.request_id == "kept"
    assert_right(output, model)


def test_a_step_keeps_no_scratch_memory_in_the_engines_pool(model, monkeypatch):
    def needs_scratch(inputs, out):
        kept.append(out.scratch(1)[1] is out.scratch(1)[1])
        reference_readout(inputs, out)

    kept = []
    monkeypatch.setitem(backends.KERNELS, "torch", needs_scratch)
    with attach(model, space=tiny.space(), think_end=None, backend="torch"):
        model.generate_batch(PROMPTS[:1], **generation(), **engine())
    assert set(kept) == {False}


@pytest.mark.large
def test_a_compiled_step(model, lens):
    compiling = tf.CompileConfig(backend="eager", mode=None)
    results = model.generate_batch(
        PROMPTS[:2],
        **generation(max_new_tokens=3),
        **engine(varlen_compile_config=compiling, decode_compile_config=compiling),
        warmup=False,
    )
    assert len(results) == 2
    for output in results.values():
        assert_right(output, model)


def test_a_persistent_manager(model):
    def generate():
        results = model.generate_batch(
            PROMPTS[:1], **generation(), **engine(), persistent_manager=True
        )
        return next(iter(results.values()))

    with attach(model, space=tiny.space(), think_end=None):
        first, second = generate(), generate()
    assert_right(first, model)
    assert_right(second, model)
    assert not hasattr(generate(), "ulens")
    with attach(model, space=tiny.space(), think_end=None):
        with pytest.raises(NotImplementedError, match="destroy_cached"):
            generate()
        model.destroy_cached_continuous_batching_manager()
        assert generate().ulens.score == first.ulens.score
