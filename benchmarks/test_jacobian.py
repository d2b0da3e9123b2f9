"""The whole J-lens against the scheme of github.com/anthropics/jacobian-lens."""

import torch

from ulens_fast import JacobianLens
from ulens_fast.fitting.corpus import read_corpus
from ulens_fast.fitting.stored import cache_directory

from . import models
from .memory import peak_growth

BLOCKS, COPIES = (24, 26, 28), 8


def replicated(model, tokenizer, passage):
    """One forward pass over copies of the prompt; in each backward pass a copy gives one row."""
    ids = torch.tensor([tokenizer.encode(passage)[:128]] * COPIES)
    layers, width, counted = model.model.layers, model.config.hidden_size, slice(16, -1)
    states = {}

    def keep(block):
        return lambda _m, _a, output: states.update({block: output.requires_grad_()})

    hooks = [layers[block].register_forward_hook(keep(block)) for block in (*BLOCKS, -1)]
    model.requires_grad_(False).model(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    matrices = torch.zeros(len(BLOCKS), width, width)
    sources, copies = [states[block] for block in BLOCKS], torch.arange(COPIES)
    for row in range(0, width, COPIES):
        one_hot = torch.zeros_like(states[-1])
        one_hot[copies, counted, row + copies] = 1
        gradients = torch.autograd.grad(states[-1], sources, one_hot, retain_graph=True)
        for matrix, gradient in zip(matrices, gradients, strict=True):
            matrix[row : row + COPIES] = gradient[:, counted].mean(1)
    return matrices


def ours(model, tokenizer, passage):
    for checkpoint in cache_directory().glob("*.partial"):  # or it would resume, with nothing to do
        checkpoint.unlink()
    lens = JacobianLens.fit(model, tokenizer, blocks=BLOCKS, corpus=[passage])
    return torch.stack([lens[block] for block in BLOCKS])


def test_against_the_replicated_prompt(race, report):
    model, tokenizer = models.pretrained()
    passage, results, peaks = max(read_corpus(None), key=len), {}, {}
    assert len(tokenizer.encode(passage)) >= 128
    JacobianLens.fit(model, tokenizer, blocks=[29], corpus=[passage])  # brings in every weight

    def measured(scheme):
        def run():
            results[scheme] = scheme(model, tokenizer, passage)

        return lambda: peaks.update({scheme: peak_growth(run) / 1e6})

    seconds = race(measured(ours), {"replicated": measured(replicated)}, rounds=2, warm=False)
    torch.testing.assert_close(results[ours], results[replicated], atol=1e-4, rtol=1e-4)
    report("seconds", min(seconds["ours"]))
    report("times the speed", min(seconds["replicated"]) / min(seconds["ours"]), at_least=1)
    report("peak MB, replicated", peaks[replicated])
    report("peak MB", peaks[ours], at_most=peaks[replicated])
