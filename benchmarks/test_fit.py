"""The default fit against a plain forward pass, and the full fit against forming the Jacobian."""

import statistics

import torch

from ulens_fast import Space
from ulens_fast.fitting.fit import Recipe, fit_spaces
from ulens_fast.fitting.pullback import Pullback
from ulens_fast.models.passes import differentiable

from . import models
from .fit_quality import LOWEST_COSINE

_PLAIN_PASSES = 10


def race_a_fit(race, report, model, tokenizer, rounds, full, **baselines):
    """Its median seconds and each baseline's, and its lowest cosine to the bundled space.

    All of a fit is timed: the key, the cotangents and the gradient check too.
    """
    torch.set_num_threads(2)
    ids, fitted = torch.arange(100, 228)[None], []

    @torch.no_grad()
    def plain_passes():
        for _ in range(_PLAIN_PASSES):
            model(ids, use_cache=False)

    def fit():
        fitted.extend(fit_spaces(Recipe.of(model, tokenizer, full=full)))

    plain_passes()
    times = race(fit, {"plain": plain_passes, **baselines}, rounds=rounds, warm=False)
    seconds = {name: statistics.median(each) for name, each in times.items()}
    seconds["plain"] /= _PLAIN_PASSES
    report("seconds", seconds["ours"])
    report("passages", fitted[0].provenance["prompts"])
    return seconds, float((fitted[0].basis * Space.fit(model, tokenizer).basis).sum(0).min())


def test_default_fit(race, report):
    seconds, cosine = race_a_fit(race, report, *models.pretrained(), rounds=3, full=False)
    report("lowest cosine to the full fit", cosine, at_least=LOWEST_COSINE)
    report("plain passes over 128 tokens", seconds["ours"] / seconds["plain"], at_most=90)


def test_full_fit(race, report):
    model, tokenizer = models.pretrained()
    recipe = Recipe.of(model, tokenizer)

    def one_prompts_jacobian():  # with the same batched backward passes as the fit
        identity = torch.eye(recipe.anatomy.width, dtype=torch.float64)
        with differentiable(model):
            for _ in Pullback(recipe.anatomy, recipe.blocks).sweep(identity, recipe.prompts[:1]):
                pass

    seconds, cosine = race_a_fit(
        race, report, model, tokenizer, rounds=1, full=True, jacobian=one_prompts_jacobian
    )
    assert cosine > 0.9999
    report("plain passes over 128 tokens", seconds["ours"] / seconds["plain"])
    ratio = len(recipe.prompts) * seconds["jacobian"] / seconds["ours"]
    report("times faster than a full Jacobian", ratio, at_least=40)
