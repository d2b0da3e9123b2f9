"""The first `attach` of a model, which fits its space, beside the time of a full Jacobian."""

import gc

import torch
from torch.nn.functional import normalize

from tests.support import oracle
from ulens_fast import attach
from ulens_fast.fitting.corpus import PROMPT_TOKENS, SKIPPED_POSITIONS, read_corpus
from ulens_fast.fitting.pullback import Pullback
from ulens_fast.fitting.words import read_words
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.passes import differentiable

from . import subjects
from .claims import TIMES
from .stage import REAL, report
from .timing import seconds_of

# A fit may stop early, and random weights converge slowly. Unrelated directions give under 0.3.
_LEAST_COSINE = 0.6


def first_attach(key, model):
    tokenizer = subjects.tokenizer(model.config.vocab_size)
    lenses = []
    gc.collect()
    if REAL:
        torch.cuda.reset_peak_memory_stats()
    seconds = seconds_of(lambda: lenses.append(attach(model, tokenizer, think_end=None)))
    peak = torch.cuda.max_memory_allocated() / 2**30 if REAL else 0
    lenses[0].detach()

    space = lenses[0].space
    prompts = [ids[:PROMPT_TOKENS][:-1] for ids in tokenizer(read_corpus(None))["input_ids"]]
    direction = _direction_by_autograd(model, tokenizer, space, prompts)
    cosine = float((direction @ space.basis).norm())
    assert cosine > _LEAST_COSINE, f"Autograd's direction has a cosine of {cosine} with the space."
    figure = f"{seconds:.1f} s for {space.provenance['prompts']} passages, in {peak:.0f} GiB"
    report(f"{key}-attach", seconds, f"{figure}; cosine {cosine:.3f} with plain autograd")
    ratio = len(prompts) * _seconds_of_a_jacobian(model, space.block, prompts[0]) / seconds
    report(f"{key}-jacobian", ratio, f"{ratio:.0f}{TIMES}")


def _direction_by_autograd(model, tokenizer, space, prompts):
    """The first category's unit direction [D], with none of the package's fitting code.

    Random words have nearly one norm, and a new model's final norm has a gain of 1.
    """
    words = read_words(None)[space.names[0]]
    anchors, poles = (
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(words[side])].detach().float().mean(0)
        for side in ("anchors", "poles")
    )
    blocks, states, total = oracle.blocks_of(model.requires_grad_(False)), [], 0

    def keep(_module, _inputs, output):
        states.append(output.requires_grad_())

    with blocks[space.block].register_forward_hook(keep), blocks[-1].register_forward_hook(keep):
        for start in range(0, len(prompts), 4):
            rows = prompts[start : start + 4]
            ids = torch.tensor([row[: min(map(len, rows))] for row in rows], device=model.device)
            model.model(ids, use_cache=False)
            target, source = states.pop(), states.pop()
            along = target[:, SKIPPED_POSITIONS:].float() @ (anchors - poles)
            [gradient] = torch.autograd.grad(along.sum(), source)
            total += gradient[:, SKIPPED_POSITIONS:].float().mean(1).sum(0)
    return normalize(total, dim=0).cpu()


def _seconds_of_a_jacobian(model, block, prompt):
    """Of one prompt, scaled up from some of its rows, in the fit's own batched backward passes."""
    anatomy = Anatomy.of(model)

    def pull_back(rows):
        identity = torch.eye(rows, anatomy.width, dtype=torch.float64)
        with differentiable(model):
            list(Pullback(anatomy, (block,)).sweep(identity, [prompt]))

    pull_back(4)
    rows = min(512, anatomy.width)
    return seconds_of(lambda: pull_back(rows)) * anatomy.width / rows
