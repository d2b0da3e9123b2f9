"""Small fits of the tiny models."""

from tests.support import tiny
from ulens_fast import Space
from ulens_fast.fitting.fit import Recipe, fit_spaces


def fit(model, **options):
    return Space.fit(
        model, tiny.tokenizer(), **{"words": tiny.WORDS, "corpus": tiny.CORPUS, **options}
    )


def uncached(model, **options):
    options = {"words": tiny.WORDS, "corpus": tiny.CORPUS, **options}
    return fit_spaces(Recipe.of(model, tiny.tokenizer(), **options))[0]
