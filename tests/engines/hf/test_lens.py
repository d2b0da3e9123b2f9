"""Attaching, detaching, and life in a server."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf

from tests.support import oracle, tiny
from tests.support.decoding import INPUTS, ONE
from tests.support.tiny import with_adapters
from ulens_fast import Space, attach


def test_detach_leaves_the_model_as_it_was(model):
    before = oracle.attributes(model)
    lens = attach(model, tiny.tokenizer(), space=tiny.space())
    assert oracle.attributes(model) != before
    assert (lens.backend, lens.think_end) == ("cpu", [tiny.MARKER])
    model.generate(**ONE, max_new_tokens=2)
    lens.score([[1]], [[2]])
    lens.detach()
    lens.detach()
    assert oracle.attributes(model) == before
    assert len(lens.last[0]) == 2
    with pytest.raises(RuntimeError, match="detached"):
        lens.score([[1]], [[2]])


def test_attaching_twice_is_an_error(model, lens):
    with pytest.raises(RuntimeError, match="already has a lens"):
        attach(model, tiny.tokenizer(), space=tiny.space())


def test_a_wrapper_added_later_survives_detach(model, lens):
    inner = model.generate
    model.generate = later = lambda **kwargs: inner(**kwargs)
    lens.detach()
    assert model.generate is later
    with attach(model, tiny.tokenizer(), space=tiny.space()) as second:
        model.generate(**ONE, max_new_tokens=2)
    assert len(second.last[0]) == 2


def test_a_detached_model_is_freed_while_the_lens_and_traces_live():
    model = tiny.model()
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        model.generate(**ONE, max_new_tokens=2)
        lens.score([[1]], [[2]])
        list(lens.stream(**ONE, max_new_tokens=2))
    weight = weakref.ref(model.model.layers[tiny.BLOCK].mlp.up_proj.weight)
    del model
    gc.collect()
    assert weight() is None
    assert lens.last[0].tokens


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"space": tiny.space(width=16)}, ValueError, "width 16, but the model has 32"),
        ({"space": tiny.space(block=4)}, ValueError, "block 4, but the model has 4 blocks"),
        ({"space": Space(torch.eye(32, 1), ["one"], 1)}, ValueError, "two directions or more"),
        ({"space": torch.eye(32, 4)}, TypeError, "not Tensor"),
        ({"space": None, "tokenizer": None}, ValueError, "No tokenizer could be loaded"),
        ({"tokenizer": None}, ValueError, "think_end='auto' needs a tokenizer"),
        ({"tokenizer": "gpt2"}, TypeError, "not str"),
        ({"backend": "cuda"}, RuntimeError, "not available"),
        ({"on_trace": []}, TypeError, "on_trace"),
    ],
)
def test_a_refused_attach_changes_nothing(model, arguments, error, message):
    before = oracle.attributes(model)
    with pytest.raises(error, match=message):
        attach(model, **{"tokenizer": tiny.tokenizer(), "space": tiny.space(), **arguments})
    assert oracle.attributes(model) == before


def test_the_tokenizer_defaults_to_the_models_own(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    with attach(loaded, space=tiny.space(), think_end=tiny.MARKER) as lens:
        loaded.generate(**ONE, max_new_tokens=1)
    assert lens.last[0].tokens is None
    tiny.tokenizer().save_pretrained(tmp_path)
    assert attach(loaded, space=tiny.space()).think_end == [tiny.MARKER]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_call_leaves_nothing_stale_and_the_next_is_right(model, lens, error):
    def fail_at_the_third(input_ids, scores):
        if input_ids.shape[1] == 11:
            raise error
        return scores

    with pytest.raises(RuntimeError, match="has not called generate"):
        _ = lens.last
    model.generate(**ONE, max_new_tokens=2)
    with pytest.raises(error):
        model.generate(**INPUTS, max_new_tokens=5, logits_processor=[fail_at_the_third])
    with pytest.raises(RuntimeError, match="failed"):
        _ = lens.last
    model.generate(**ONE, max_new_tokens=4)
    oracle.assert_teacher_forced(lens.last[0], model, lens.space, oracle.unpadded(ONE)[0])


def test_generate_through_an_older_reference_is_not_mistaken_for_the_latest(model):
    generate = model.generate
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        model.generate(**ONE, max_new_tokens=2)
        generate(**INPUTS, max_new_tokens=2)
    with pytest.raises(RuntimeError, match="taken before attach"):
        _ = lens.last


@pytest.mark.parametrize("compiled", [False, True])
def test_threads_never_see_each_others_readings(model, lens, compiled):
    texts = ["one", "number two", "3"]
    together = threading.Barrier(len(texts), timeout=60)

    def generate(text):
        model.generate(**tiny.batch(text), max_new_tokens=6, suppress_tokens=[tiny.EOS])

    if compiled:
        # Dynamo is not safe for two threads at once, with or without a lens, so they take turns
        # in the decoder. They still overlap between the readout block and the head.
        turn = threading.Semaphore()
        model.model.register_forward_pre_hook(lambda *_: turn.acquire(timeout=60) and None)
        model.model.register_forward_hook(lambda *_: turn.release())
        torch.compiler.reset()
        model.model.layers[tiny.BLOCK].compile(backend="eager", dynamic=True)
        with ThreadPoolExecutor(1) as warm_up:
            list(warm_up.map(generate, texts))

    def wait_for_all(*_):
        together.wait()

    def answer(text):
        generate(text)
        together.wait()
        return lens.last[0]

    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    # Every thread passes the readout block before any reaches the head.
    with (
        model.lm_head.register_forward_pre_hook(wait_for_all),
        ThreadPoolExecutor(3) as pool,
    ):
        traces = list(pool.map(answer, texts))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
    for trace, text in zip(traces, texts, strict=True):
        oracle.assert_teacher_forced(trace, model, lens.space, tiny.ids(text))
    with pytest.raises(RuntimeError, match="has not called generate"):
        _ = lens.last


def test_the_model_may_be_used_from_inside_generate(model, lens):
    def meddle(input_ids, scores):
        model(input_ids[:, :2])
        model.generate(input_ids[:, :2], max_new_tokens=2)
        lens.score([[1, 2]], [[3]])
        return scores

    model.generate(**ONE, max_new_tokens=3, logits_processor=[meddle])
    oracle.assert_teacher_forced(lens.last[0], model, lens.space, oracle.unpadded(ONE)[0])


def test_a_processor_may_run_a_model_that_reuses_its_logits_memory(model, lens):
    def as_a_cuda_graph(_module, _inputs, logits):
        return memory.copy_(logits[:, -1:])

    def meddle(input_ids, scores):
        model(input_ids[:, :2])
        return scores

    memory = torch.empty(1, 1, model.config.vocab_size)
    with model.lm_head.register_forward_hook(as_a_cuda_graph):
        model.generate(**ONE, max_new_tokens=3, logits_processor=[meddle])
    oracle.assert_teacher_forced(lens.last[0], model, lens.space, oracle.unpadded(ONE)[0])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_is_unaffected(model, checkpointing):
    def gradients():
        model.zero_grad()
        model(ONE["input_ids"], labels=ONE["input_ids"], use_cache=False).loss.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    if checkpointing:
        model.gradient_checkpointing_enable()
    model.train()
    plain = gradients()
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        assert torch.equal(gradients(), plain)
        assert not lens._tap.slot.states


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_its_own_unattached_model(model, lens, duplicate):
    twin, other = duplicate(model), tiny.model(seed=1)
    twin.load_state_dict(other.state_dict())
    assert torch.equal(
        twin.generate(**ONE, max_new_tokens=4), other.generate(**ONE, max_new_tokens=4)
    )
    with pytest.raises(RuntimeError, match="has not called generate"):
        _ = lens.last
    with attach(twin, tiny.tokenizer(), space=tiny.space()) as second:
        twin.generate(**ONE, max_new_tokens=4)
    oracle.assert_teacher_forced(second.last[0], other, lens.space, oracle.unpadded(ONE)[0])


def test_a_data_parallel_replica_runs_its_own_weights(model, lens):
    replica = model.model.layers[tiny.BLOCK]._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_a_replaced_block_is_an_error(model, lens):
    model.model.layers[tiny.BLOCK] = tiny.model().model.layers[tiny.BLOCK]
    with pytest.raises(RuntimeError, match="attach again"):
        model.generate(**ONE, max_new_tokens=1)
    with pytest.raises(RuntimeError, match="attach again"):
        lens.score([[1]], [[2]])


def test_an_adapter_for_each_row_with_the_callers_space(model):
    adapted, names = with_adapters(model), ["other", "default"]
    with attach(adapted, tiny.tokenizer(), space=tiny.space()) as lens:
        with pytest.raises(NotImplementedError, match="adapter_names"):
            adapted.generate(**INPUTS, adapter_names=names, num_beams=2, max_new_tokens=3)
        adapted.generate(**INPUTS, adapter_names=names, max_new_tokens=3)
    for trace, prompt, name in zip(lens.last, oracle.unpadded(INPUTS), names, strict=True):
        adapted.set_adapter(name)
        oracle.assert_teacher_forced(trace, adapted, lens.space, prompt)


def test_save_pretrained_writes_the_same_files(model, tmp_path):
    model.save_pretrained(tmp_path / "plain")
    with attach(model, tiny.tokenizer(), space=tiny.space()):
        model.save_pretrained(tmp_path / "attached")
    plain, attached = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("plain", "attached")
    )
    assert plain == attached


@pytest.fixture
def small_default_fit(monkeypatch):
    fit = Space.fit
    monkeypatch.setattr(
        Space, "fit", lambda *args: fit(*args, words=tiny.WORDS, corpus=tiny.CORPUS)
    )


def test_a_fitted_space_is_not_used_with_another_adapter(model, small_default_fit):
    adapted = with_adapters(model)
    with attach(adapted, tiny.tokenizer()) as lens:
        adapted.set_adapter("other")
        with pytest.raises(RuntimeError, match="adapters have changed"):
            adapted.generate(**ONE, max_new_tokens=1)
        adapted.set_adapter("default")
        with adapted.disable_adapter(), pytest.raises(RuntimeError, match="adapters have changed"):
            lens.score([[1]], [[2]])
        with pytest.raises(RuntimeError, match="adapters have changed"):
            adapted.generate(**ONE, max_new_tokens=1, adapter_names=["other"])
        adapted.generate(**ONE, max_new_tokens=1)
    adapted.set_adapter("other")
    with attach(adapted, tiny.tokenizer()) as second:
        assert second.space.id != lens.space.id


def test_a_fitted_space_is_not_used_after_training_but_the_callers_own_is(model, small_default_fit):
    def train():
        model(ONE["input_ids"], labels=ONE["input_ids"]).loss.backward()
        torch.optim.AdamW(model.parameters(), fused=True).step()  # which bumps no version counter

    with attach(model, tiny.tokenizer()) as lens:
        model.load_state_dict(copy.deepcopy(model.state_dict()))  # the same values are no change
        model.generate(**ONE, max_new_tokens=1)
        train()
        with pytest.raises(RuntimeError, match=r"space=lens\.space"):
            model.generate(**ONE, max_new_tokens=1)
    with attach(model, tiny.tokenizer(), space=lens.space) as own:
        train()
        model.generate(**ONE, max_new_tokens=1)
    oracle.assert_teacher_forced(own.last[0], model, own.space, oracle.unpadded(ONE)[0])


def test_a_release_of_transformers_without_a_private_part_is_refused_by_name(model, monkeypatch):
    before = oracle.attributes(model)
    monkeypatch.delattr(tf.GenerationMixin, "_get_stopping_criteria")
    with pytest.raises(NotImplementedError, match=r"_get_stopping_criteria.*of transformers"):
        attach(model, tiny.tokenizer(), space=tiny.space())
    assert oracle.attributes(model) == before


@pytest.mark.parametrize("wants_dict", [False, True])
def test_a_failure_to_score_costs_only_the_traces(model, lens, monkeypatch, caplog, wants_dict):
    inputs = {"inputs": torch.tensor([[1, 2, 3]]), "max_new_tokens": 4, "num_beams": 2}
    want = model.generate(**inputs)
    monkeypatch.setattr("ulens_fast.core.scorer.Scorer.trace", lambda *_: 1 / 0)
    got = model.generate(**inputs, return_dict_in_generate=wants_dict)
    assert torch.equal(got.sequences if wants_dict else got, want)
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(RuntimeError, match="scoring them raised ZeroDivisionError"):
        _ = lens.last
