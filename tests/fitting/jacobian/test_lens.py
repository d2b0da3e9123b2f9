"""`JacobianLens`: its fit, merging, and decoding."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import oracle, tiny
from ulens_fast import JacobianLens, Space, UnsupportedModelError


def fit(model, **options):
    return JacobianLens.fit(model, tiny.tokenizer(), **{"corpus": tiny.CORPUS, **options})


@pytest.fixture(scope="module")
def want(tmp_path_factory):
    """An uninterrupted fit of blocks 0 and 2, in one process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ULENS_FAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        return fit(tiny.model(), blocks=[0, 2])


def assert_close(matrix, want):
    assert (matrix - want).abs().max() < 2e-5 * want.abs().max()


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "gemma4"])
def test_each_block_equals_a_brute_force_jacobian(name, passes):
    model, corpus = tiny.model(name), [tiny.CORPUS[0][:22], tiny.CORPUS[0][:19]]
    lens = fit(model, blocks=[2, 0, 3], corpus=corpus)
    assert (lens.blocks, lens.n_prompts, sum(passes)) == ((0, 2, 3), 2, 2 * tiny.WIDTH)
    for block in (0, 2):
        assert_close(lens[block], oracle.lens(model, block, tiny.tokenizer(), corpus))
    assert_close(lens[3], torch.eye(tiny.WIDTH))


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_the_r_lens_equals_the_jacobian_of_code_with_the_stop_gradients(name):
    model, corpus = tiny.model(name), [tiny.CORPUS[0][:21]]
    before = oracle.attributes(model)
    lens = fit(model, blocks=[0, 1], corpus=corpus, r_lens=True)
    for block in lens.blocks:
        want = oracle.lens(oracle.with_r_rules(model), block, tiny.tokenizer(), corpus)
        assert_close(lens[block], want)
    assert oracle.attributes(model) == before
    assert (lens[0] - fit(model, blocks=[0], corpus=corpus)[0]).abs().max() > 0.1


@pytest.mark.parametrize(("name", "why"), [("gpt2", "RMSNorm"), ("mixtral", "dense MLP")])
def test_the_r_lens_refuses_a_block_that_its_rules_do_not_cover(name, why):
    with pytest.raises(UnsupportedModelError, match=why):
        fit(tiny.model(name), r_lens=True)


@pytest.mark.parametrize("stop_after", [1, 4, 6])
def test_a_resumed_fit_equals_an_uninterrupted_one(
    model, want, passes, stop_after, cache, tmp_path
):
    passes.interrupt_after(stop_after)
    with pytest.raises(KeyboardInterrupt):
        fit(model, blocks=[0, 2])
    del passes.before
    fit(model, blocks=[0, 2], r_lens=True).save(tmp_path / "r.pt")  # from a checkpoint of its own
    resumed = fit(model, blocks=[0, 2])
    assert all(resumed[block].equal(want[block]) for block in (0, 2))
    with pytest.raises(OSError):
        resumed.save(tmp_path / "absent" / "lens.pt")
    fit(model, blocks=[0, 2]).save(tmp_path / "lens.pt")  # the work is kept until it is saved
    assert sum(passes) == 2 * 3 * tiny.WIDTH
    assert not list(cache.glob("*.partial"))


@pytest.mark.launches
def test_two_ranks_under_torchrun_equal_one_process(model, want, tmp_path):
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "corpus.txt").write_text("\n".join(tiny.CORPUS))
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = "-m ulens_fast fit --model model --dtype float32 --device cpu --corpus corpus.txt"
    done = subprocess.run(
        [sys.executable, *f"{launch} {command} --blocks 0,2 --save-lens lens.pt".split()],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert f"{2 * tiny.WIDTH}/{2 * tiny.WIDTH}" in done.stderr  # the first rank's two of three
    shared = JacobianLens.load(tmp_path / "lens.pt")
    assert shared.n_prompts == 3
    for block in (0, 2):
        assert_close(shared[block], want[block])


def test_merging_weighs_by_prompts(model):
    parts = [fit(model, corpus=tiny.CORPUS[:1]), fit(model, corpus=tiny.CORPUS[1:])]
    merged = JacobianLens.merge(parts)
    assert merged.n_prompts == 3
    assert_close(merged[tiny.BLOCK], fit(model)[tiny.BLOCK])
    for other, why in [
        (fit(model, r_lens=True), "r_lens"),
        (fit(model, blocks=[1]), "blocks"),
        (fit(tiny.model(seed=1)), "weights"),
        (JacobianLens({tiny.BLOCK: torch.eye(3)}, 1), "width"),
        (JacobianLens({tiny.BLOCK: torch.eye(tiny.WIDTH)}), "how many prompts"),
    ]:
        with pytest.raises(ValueError, match=why):
            JacobianLens.merge([merged, other])


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_a_space_from_a_lens_equals_an_exact_fit(name):
    model, options = tiny.model(name), {"words": tiny.WORDS, "block": 1}
    space = Space.from_lens(fit(model, blocks=[1, 2]), model, tiny.tokenizer(), **options)
    want = Space.fit(model, tiny.tokenizer(), corpus=tiny.CORPUS, exact=True, **options)
    torch.testing.assert_close(space.basis, want.basis, atol=1e-5, rtol=0)
    assert (space.block, space.names) == (1, want.names)


def test_the_stored_gain_is_the_norms_weight_without_its_one():
    model = tiny.model("qwen3.5")
    corpus, weight = [tiny.CORPUS[0][:21]], model.model.norm.weight
    lens = fit(model, corpus=corpus)
    for gain, factor in (("stored", weight), ("applied", 1 + weight)):
        space = Space.from_lens(lens, model, tiny.tokenizer(), words=tiny.WORDS, gain=gain)
        want = oracle.basis(model, tiny.tokenizer(), tiny.WORDS, corpus, tiny.BLOCK, factor)
        assert oracle.lowest_cosine(space, want) > 0.99999


@pytest.mark.parametrize("logit_lens", [False, True])
def test_top_words_are_the_final_norm_and_head_of_the_carried_state(logit_lens):
    model = tiny.model("gpt2")
    lens, state = fit(model), oracle.states(model, tiny.BLOCK, tiny.ids("Hello"))[-1].float()
    carried = state if logit_lens else lens[tiny.BLOCK] @ state
    norm, head = model.transformer.ln_f, model.lm_head
    turning = torch.layer_norm(carried, [tiny.WIDTH], norm.weight, eps=0)
    for direction, normed, scale in ((False, norm(carried), 1), (True, turning, 1e-6)):
        options = {"count": 3, "logit_lens": logit_lens, "direction": direction}
        words, logits = zip(
            *lens.top_words(scale * state, model, tiny.tokenizer(), **options), strict=True
        )
        want = head(normed)[: len(tiny.tokenizer())].topk(3)
        assert list(words) == [tiny.tokenizer().decode([token]) for token in want.indices]
        assert logits == pytest.approx(want.values.tolist(), rel=1e-4)


def test_bad_arguments_are_named(model):
    lens = JacobianLens({0: torch.eye(tiny.WIDTH), 1: torch.eye(tiny.WIDTH)})
    for call, message in [
        (lambda: fit(model, blocks=[4]), "from 0 to 3"),
        (lambda: fit(model, blocks=[]), "empty"),
        (lambda: lens.top_words(torch.ones(32), model, tiny.tokenizer()), r"no block 2.*\[0, 1\]"),
        (lambda: lens.top_words(torch.ones(3), model, tiny.tokenizer(), block=0), "32 finite"),
        (lambda: Space.from_lens(lens, model, tiny.tokenizer(), gain="raw"), "'raw'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
