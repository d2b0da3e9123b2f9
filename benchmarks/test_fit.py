"""The default fit against forming the Jacobian."""

import torch

from ulens_fast.fitting.cache import cached_spaces, fit_spaces
from ulens_fast.fitting.fit import Recipe
from ulens_fast.fitting.pullback import Pullback
from ulens_fast.models.passes import differentiable

from . import models


def test_default_fit(race, report):
    model, tokenizer = models.pretrained()
    recipe, fitted = Recipe.of(model, tokenizer), []

    def one_prompts_jacobian():  # with the same batched backward passes as the fit
        identity = torch.eye(recipe.anatomy.width, dtype=torch.float64)
        with differentiable(model):
            for _ in Pullback(recipe.anatomy, recipe.blocks).sweep(identity, recipe.prompts[:1]):
                pass

    def fit():
        fitted.extend(fit_spaces(Recipe.of(model, tokenizer)))

    seconds = race(fit, {"jacobian": one_prompts_jacobian}, rounds=1, warm=False)
    assert (fitted[0].basis * cached_spaces(recipe)[0].basis).sum(0).min() > 0.9999
    report("seconds", seconds["ours"][0])
    ratio = len(recipe.prompts) * seconds["jacobian"][0] / seconds["ours"][0]
    report("times faster than a full Jacobian", ratio, at_least=40)
