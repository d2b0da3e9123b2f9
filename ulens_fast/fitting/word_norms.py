"""The lengths |v^T J| of pulled-back words, by which a category weighs them.

They must be right to a fraction of a percent. The words share a large component, which cancels
between anchors and poles only if both sides are weighed alike. Random probes are too noisy for
that, and so is taking all lengths as equal. So the part of each length that lies along the sides'
pulled-back means is measured, and only the small remainder is estimated.
"""

from __future__ import annotations

import numpy as np
import torch

from .basis import inverse_norms, unit
from .checkpoint import Checkpoint
from .pullback import Pullback

_PROBES = 4  # random sums of words, which tell how much J stretches the remainder
_SETUP_PASSES = 8  # about what the graph for forward-mode products costs


def shared_weights(words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One over the lengths of `words` [blocks, N, D], as weights [N] and scales [blocks, 1].

    Blocks share their cotangents, so they share the words' weights up to a scale.
    """
    inverses = inverse_norms(words)
    scales = inverses.mean(1, keepdim=True).clamp(min=1e-300)
    return (inverses / scales).mean(0), scales


def word_weights(
    pullback: Pullback,
    saved: Checkpoint,
    contrast: torch.Tensor,
    cotangents: torch.Tensor,
    prompt: list[int],
) -> torch.Tensor:
    """The weights [N] of `cotangents` [N, D] on `prompt`, with a mean of one.

    Each word takes a pass of its own if they are few, or if the model has no true forward mode.
    """
    sides = torch.cat([contrast.clamp(min=0), contrast.clamp(max=0)]) @ cotangents
    words = None
    if len(cotangents) > 2 * len(sides) + _PROBES + _SETUP_PASSES:
        words = _stand_ins(pullback, saved, sides, cotangents, prompt)
    if words is None:
        saved.expect("words", len(cotangents))
        words = saved.sum("words", cotangents, [prompt])
    return shared_weights(words)[0]


def _stand_ins(
    pullback: Pullback,
    saved: Checkpoint,
    sides: torch.Tensor,
    cotangents: torch.Tensor,
    prompt: list[int],
) -> torch.Tensor | None:
    """Vectors [1, N, *] about as long as the pulled-back words, or None if `push` fails."""
    _, values, span = torch.linalg.svd(sides, full_matrices=False)
    span = span[values > 1e-9 * values[0]]  # categories may share a side
    remainders = cotangents - cotangents @ span.T @ span
    # NumPy keeps this generator's stream the same in every release.
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (_PROBES, len(cotangents)))
    probes = torch.cat([span, unit(torch.from_numpy(signs) @ remainders)])
    saved.expect("probes", len(probes))
    pulled = saved.sum("probes", probes, [prompt])

    # The blocks' Jacobians count as one, side by side and at one scale.
    scales = inverse_norms(pulled.flatten(1))[:, None, None]
    pulled = (pulled * scales).transpose(0, 1).flatten(1)
    axes = torch.linalg.qr(pulled[: len(span)].T).Q.T
    by_block = axes.unflatten(1, (len(scales), -1)).transpose(0, 1) * scales
    try:
        pushed = pullback.push(by_block, prompt).double()
    except RuntimeError:  # no second derivative, or no memory for it
        return None
    if not pullback.agree(probes @ pushed.T, along := pulled @ axes.T):
        return None
    stretch = (pulled - along @ axes)[len(span) :].norm() / _PROBES**0.5
    return torch.cat([cotangents @ pushed.T, stretch * remainders], dim=1)[None]
