"""The whole J-lens against the scheme of github.com/anthropics/jacobian-lens."""

import subprocess
import sys

import torch

from ulens_fast import JacobianLens
from ulens_fast.spaces.corpus import read_corpus

from . import models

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
    lens = JacobianLens.fit(model, tokenizer, blocks=BLOCKS, corpus=[passage])
    return torch.stack([lens[block] for block in BLOCKS])


def longest_passage():
    return max(read_corpus(None), key=len)


def test_speed(race, report):
    given, results = (*models.pretrained(), longest_passage()), {}
    assert len(given[1].encode(given[2])) >= 128
    seconds = race(
        lambda: results.update(ours=ours(*given)),
        {"replicated": lambda: results.update(theirs=replicated(*given))},
        rounds=2,
        warm=False,
    )
    torch.testing.assert_close(results["ours"], results["theirs"], atol=1e-4, rtol=1e-4)
    report("seconds", min(seconds["ours"]))
    report("times the speed", min(seconds["replicated"]) / min(seconds["ours"]), at_least=1)


def test_memory(benchmark, report):
    def peak(scheme):
        command = [sys.executable, "-m", "benchmarks.test_jacobian", scheme]
        return int(subprocess.check_output(command)) / 1e6

    theirs, own = peak("replicated"), benchmark.pedantic(peak, ["ours"], rounds=1)
    report("MB above the loaded model, replicated", theirs)
    report("MB above the loaded model", own, at_most=theirs)
