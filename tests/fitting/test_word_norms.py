"""The words' norms, from a few forward-mode products or else from a pass for each."""

import functools
import string

import pytest
import torch

from tests.support import oracle, tiny
from tests.support.fits import fit
from ulens_fast import Space
from ulens_fast.fitting.pullback import Pullback

LETTERS = string.ascii_letters
WORDS = {
    "x": {"anchors": list(LETTERS[:6]), "poles": list(LETTERS[12:])},
    "y": {"anchors": list(LETTERS[6:12]), "poles": list(LETTERS[12:])},
}
CORPUS = tiny.CORPUS[:1]
MEASURED, ESTIMATED = len(LETTERS), 3 + 4  # passes: one for each word, or for each side and probe


def with_a_common_component(name="llama"):
    """As in real models, the words' rows share much, and by amounts that differ between sides."""
    model = tiny.model(name, initializer_range=0.1)
    rows = model.get_output_embeddings().weight.data
    common = 4 * rows[0].clone()
    for letters, share in ((LETTERS[:6], 1.5), (LETTERS[6:12], 0.8), (LETTERS[12:], 1.0)):
        rows[tiny.ids(letters)] += share * common
    return model


@functools.cache
def expected():
    model = with_a_common_component()
    return oracle.basis(model, tiny.tokenizer(), WORDS, CORPUS, tiny.BLOCK, model.model.norm.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_few_products_stand_in_for_a_pass_for_each_word(passes, dtype):
    model = with_a_common_component().to(dtype)
    assert oracle.lowest_cosine(fit(model, words=WORDS, corpus=CORPUS), expected()) > 0.999
    assert sum(passes) == ESTIMATED + len(WORDS)


def test_several_blocks_share_the_products(passes):
    model = with_a_common_component()
    spaces = Space.fit_blocks(model, tiny.tokenizer(), [1, 2, 3], words=WORDS, corpus=CORPUS)
    assert sum(passes) == ESTIMATED + len(WORDS)
    v = (model.lm_head.weight[tiny.ids(LETTERS)] * model.model.norm.weight).detach().double()
    pulled = [v @ oracle.jacobian(model, block, tiny.ids(CORPUS[0])) for block in (1, 2, 3)]
    inverses = [1 / words.norm(dim=1, keepdim=True) for words in pulled]
    weights = sum(each / each.mean() for each in inverses)
    for space, words in zip(spaces, pulled, strict=True):
        x, y, poles = (side.mean(0).numpy() for side in (weights * words).split([6, 6, 40]))
        assert oracle.lowest_cosine(space, oracle.orthonormal([x - poles, y - poles])) > 0.999


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_each_architecture_comes_close_to_the_full_fit(name, passes):
    model = with_a_common_component(name)
    space = fit(model, words=WORDS, corpus=CORPUS)
    assert sum(passes) == ESTIMATED + len(WORDS)
    full = fit(model, words=WORDS, corpus=CORPUS, full=True)
    assert oracle.lowest_cosine(space, full.basis) > 0.995


class Opaque(torch.autograd.Function):
    """The identity, with a backward that autograd cannot see into, as a custom kernel's is."""

    @staticmethod
    def forward(_context, x):
        return x.clone()

    @staticmethod
    def backward(_context, gradient):
        return gradient.detach()


def assert_each_word_is_measured(model, passes):
    space = fit(model, words=WORDS, corpus=CORPUS)
    assert sum(passes) == ESTIMATED + MEASURED + len(WORDS)
    assert oracle.lowest_cosine(space, expected()) > 0.99999


def test_a_kernel_that_forward_mode_would_skip_is_noticed(passes):
    model = with_a_common_component()
    model.model.layers[3].mlp.register_forward_hook(lambda _m, _a, y: Opaque.apply(y))
    assert_each_word_is_measured(model, passes)


@pytest.mark.parametrize("error", [NotImplementedError, torch.OutOfMemoryError])
def test_a_second_derivative_that_fails_is_done_without(passes, monkeypatch, error):
    def push(*_):
        raise error

    monkeypatch.setattr(Pullback, "push", push)
    assert_each_word_is_measured(with_a_common_component(), passes)


def test_more_sides_than_the_model_has_dimensions():
    model, symbols = tiny.model(), [*string.ascii_letters, *string.digits, *string.punctuation]
    words = {
        str(n): {"anchors": symbols[5 * n : 5 * n + 2], "poles": symbols[5 * n + 2 : 5 * n + 5]}
        for n in range(18)
    }
    want = oracle.basis(model, tiny.tokenizer(), words, CORPUS, tiny.BLOCK, model.model.norm.weight)
    assert oracle.lowest_cosine(fit(model, words=words, corpus=CORPUS), want) > 0.9999
