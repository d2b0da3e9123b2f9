"""Readings over given text, and further spaces during generation."""

import json

import numpy as np
import pytest
import torch

from tests.support import oracle, tiny
from tests.support.decoding import EXTRA, assert_each_space_is_read_alone
from ulens_fast import Trace, attach

TEXTS = ["Hi", "A longer text, with 中文.", "Another of some length."]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma4-multimodal", "qwen3.5"])
def test_each_text_reads_as_it_would_alone(name):
    model, space = tiny.model(name), tiny.space()
    for text, reading in zip(TEXTS, space.read(model, tiny.tokenizer(), TEXTS), strict=True):
        ids = tiny.ids(text)
        want = oracle.steps(model, space, ids[:1], ids[1:])
        for quantity in ("alignment", "cone", "shares"):
            np.testing.assert_allclose(getattr(reading, quantity), want[quantity], atol=2e-5)
        assert (reading.token_ids.tolist(), "".join(reading.tokens)) == (ids, text)
        assert reading["east"].tolist() == reading.alignment[:, 1].tolist()


def test_a_lens_reads_any_space_and_runs_no_block_above_it(lens, model):
    ids = tiny.ids(TEXTS[1])
    want = oracle.steps(model, EXTRA["lower"], ids[:1], ids[1:])["alignment"]
    assert lens.read([ids])[0].space_id == lens.space.id
    model.model.layers[1].register_forward_hook(lambda *_: pytest.fail("a later block ran"))
    [reading] = lens.read([ids], EXTRA["lower"], batch_tokens=1)
    np.testing.assert_allclose(reading.alignment, want, atol=2e-5)
    assert lens.read([]) == []


def test_bad_input_is_named(lens, model):
    for texts in ("text", tiny.batch("a", "b")):
        with pytest.raises(TypeError, match="must be a list"):
            lens.read(texts)
    with pytest.raises(ValueError, match="Text 0 starts with padding"):
        lens.read(tiny.batch("a", "bc")["input_ids"])
    with pytest.raises(ValueError, match="Text 1 is empty"):
        lens.read(["a", ""])
    with pytest.raises(ValueError, match="limit is 64"):
        tiny.space().read(tiny.model("gpt2"), tiny.tokenizer(), ["a" * 65])
    with pytest.raises(ValueError, match="width 8"):
        lens.read(["a"], tiny.space(width=8))
    with pytest.raises(KeyError, match="north"):
        lens.read(["a"])[0]["up"]
    with pytest.raises(TypeError, match="extra must be like"):
        attach(tiny.model(), tiny.tokenizer(), space=tiny.space(), extra=[tiny.space()])


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"compiled": True}], ids=str)
def test_further_spaces_are_read_beside_the_first(model, settings):
    before, inputs = oracle.attributes(model), tiny.batch("Hi", "Hello there")
    compiled = settings.get("compiled")
    with attach(model, tiny.tokenizer(), space=tiny.space(), extra=EXTRA) as lens:
        if compiled:
            torch.compiler.reset()
            model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
        options = {"cache_implementation": "static"} if compiled else settings
        model.generate(**inputs, max_new_tokens=4, **options)
        vars(model).pop("forward", None)
    assert oracle.attributes(model) == before
    for trace, prompt in zip(lens.last, oracle.unpadded(inputs), strict=True):
        saved = Trace.from_dict(json.loads(json.dumps(trace.to_dict())))
        assert_each_space_is_read_alone(saved, model, prompt)


def test_a_stream_has_the_further_spaces(model):
    with attach(model, tiny.tokenizer(), space=tiny.space(), extra=EXTRA) as lens:
        tokens = list(lens.stream(**tiny.batch("Hi"), max_new_tokens=3))
    assert_each_space_is_read_alone(tokens[-1].trace, model, tiny.ids("Hi"))
    streamed = [token.extra["same block"]["down"] for token in tokens]
    assert streamed == tokens[-1].trace.extra["same block"]["down"].tolist()


@pytest.mark.parametrize(
    "mode", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize("script", ["ab</think>", "ab</think>c"])
def test_further_spaces_keep_their_state_at_the_readout(model, script, mode):
    prompt, answer = tiny.ids("Hi"), tiny.ids(script)
    with attach(model, tiny.tokenizer(), space=tiny.space(), extra=EXTRA) as lens:
        forced = tiny.forced(script, prompt_length=2)
        model.generate(**tiny.batch("Hi"), **forced, **mode, max_new_tokens=len(answer))
    saved = Trace.from_dict(json.loads(json.dumps(lens.last[0].to_dict())))
    for label, space in EXTRA.items():
        want = oracle.steps(model, space, prompt, answer)["alignment"][3]
        np.testing.assert_allclose(saved.extra[label].readout_alignment, want, atol=1e-4)
