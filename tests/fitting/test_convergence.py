"""The default fit stops when two halves agree, and at the same basis wherever it runs."""

import functools
import itertools
import random
import string

import numpy as np
import pytest
import torch

from tests.support import oracle, tiny
from tests.support.fits import fit, uncached
from ulens_fast import Policy, Space, attach
from ulens_fast.fitting import pullback
from ulens_fast.fitting.fit import converged_mean
from ulens_fast.fitting.words import space_along

_draw = random.Random(0)
CORPUS = ["".join(_draw.choices(string.ascii_lowercase, k=19 + n % 3)) for n in range(60)]


def noisy_model():
    """Its passages differ by about as much as a real model's."""
    return tiny.model(initializer_range=0.25)


@functools.cache
def noisy_space():
    return uncached(noisy_model(), corpus=CORPUS)


class Pulled:
    """Stands in for a `Checkpoint` over passages [P, K, D] that were already pulled back."""

    def __init__(self, passages):
        self.passages, self.read = passages, []

    def expect(self, *_):
        pass

    def sum(self, _name, _cotangents, prompts):
        self.read += (numbers := [number for [number] in prompts])
        return self.passages[numbers].sum(0)[None]

    def fit(self):
        prompts = [[number] for number in range(len(self.passages))]
        [total], [record] = converged_mean(self, self.passages[0], prompts)
        return space_along(total, list("abcd"), 0, record | {"recipe": "one"})


TRUTH = torch.eye(4, 256, dtype=torch.float64)


def noise(count, seed=0):
    """Of length 1 for each passage and category."""
    return torch.from_numpy(np.random.default_rng(seed).normal(size=(count, 4, 256))) / 16


def test_it_stops_early_and_close_to_the_whole_corpus(passes):
    model = noisy_model()
    space = fit(model, corpus=CORPUS)
    made = space.provenance
    assert (made["estimator"], made["converged"]) == ("sampled", True)
    assert 16 < made["prompts"] < 50
    assert sum(passes) == 12 + 3 * made["prompts"]
    assert oracle.lowest_cosine(space, fit(model, corpus=CORPUS, full=True).basis) > 0.99


@pytest.mark.parametrize("spread", [0.6, 1.0, 2.0])
def test_the_agreement_and_the_passages_are_what_the_noise_implies(spread):
    """Halves of n passages with this noise have a cosine of 1 / (1 + 2 spread^2 / n)."""
    space = Pulled(TRUTH + spread * noise(1000)).fit()
    count = space.provenance["prompts"]
    assert 1 <= count / (2 * spread**2 * 0.97 / 0.03) < 1.5
    assert 1 - space.provenance["agreement"] == pytest.approx(2 * spread**2 / count, rel=0.25)
    assert oracle.lowest_cosine(space, TRUTH.T) > 0.99


def test_passages_that_agree_at_once_are_still_sixteen():
    assert Pulled(TRUTH + 0.01 * noise(1000)).fit().provenance["prompts"] == 16


def test_a_corpus_in_order_of_topic_is_read_throughout():
    topics = noise(10, seed=1).repeat_interleave(100, dim=0)
    pulled = Pulled(TRUTH + 0.6 * topics + 0.1 * noise(1000))
    want = oracle.orthonormal(pulled.passages.sum(0).numpy())
    assert oracle.lowest_cosine(pulled.fit(), want) > 0.985
    assert len(set(pulled.read)) == len(pulled.read) < 100


def test_a_fit_that_never_converges_takes_every_passage_alike_and_says_so():
    pulled = Pulled(TRUTH + 10 * noise(1000))
    space = pulled.fit()
    assert sorted(pulled.read) == list(range(1000))
    assert (space.provenance["prompts"], space.provenance["converged"]) == (1000, False)
    assert space.provenance["agreement"] == pytest.approx(1 / 1.2, abs=0.04)
    want = oracle.orthonormal(pulled.passages.sum(0).numpy())
    assert oracle.lowest_cosine(space, want) > 0.99999


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_few_passages_give_the_full_fit(model, count):
    space, full = (fit(model, corpus=CORPUS[:count], full=full) for full in (False, True))
    assert oracle.lowest_cosine(space, full.basis) > 0.99999
    assert (space.provenance["prompts"], space.provenance["converged"]) == (count, False)
    assert (space.provenance["agreement"] is None) == (count < 3)


def test_a_borderline_stop_cannot_move_the_basis():
    """The passages after the sixteenth are far noisier, so to miss a stop is to go on for long."""
    (order := Pulled(10 * noise(60))).fit()
    later = torch.ones(60, 1, 1).index_fill(0, torch.tensor(order.read[16:]), 3)
    # Each step lowers the agreement by 0.0005, which is more than bfloat16 does to real models.
    spreads = np.arange(0.44, 0.52, 0.004)
    spaces = [Pulled(TRUTH + spread * later * noise(60)).fit() for spread in spreads]
    assert (spaces[0].provenance["prompts"], spaces[-1].provenance["prompts"]) == (16, 60)
    assert not spaces[0].sketch.matches(spaces[-1].sketch)
    assert all(one.sketch.matches(other.sketch) for one, other in itertools.pairwise(spaces))


def test_a_policy_takes_a_refit_in_another_dtype_wherever_the_stop_falls(monkeypatch):
    def answers(space, count):
        with attach(noisy_model(), tiny.tokenizer(), space=space) as lens:
            return lens.score([[n + 1] for n in range(count)], [tiny.ids("ok<eos>")] * count)

    space = noisy_space()
    policy = Policy.fit(answers(space, 20), defer=0.2)
    counts = set()
    for dtype, shift in [(torch.bfloat16, -0.002), (torch.float16, 0), (torch.bfloat16, 0.002)]:
        monkeypatch.setattr("ulens_fast.fitting.fit.ENOUGH", 0.97 + shift)  # forces another stop
        refit = uncached(noisy_model().to(dtype), corpus=CORPUS)
        counts.add(refit.provenance["prompts"])
        assert refit.id != space.id
        policy.decide(*answers(refit, 1))  # it raises for another space
    assert len(counts) > 1


def assert_same(space, other):
    assert space.provenance["prompts"] == other.provenance["prompts"]
    torch.testing.assert_close(space.basis, other.basis, atol=1e-4, rtol=0)


@pytest.mark.parametrize("sizes", [(1, 1), (64, 64)])
def test_the_stop_does_not_depend_on_memory(monkeypatch, sizes):
    want = noisy_space()
    monkeypatch.setattr(pullback, "_sizes_that_fit", lambda *_: sizes)
    assert_same(uncached(noisy_model(), corpus=CORPUS), want)


@pytest.mark.parametrize("before_the_end", [1, 5])
def test_an_interrupted_fit_resumes_to_the_same_stop(passes, before_the_end, cache, capsys):
    want = uncached(model := noisy_model(), corpus=CORPUS)
    count, total = len(passes), sum(passes)
    passes.clear()
    passes.interrupt_after(count - before_the_end)
    with pytest.raises(KeyboardInterrupt):
        fit(model, corpus=CORPUS)
    del passes.before
    capsys.readouterr()
    assert_same(fit(model, corpus=CORPUS), want)
    assert sum(passes) == total
    assert f"{total}/{total} [" in capsys.readouterr().err
    assert not list(cache.glob("*.partial"))


def test_several_blocks_go_on_until_the_noisiest_has_converged():
    model = noisy_model()
    lower, last = Space.fit_blocks(
        model, tiny.tokenizer(), [tiny.BLOCK, 3], words=tiny.WORDS, corpus=CORPUS
    )
    assert fit(model, corpus=CORPUS, block=3).provenance["prompts"] == 16
    assert last.provenance["prompts"] == lower.provenance["prompts"] > 16
    assert 0.97 <= lower.provenance["agreement"] < last.provenance["agreement"] == 1
