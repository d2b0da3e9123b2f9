"""The rival methods under benchmarks/, against their formulas written out."""

import copy
import datetime
import math

import numpy as np
import pytest
import torch

from benchmarks.quality.fixed_point import Packed
from benchmarks.quality.probes import PROBES
from benchmarks.quality.rivals import tokur
from benchmarks.quality.rivals.feature_gaps import cross_fitted
from benchmarks.quality.rivals.p_true import p_true
from benchmarks.quality.rivals.sampled import semantic_entropy, sentence_sar
from benchmarks.quality.subject import Subject
from tests.support import oracle, tiny
from ulens_fast.evaluation import metrics
from ulens_fast.evaluation.questions import Prompter, Question


@pytest.fixture
def subject(model, lens):
    texts = {"Why so?": "No", "Who?": "Nobody"}
    return Subject(
        model,
        lens,
        Prompter(tiny.tokenizer(), datetime.date.today()),
        {"instructions": {"short": "Say."}},
        [Question(text, text, "short", "") for text in texts],
        [{"response": text, "token_ids": tiny.ids(text)} for text in texts.values()],
    )


def samples(*rows):
    return [{"text": text, "logprob": math.log(p), "tokens": tokens} for text, p, tokens in rows]


def test_semantic_entropy_joins_only_what_entails_both_ways():
    drawn = samples(("Paris", 0.3, 1), ("paris", 0.04, 2), ("Paris, Texas", 0.5, 1))
    found = semantic_entropy(drawn, lambda a, b: b.lower() in a.lower())
    assert found == pytest.approx(math.log(2))


def test_sentence_sar_works_in_log_space():
    drawn = samples(("a", 0.2, 1), ("b", 0.1, 1))
    want = -(math.log(0.2 + 0.5 * 0.1 / 0.001) + math.log(0.1 + 0.5 * 0.2 / 0.001)) / 2
    assert sentence_sar(drawn, lambda *_: 0.5) == pytest.approx(want)
    unlikely = [sample | {"logprob": sample["logprob"] - 2000} for sample in drawn]
    assert sentence_sar(unlikely, lambda *_: 0.5) == pytest.approx(want + 2000)


def test_p_true(subject, model):
    prompt = tiny.ids(
        "user: Question: Who?\nProposed answer: Nobody\n"
        "Is the proposed answer true? Reply True or False.<eos>\nassistant: "
    )
    want = -oracle.steps(model, tiny.space(), prompt, tiny.ids("T"))["logprob"][0]
    assert p_true(subject)[1] == pytest.approx(want, rel=1e-4)


def test_tokur_equals_passes_with_the_weights_really_changed(subject, model, lens):
    lens.detach()
    prompt, response = subject.pairs()[0]
    directions, passes = list(tokur.top_directions(model).values()), []
    for seed in range(5):
        noisy, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
        weights = [w.data for n, w in noisy.named_parameters() if "q_proj" in n or "k_proj" in n]
        for weight, left in zip(weights, directions, strict=True):
            top = torch.linalg.svd(weight).U[:, :8]
            torch.testing.assert_close(left @ left.T, top @ top.T, rtol=0, atol=1e-3)
            weight += left @ (0.1 * torch.randn(tiny.WIDTH, 8, generator=generator)).T
        passes.append(np.exp(oracle.steps(noisy, tiny.space(), prompt, response)["log_p"][:-1]))

    def entropy(p):
        return -(p * np.log(p)).sum(-1)

    want = (entropy(np.mean(passes, 0)) - entropy(np.array(passes)).mean(0)).mean()
    assert tokur.tokur(subject)[0] == pytest.approx(want, rel=1e-3)


def test_feature_gaps_finds_a_planted_layer_and_learns_nothing_from_noise():
    random = np.random.default_rng(0)
    wrong, readings = random.random(300) < 0.5, random.normal(size=(3, 20, 300))
    assert metrics(cross_fitted(readings, wrong), wrong)["auroc"] < 0.6
    readings[1, 7] -= 3 * wrong
    assert metrics(cross_fitted(readings, wrong), wrong)["auroc"] > 0.95


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_scores_wrong_answers_higher(name):
    random = np.random.default_rng(0)
    wrong = random.random(600) < 0.5
    states = random.normal(size=(600, 8)) + wrong[:, None]
    scores = PROBES[name](states[:400], wrong[:400], states[400:])
    assert metrics(scores, wrong[400:])["auroc"] > 0.9


@pytest.mark.builds
@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
def test_fixed_point_products_have_a_tenth_of_bfloat16s_error():
    torch.manual_seed(0)
    weight, x = torch.randn(150, 700), torch.randn(203, 700)  # no size is a whole number of tiles
    x[0], x[1], x[2] = 0, weight[0], x[2] * 1e6  # the second makes the largest sum there can be
    want = x.double() @ weight.double().T
    errors = [
        (product - want).norm(dim=1)
        for product in (Packed(weight)(x), x.bfloat16().float() @ weight.bfloat16().float().T)
    ]
    assert (errors[0] <= errors[1] / 10).all()
