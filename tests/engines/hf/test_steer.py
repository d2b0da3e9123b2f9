"""`steer`, against a copy of the model with hooks at fixed positions."""

import contextlib

import numpy as np
import pytest
import torch

from tests.support import oracle, tiny
from ulens_fast import Space, attach, steer
from ulens_fast.engines.hf.steer import default_blocks

SPACES = [tiny.space(block=block, seed=block + 5) for block in (0, 1, 2)]
ALPHAS = {"east": 0.4, "west": -0.2}
INPUTS = tiny.batch("Hi", "Hello there")
PROMPTS = oracle.unpadded(INPUTS)


def reference(model, prompt, window):
    positions = range(len(prompt)) if window is None else [len(prompt) + i for i in window]
    return oracle.steered(model, SPACES, ALPHAS, positions)


@pytest.mark.parametrize("window", [None, range(1, 3)], ids=["prompt", "window"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("bloom", {}),
        ("qwen3.5", {}),
        ("llama", {"use_cache": False}),
        ("llama", {"cache_implementation": "static"}),
        ("llama", {"prefill_chunk_size": 5}),
        ("llama", {"num_beams": 2}),
    ],
    ids=str,
)
def test_each_row_of_a_padded_batch_is_steered_where_it_should_be(name, settings, window):
    model = tiny.model(name)
    with (
        attach(model, space=tiny.space(), think_end=None) as lens,
        steer(model, ALPHAS, spaces=SPACES, window=window),
    ):
        model.generate(**INPUTS, max_new_tokens=6, **settings)
    for trace, prompt in zip(lens.last, PROMPTS, strict=True):
        oracle.assert_teacher_forced(trace, reference(model, prompt, window), lens.space, prompt)


@pytest.mark.parametrize("window", [None, range(1, 3)], ids=["prompt", "window"])
@pytest.mark.parametrize(
    "how",
    [
        "lookup",
        "embeddings",
        "guidance",
        "stream",
        pytest.param("compiled", marks=pytest.mark.large),
    ],
)
def test_other_ways_of_decoding_choose_the_tokens_of_the_steered_model(model, how, window):
    prompt = tiny.ids("abcabcabc")
    ids, plain = torch.tensor([prompt]), {"max_new_tokens": 6, "use_cache": True}
    steered = reference(model, prompt, window)
    want = steered.generate(ids, max_new_tokens=6, use_cache=False)[0, len(prompt) :].tolist()
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        with steer(model, ALPHAS, spaces=SPACES, window=window):
            if how == "lookup":
                model.generate(ids, prompt_lookup_num_tokens=3, **plain)
            elif how == "embeddings":
                model.generate(inputs_embeds=model.get_input_embeddings()(ids), **plain)
            elif how == "guidance":
                model.generate(ids, guidance_scale=1 + 1e-6, **plain)
            elif how == "stream":
                list(lens.stream(input_ids=ids, **plain))
            else:
                torch.compiler.reset()
                patched = model.forward
                model.forward = torch.compile(patched, backend="eager", fullgraph=True)
                model.generate(ids, cache_implementation="static", **plain)
                model.forward = patched
        assert lens.last[0].token_ids.tolist() == want
        oracle.assert_teacher_forced(lens.last[0], steered, lens.space, prompt)


@pytest.mark.parametrize("steer_first", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_it_works_with_attach_in_any_order_and_leaves_nothing(model, steer_first, nested):
    before, prompt, window = oracle.attributes(model), PROMPTS[1], range(0, 9)
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    contexts = [
        lambda: attach(model, tiny.tokenizer(), space=tiny.space()),
        lambda: steer(model, ALPHAS, spaces=SPACES, window=window),
    ][:: -1 if steer_first else 1]
    lens = [first.enter_context(contexts[0]()), second.enter_context(contexts[1]())][steer_first]
    # It ends on the marker, which takes one more pass to read.
    script = tiny.forced("hm</think>", prompt_length=len(prompt))
    model.generate(torch.tensor([prompt]), max_new_tokens=3, **script)
    traces = [*lens.last, *lens.score([prompt], [tiny.ids("hm</think>")])]
    for stack in (second, first) if nested else (first, second):
        stack.close()
    assert oracle.attributes(model) == before
    for trace in traces:
        oracle.assert_teacher_forced(trace, reference(model, prompt, window), lens.space, prompt, 2)


def test_a_plain_pass_and_a_text_that_is_read_count_as_a_prompt(model):
    prompt, space = PROMPTS[1], tiny.space(block=3)
    ids, steered = torch.tensor([prompt]), reference(model, prompt, None)
    with steer(model, ALPHAS, spaces=SPACES):
        torch.testing.assert_close(model(ids).logits, steered(ids).logits, atol=1e-4, rtol=0)
        [reading] = space.read(model, None, [prompt])
    want = oracle.steps(steered, space, prompt[:1], prompt[1:])["alignment"]
    np.testing.assert_allclose(reading.alignment, want, atol=2e-5)


def test_a_fit_is_never_steered(model, cache, monkeypatch):
    options = {"words": tiny.WORDS, "corpus": tiny.CORPUS}
    with steer(model, ALPHAS, spaces=SPACES):
        inside = Space.fit(model, tiny.tokenizer(), **options)
    monkeypatch.setenv("ULENS_FAST_CACHE", str(cache / "other"))
    assert inside.id == Space.fit(model, tiny.tokenizer(), **options).id


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("window", [None, range(8)], ids=["prompt", "window"])
def test_an_alpha_of_zero_leaves_the_tokens_unchanged(model, window, dtype):
    def sample():
        torch.manual_seed(0)
        return model.to(dtype).generate(**INPUTS, max_new_tokens=12, do_sample=True)

    want = sample()
    with steer(model, {"east": 0}, spaces=SPACES, window=window):
        assert sample().equal(want)


def test_a_larger_alpha_raises_the_categorys_alignment_downstream(model):
    tokenizer, options = tiny.tokenizer(), {"words": tiny.WORDS, "corpus": tiny.CORPUS}
    *below, above = Space.fit_blocks(model, tokenizer, range(4), **options)
    for name in above.names:
        means = []
        for alpha in (-0.1, 0, 0.1, 0.3):
            with steer(model, {name: alpha}, spaces=below):
                means.append(above.read(model, tokenizer, tiny.CORPUS[2:3])[0][name].mean())
        assert (np.diff(means) > 0.02).all()


def test_the_default_blocks_are_the_papers_at_its_depth():
    assert default_blocks(64) == range(32, 55)
    assert all(default_blocks(depth)[-1] < depth for depth in range(1, 9))


@pytest.mark.parametrize(
    ("alphas", "options", "message"),
    [
        ({"up": 0.1}, {"spaces": SPACES}, r"no category 'up'.*'north'"),
        ({"anger": 0.1}, {}, r"no category 'anger'.*'ambiguity'"),
        ({"east": float("nan")}, {"spaces": SPACES}, "must be a number"),
        (ALPHAS, {"spaces": SPACES, "blocks": [3]}, "No space is for block 3"),
        (ALPHAS, {"spaces": SPACES, "blocks": range(2, 6)}, "from 0 to 3"),
        (ALPHAS, {"spaces": [*SPACES, tiny.space()]}, "Two of the spaces"),
        (ALPHAS, {"spaces": [tiny.space(width=8)]}, "width 8"),
        (ALPHAS, {"spaces": SPACES, "window": (0, 50)}, r"like range\(0, 50\)"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(model, alphas, options, message):
    before = oracle.attributes(model)
    with pytest.raises(ValueError, match=message), steer(model, alphas, **options):
        pass
    assert oracle.attributes(model) == before


def test_what_cannot_be_steered_is_refused(model):
    earlier = model.generate
    with steer(model, ALPHAS, spaces=SPACES):
        with pytest.raises(RuntimeError, match="before steer"):
            earlier(**INPUTS)
        with pytest.raises(NotImplementedError, match="continuous batching"):
            model.generate_batch([PROMPTS[0]])
        with pytest.raises(NotImplementedError, match="token healing"):
            model.generate(**INPUTS, token_healing=True, tokenizer=tiny.tokenizer())
