"""Sorting words by definitions, and suggesting them from contrasting texts."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import oracle, tiny
from ulens_fast import JacobianLens, Space, UnsupportedModelError, sort_words, suggest_words
from ulens_fast.fitting.word_search import _whole_words
from ulens_fast.fitting.words import read_words

PAIRS = [("I am sad now", "I am glad now"), ("It is dark", "It is dark, no more")]


@pytest.mark.hub
def test_words_go_to_the_nearest_definition():
    definitions = {"food": "Something to eat.", "weather": "The state of the sky and the air."}
    words = sort_words(definitions, ["bread", "rain", "cheese", "storm"], iter(["soup", "sunny"]))
    assert words == {
        "food": {"anchors": ["bread", "cheese"], "poles": ["soup"]},
        "weather": {"anchors": ["rain", "storm"], "poles": ["sunny"]},
    }


def test_the_default_words_are_the_cues_each_once():
    class ByLength:
        def encode(self, texts):
            return torch.tensor([[9.0, 0] if len(text) < 8 else [0, 0.1] for text in texts]).numpy()

    words = sort_words({"short": "brief", "long": "of many letters"}, encoder=ByLength())
    cues = {word for sides in read_words(None).values() for word in sides["anchors"]}
    assert sorted(words["short"]["anchors"]) == sorted(word for word in cues if len(word) < 8)
    assert len(words["short"]["anchors"] + words["long"]["anchors"]) == 61


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_suggestions_decode_the_mean_difference_through_a_brute_force_jacobian(name):
    model, tokenizer, corpus = tiny.model(name), tiny.tokenizer(), tiny.CORPUS[:1]
    gap = sum(
        sign * oracle.states(model, tiny.BLOCK, tiny.ids(text))[start:].mean(0)
        for pair, start in zip(PAIRS, (5, 9), strict=True)
        for text, sign in zip(pair, (1, -1), strict=True)
    )
    carried = oracle.lens(model, tiny.BLOCK, tokenizer, corpus) @ gap
    if name == "gpt2":
        normed = (carried - carried.mean()) * model.transformer.ln_f.weight
    else:
        normed = carried * model.model.norm.weight
    letters = [chr(code) for code in range(128) if chr(code).isalpha()]
    letters.sort(key=lambda letter: -model.lm_head.weight[tiny.ids(letter)[0]].double() @ normed)

    def first_three(ranked):  # each letter in one case only
        lowered = [letter.lower() for letter in ranked]
        return [letter for i, letter in enumerate(ranked) if lowered.index(lowered[i]) == i][:3]

    want = {"mood": {"anchors": first_three(letters), "poles": first_three(letters[::-1])}}
    lens = JacobianLens.fit(model, tokenizer, corpus=corpus)
    for through in ({"corpus": corpus}, {"lens": lens}):
        assert suggest_words({"mood": PAIRS}, model, tokenizer, count=3, **through) == want
    assert Space.from_lens(lens, model, tokenizer, words=want).provenance["dropped_words"] == []


@pytest.mark.hub
def test_the_middle_of_a_word_is_never_suggested():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = tokenizer.convert_tokens_to_ids(["igraph", "Ġcalm", "ing", "Ġ(", "ĠWhy"])
    assert list(_whole_words(torch.tensor(ids), tokenizer)) == ["calm", "Why"]


def test_a_kernel_whose_backward_cannot_be_differentiated_is_refused(model):
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient.detach())

    model.model.layers[-1].mlp.register_forward_hook(lambda _m, _a, output: Opaque.apply(output))
    with pytest.raises(UnsupportedModelError, match="Pass lens="):
        suggest_words({"mood": PAIRS}, model, tiny.tokenizer(), corpus=tiny.CORPUS)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (PAIRS, "must map"),
        ({"x": []}, "has no pairs"),
        ({"x": PAIRS[0]}, "Pair 1 of 'x' must be two texts"),
        ({"x": [("same", "same")]}, "same text twice"),
        ({"x": [("a", "")]}, "pair 1 of 'x' is empty"),
    ],
)
def test_bad_pairs_are_named(model, pairs, message):
    with pytest.raises(ValueError, match=message):
        suggest_words(pairs, model, tiny.tokenizer(), corpus=tiny.CORPUS)
