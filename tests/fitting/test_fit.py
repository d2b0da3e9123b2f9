"""`Space.fit`: the estimator, its side effects, and its input."""

import functools
import json
import warnings

import pytest
import torch

from tests.support import oracle, tiny
from tests.support.fits import fit, uncached
from ulens_fast import Space
from ulens_fast.fitting import pullback
from ulens_fast.fitting.corpus import tokenize_corpus
from ulens_fast.fitting.fit import Recipe, fit_directions
from ulens_fast.fitting.gradient_check import CHECKED_TOKENS
from ulens_fast.fitting.words import read_words


def assert_same(space, other):
    torch.testing.assert_close(space.basis, other.basis, atol=2e-5, rtol=0)


@functools.cache
def usual(name="llama"):
    """The default fit of a fresh tiny model, made once."""
    return uncached(tiny.model(name))


@functools.cache
def jacobian_of(passage):
    return oracle.jacobian(tiny.model(), tiny.BLOCK, tiny.ids(tiny.CORPUS[passage]))


def test_exact_fit_on_prompts_of_unlike_length(model):
    want = oracle.basis(
        model, tiny.tokenizer(), tiny.WORDS, tiny.CORPUS, tiny.BLOCK, model.model.norm.weight
    )
    space = fit(model, exact=True)
    assert oracle.lowest_cosine(space, want) > 0.99999
    assert space.names == ("first", "second", "third")
    assert (space.provenance["prompts"], space.provenance["dropped_words"]) == (3, ["several"])


@pytest.mark.parametrize("full", [False, True])
def test_a_fit_weighs_words_by_their_norms_on_the_longest_prompt(model, full):
    words = {"x": {"anchors": ["a", "b"], "poles": ["c"]}}
    lenses = [jacobian_of(passage) for passage in (2, 0, 3)]
    v = (model.lm_head.weight[tiny.ids("abc")] * model.model.norm.weight).detach().double()
    weights = torch.tensor([0.5, 0.5, -1]) / (v @ lenses[0]).norm(dim=1)
    want = weights @ v @ sum(lenses)
    space = fit(model, words=words, full=full)
    assert oracle.lowest_cosine(space, (want / want.norm())[:, None]) > 0.99999


def test_the_blocks_below_run_once_for_each_prompt_and_without_a_graph(model):
    calls = []
    model.model.layers[tiny.BLOCK].mlp.register_forward_hook(
        lambda _m, _a, output: calls.append((output.shape[:2], output.requires_grad))
    )
    fit(model, exact=True)
    read = sum(prompts * tokens for (prompts, tokens), _ in calls if tokens > 1)
    assert read == sum(len(tiny.CORPUS[i]) - 1 for i in (0, 2, 3)) + CHECKED_TOKENS
    assert not any(graph for _, graph in calls)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_model_and_the_random_state_are_untouched(context):
    want = usual("gpt2")
    model = tiny.model("gpt2").train()  # with dropout
    model.transformer.h[0].eval().requires_grad_(False)
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)

    def snapshot():
        weights = [
            (w.tolist(), w.requires_grad, w.grad is not None and w.grad.tolist())
            for w in model.parameters()
        ]
        modes = [module.training for module in model.modules()]
        return weights, modes, torch.get_rng_state().tolist(), oracle.attributes(model)

    before = snapshot()
    with context():
        grad_mode = torch.is_grad_enabled()
        assert_same(fit(model), want)
        assert torch.is_grad_enabled() == grad_mode
    assert snapshot() == before


def test_a_model_made_under_inference_mode():
    want = usual()
    with torch.inference_mode():
        frozen = tiny.model()
        assert_same(uncached(frozen), want)
    assert all(weight.is_inference() for weight in frozen.parameters())


def test_another_default_device(model):
    with torch.device("meta"):
        space = fit(model)
    assert_same(space, usual())


def test_autocast_does_not_reach_the_fit(model):
    with torch.autocast("cpu"):
        space = uncached(model)
    assert_same(space, usual())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(model, dtype):
    assert oracle.lowest_cosine(usual(), uncached(model.to(dtype)).basis) > 0.99


@pytest.mark.parametrize(("exact", "stop_after"), [(True, 1), (True, 3), (False, 1), (False, 2)])
def test_an_interrupted_fit_resumes_with_no_pass_repeated(model, passes, exact, stop_after, cache):
    want = uncached(model, full=True, exact=exact)
    total = sum(passes)
    assert total == (12 * 3 if exact else 12 + 3 * 2)
    passes.clear()

    passes.interrupt_after(stop_after)
    with pytest.raises(KeyboardInterrupt):
        fit(model, full=True, exact=exact)
    del passes.before
    assert_same(fit(model, full=True, exact=exact), want)
    assert sum(passes) == total
    assert not list(cache.glob("*.partial"))


def test_a_checkpoint_that_cannot_be_written_warns_once(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(pullback, "_CHECKPOINT_SECONDS", -1.0)  # save after every pass
    monkeypatch.setattr(pullback, "_WORK_PER_SAVE", 0)
    recipe = Recipe.of(model, tiny.tokenizer(), tiny.WORDS, tiny.CORPUS)
    directions, _ = fit_directions(recipe, tmp_path / "absent" / "fit.partial")
    assert caplog.text.count("will not resume if it is stopped") == 1
    assert directions.equal(fit_directions(recipe)[0])


def test_batches_shrink_when_memory_runs_out(model, passes):
    want = usual()
    passes.clear()

    def two_at_most(size):
        if size > 2:
            raise torch.OutOfMemoryError

    passes.before = two_at_most
    assert_same(fit(model), want)
    assert max(passes) == 2


def test_batches_start_small_when_memory_is_short(model, passes, monkeypatch):
    monkeypatch.setattr(pullback.psutil, "virtual_memory", lambda: type("", (), {"available": 1}))
    fit(model)
    assert set(passes) == {1}


@pytest.mark.parametrize(("full", "total"), [(True, 12 + 3 * 2), (False, 12 + 3 * 3)])
def test_progress_goes_to_stderr_with_a_time_estimate(model, capsys, full, total):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit(model, full=full)
    printed = capsys.readouterr()
    assert not printed.out
    assert f"{total}/{total} [00:" in printed.err
    assert "<00:00" in printed.err


def sides(anchors, poles):
    return {"anchors": list(anchors), "poles": list(poles)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"words": {"x": sides(["several"], "a")}},
            "'x' has no single-token word among its anchors",
        ),
        ({"words": {"x": sides("a", [])}}, "'x' has no poles"),
        ({"words": {"x": sides("ab", "ba")}}, "'x' cancel"),
        (
            {
                "words": {
                    "x": sides("a", "b"),
                    "y": sides("b", "c"),
                    "w": sides("d", "e"),
                    "z": sides("c", "a"),
                }
            },
            r"\['x', 'y', 'z'\] are linearly dependent",
        ),
        ({"words": {"x": {"anchors": "ab", "poles": ["c"]}}}, "must be a list of words"),
        ({"words": {"x": sides([False], "a")}}, "must be a list of words"),
        ({"words": {"x": {"anchors": ["a"]}}}, '"anchors" and "poles"'),
        ({"words": {"x": ["a"]}}, "'x' must be an object"),
        ({"words": {}}, "from 1 to 32"),
        ({"corpus": ["too short", ""]}, "no usable passage.* the longest of 2 has 9"),
        ({"corpus": []}, "no usable passage"),
        ({"corpus": ["fine", 7]}, "Passage 2"),
        ({"corpus": iter(lambda: "without end", None)}, "limit of 100,000"),
        ({"block": 4}, "from 0 to 3"),
        ({"block": -1}, "not -1"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        fit(model, **options)


def test_another_models_tokenizer_is_named():
    with pytest.raises(ValueError, match="model has 100 tokens"):
        fit(tiny.model(vocab_size=100, pad_token_id=0, eos_token_id=1))


def test_weights_that_give_nan_are_named(model):
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        fit(model)


def test_files_as_people_save_them(model, tmp_path):
    def save(name, text):
        (tmp_path / name).write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
        return tmp_path / name

    words = json.dumps(tiny.WORDS, indent=1).replace("anchors", "Anchors").replace('"a"', '" a"')
    lines = "\n\n".join(json.dumps({"Text": text}) for text in tiny.CORPUS)
    want = fit(model).id
    assert fit(model, words=save("w.json", words), corpus=save("c.JSONL", lines)).id == want
    assert fit(model, corpus=str(save("c.txt", " \n\n".join(tiny.CORPUS)))).id == want


@pytest.mark.parametrize(
    ("option", "name", "content", "message"),
    [
        ("words", "w.json", b'{"x": 1, "x": 2}', "'x' twice"),
        ("words", "w.json", b"{", "not valid JSON"),
        ("words", "w.json", b'{"x": {"anchors": [false], "poles": ["a"]}}', "in quotes"),
        ("words", "w.yaml", b"- a\n- b", "must map"),
        ("words", "w.yaml", b"", "must map"),
        ("words", "w.yaml", b"anchors: [a]\npoles: [b]", "'anchors' must be an object"),
        ("words", "w.yaml", b"x:\n  anchors: [a]\n  poles:", "'x' has no poles"),
        ("words", "w.yaml", b"x:\n  anchors: a, b\n  poles: [c]", "must be a list"),
        ("words", "w.yaml", b"x:\n  anchors: [a]\n  anchors: [b]", "line 3 gives 'anchors' twice"),
        ("words", "w.yaml", b"x:\n\tanchors: [a]", "not valid YAML"),
        ("corpus", "c.jsonl", b'{"text": "a"}\n\n{"body": "b"}', "line 3"),
        ("corpus", "c.txt", "text".encode("utf-16"), "UTF-8"),
        ("corpus", "c.csv", b"text\nhello", r"\.txt file"),
    ],
)
def test_a_bad_file_is_named(model, tmp_path, option, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        fit(model, **{option: tmp_path / name})


def test_yaml_keeps_bare_words_as_they_were_written(tmp_path):
    text = "No:\r\n  Anchors: [false, no, Off, null, 1.0]\r\n\r\n  poles:\r\n  - yes\r\n  -\r\n"
    (tmp_path / "w.YML").write_text(text, encoding="utf-8-sig", newline="")
    want = sides(["false", "no", "Off", "null", "1.0"], ["yes"])
    assert read_words(tmp_path / "w.YML") == {"No": want}


def test_the_shipped_words_go_by_name():
    assert list(read_words("emotions")) == ["anger", "sadness", "fear", "negative"]
    assert read_words("uncertainty") == read_words(None)
    with pytest.raises(FileNotFoundError, match="emotions"):
        read_words("moods")


def test_a_cached_space_lists_the_words_that_were_dropped_this_time(model):
    words = {**tiny.WORDS, "third": sides(["k", "many"], "la")}
    first, second = fit(model), fit(model, words=words)
    assert first.id == second.id
    assert second.provenance["dropped_words"] == ["many", "several"]


def test_the_cosines_are_those_of_the_categories_before_they_are_made_orthogonal(model):
    space = fit(model, exact=True)
    alone = [fit(model, words={name: w}, exact=True).basis for name, w in tiny.WORDS.items()]
    directions = torch.cat(alone, dim=1)
    cosines = torch.tensor(space.provenance["cosines"])
    torch.testing.assert_close(cosines, directions.T @ directions, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "cosine"), [({"exact": True}, 0.99999), ({"full": True}, 0.99), ({}, 0.99)]
)
def test_several_blocks_take_the_passes_of_one(model, passes, kind, cosine):
    options = {"words": tiny.WORDS, "corpus": tiny.CORPUS, **kind}
    alone = [fit(model, block=block, **kind) for block in (0, 1, 3)]
    for_one = sum(passes) // 3
    passes.clear()
    for _ in range(2):  # the second time from the cache
        spaces = Space.fit_blocks(model, tiny.tokenizer(), [3, 0, 1], **options)
        assert sum(passes) == for_one
        for space, want in zip(spaces, alone, strict=True):
            assert space.block == want.block
            assert oracle.lowest_cosine(space, want.basis) > cosine


def test_the_shipped_corpus_has_a_hundred_distinct_passages():
    prompts = tokenize_corpus(None, tiny.tokenizer(), 128)
    assert len({tuple(prompt) for prompt in prompts}) == 100
