"""Fitting a basis without forming the Jacobian, and caching it.

The words' pulled-back lengths must be right to a fraction of a percent. The words share a large
component, which cancels between anchors and poles only if both sides are weighed alike. Random
probes are too noisy for that, and so is taking all lengths as equal. So the part of each length
that lies along the sides' means is measured, and only the small remainder is estimated.

The result is continuous in the pulled-back vectors. A hard stop could fall one way in float32 and
the other in bfloat16, and then many rounds later, on a basis that a policy would take for another
space. So the result is a blend of running means. Each round's mean gets a share that grows with how
far its agreement exceeds what is enough, and the fit ends when the shares add up to one. The rounds
depend on the corpus alone, and not on any batch size.

A fit is cached under a key that covers the block, the estimator, the words and corpus as token ids,
the rotary, window, routing and activation settings, the model's identity, and the words'
unembedding rows. A bfloat16 checkpoint has the same key when loaded in float32. One process waits
for another's fit, and a damaged entry is fitted again.
"""

from __future__ import annotations

import functools
import logging
import math
import os
import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..core.space import Space
from ..files.formats import digest
from ..models.anatomy import Anatomy
from ..models.identity import identity_of, in_any_dtype, weights_of
from ..models.passes import backward_passes
from ..models.tokenizer import text_tokenizer
from ..models.unembedding import token_cotangents
from .corpus import CorpusLike, prompts_for
from .gradient_check import require_true_gradient
from .pullback import Checkpoint, Pullback
from .references import BUNDLED, cache_directory
from .stored import caching, lock
from .words import (
    WordsLike,
    WordTokens,
    inverse_norms,
    nearest_orthonormal,
    space_along,
    unit,
    words_for,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBES = 4  # random sums of words, which tell how much J stretches the remainder
_SETUP_PASSES = 8  # about what the graph for forward-mode products costs
# Halves at this cosine put their sum at about 0.992 to the basis of an endless corpus.
ENOUGH = 0.97
FEWEST_PROMPTS = 16  # fewer could agree by chance
_WHOLE_SHARE = 0.003  # the excess that ends a fit at once; about what one round gains
_SPLITS = 8
# Part of every recipe: take an unused number when the same inputs give another basis.
_VERSIONS = {"exact": 1, "full": 1, "sampled": 2}

# Logged rather than warned: under `-W error` a warning would stop the run.
_log = logging.getLogger("ulens_fast")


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
    along = pulled @ axes.T
    if not pullback.agree(probes @ pushed.T, along):
        return None
    stretch = (pulled - along @ axes)[len(span) :].norm() / _PROBES**0.5
    return torch.cat([cotangents @ pushed.T, stretch * remainders], dim=1)[None]


def converged_mean(
    saved: Checkpoint, cotangents: torch.Tensor, prompts: list[list[int]]
) -> tuple[torch.Tensor, list[dict[str, object]]]:
    """The mean v^T J [blocks, K, D] over enough `prompts`, and what each block records of it."""
    draw = random.Random(0).random  # whose stream Python keeps the same in every release
    prompts = sorted(prompts, key=lambda _: draw())  # they come by length, and perhaps by topic
    rounds: list[torch.Tensor] = []
    parts = []
    done, needed, unshared = 0, FEWEST_PROMPTS, 1.0
    while unshared > 0:
        # Rounds grow, so that a fit which takes a large corpus whole keeps few sums.
        group = prompts[done : done + max(2, done // 12)]
        done += len(group)
        saved.expect("rounds", len(cotangents) * min(max(needed, done), len(prompts)))
        rounds.append(saved.sum(f"round {len(rounds)}", cotangents, group))
        if done == len(prompts):
            share = unshared
        elif done >= FEWEST_PROMPTS:
            lowest = min(agreement(rounds))
            share = min(unshared, (lowest - ENOUGH) / _WHOLE_SHARE)
            needed = math.ceil(done * (1 - lowest) / (1 - ENOUGH))
        else:
            continue
        if share > 0:
            parts.append(share / done * torch.stack(rounds).sum(0))
            unshared -= share
    saved.expect("rounds", len(cotangents) * done)
    mean = torch.stack(parts).sum(0)
    if len(rounds) == 1:
        return mean, [{"prompts": done, "agreement": None, "converged": False}] * len(mean)
    return mean, [
        {"prompts": done, "agreement": round(cosine, 4), "converged": cosine >= ENOUGH}
        for cosine in agreement(rounds)
    ]


def agreement(rounds: list[torch.Tensor]) -> list[float]:
    """For each block, the lowest of the K cosines between the bases of two halves of `rounds`.

    Each cosine is a mean over several splits, which all part the rounds 2i and 2i + 1.
    """
    stacked, cosines = torch.stack(rounds), []
    for mask in range(1, 2 * _SPLITS, 2):
        side = torch.tensor([(n & mask).bit_count() % 2 == 0 for n in range(len(rounds))])
        one, other = (nearest_orthonormal(stacked[half].sum(0)) for half in (side, ~side))
        cosines.append((one * other).sum(-2))
    return torch.stack(cosines).mean(0).amin(1).tolist()


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a fitted basis, and the key that names it.

    `weights` is their name, and `model` a digest of that with whatever else of the model counts.
    """

    anatomy: Anatomy
    blocks: tuple[int, ...]
    words: WordTokens
    prompts: list[list[int]]
    exact: bool
    weights: str
    model: str
    full: bool = False

    @classmethod
    def of(
        cls,
        model: object,
        tokenizer: PreTrainedTokenizerBase,
        words: WordsLike = None,
        corpus: CorpusLike = None,
        blocks: Iterable[int] | None = None,
        exact: bool = False,
        full: bool = False,
    ) -> Recipe:
        """Makes one from the arguments of `Space.fit_blocks`, which it checks."""
        anatomy = Anatomy.of(model)
        blocks = anatomy.checked_blocks(blocks)
        tokenizer = text_tokenizer(tokenizer)
        tokens = words_for(anatomy, words, tokenizer)
        prompts = prompts_for(anatomy, corpus, tokenizer)
        identity = identity_of(anatomy)
        assert identity.weights is not None
        settings = [identity, anatomy.architecture, anatomy.settings]
        model = digest(settings, _rows_of_words(anatomy, tokens.token_ids))
        return cls(anatomy, blocks, tokens, prompts, exact, identity.weights, model, full)

    @property
    def estimator(self) -> str:
        """Which fit this is: "sampled", "full" or "exact"."""
        return "exact" if self.exact else "full" if self.full else "sampled"

    @functools.cached_property
    def in_any_dtype(self) -> str:
        """What its refits share, on any machine and in any float dtype. Policies record it."""
        # The tokenizer, words and corpus enter as what the fit sees of them: token ids.
        inputs = self.words.names, self.words.token_ids, self.prompts
        parts = [_VERSIONS[self.estimator], in_any_dtype(self.weights), self.blocks, self.exact]
        return digest([*parts, *inputs], {"contrast": self.words.contrast})[:16]

    @property
    def key(self) -> str:
        """The recipe's name in the cache."""
        return digest([self.in_any_dtype, self.model], {})[:32]

    @property
    def entries(self) -> list[Path]:
        """The cache's file for each block."""
        return [cache_directory() / f"{self.key}-{block}.safetensors" for block in self.blocks]

    def provenance(self) -> dict[str, object]:
        """What a space records of it."""
        return {
            **self.anatomy.provenance(),
            "weights": self.weights,
            "estimator": self.estimator,
            **self.words.provenance(),
            "key": self.key,
            "recipe": self.in_any_dtype,
        }


def _rows_of_words(anatomy: Anatomy, token_ids: list[int]) -> dict[str, torch.Tensor]:
    """The head's rows for the words, in full, since the directions start from them."""
    head = {id(module) for module in anatomy.head.modules()}
    return {
        name: tensor[token_ids].to("cpu", torch.float32)
        for name, module, tensor in weights_of(anatomy.model, tied=True)
        if id(module) in head and tensor.ndim == 2 and len(tensor) > max(token_ids)
    }


def fit_directions(
    recipe: Recipe, checkpoint: Path | None = None
) -> tuple[torch.Tensor, list[dict[str, object]]]:
    """The categories' directions [blocks, K, D] at any length, and each block's provenance.

    Work is saved to `checkpoint` as it goes, and resumed from there.
    """
    contrast, prompts = recipe.words.contrast, recipe.prompts
    advice = (
        "Fit on an unquantized copy or take a basis from a released lens, save it, and pass it "
        "as attach(model, space=Space.load(path))."
    )
    with backward_passes(recipe.anatomy.model, advice):
        cotangents = token_cotangents(recipe.anatomy, recipe.words.token_ids)
        require_true_gradient(recipe.anatomy, recipe.blocks[0], prompts[0])
        pullback = Pullback(recipe.anatomy, recipe.blocks)
        with Checkpoint(pullback, checkpoint, "Fitting directions") as saved:
            # Once the words' norms are known, a category is linear in its cotangents, and a prompt
            # needs one pass for each category.
            if recipe.estimator == "sampled":
                weights = word_weights(pullback, saved, contrast, cotangents, prompts[0])
                return converged_mean(saved, (contrast * weights) @ cotangents, prompts)
            split = len(prompts) if recipe.exact else 1
            saved.expect("words", len(cotangents) * split)
            saved.expect("categories", len(contrast) * len(prompts[split:]))
            words = saved.sum("words", cotangents, prompts[:split])
            weights, scales = shared_weights(words)
            rest = saved.sum("categories", (contrast * weights) @ cotangents, prompts[split:])
    directions = contrast @ unit(words) + scales[..., None] * rest
    return directions, [{"prompts": len(prompts)}] * len(directions)


def cached_spaces(recipe: Recipe) -> list[Space]:
    """The bundled or cached space at each of the recipe's blocks, fitted first if need be.

    What the default gave once, it goes on giving, since policies and references are fitted on it.
    So a full fit stands in for a sampled one only if it was there first.
    """
    full = replace(recipe, full=True)
    cached = next((one for one in (recipe, full) if any(map(os.path.exists, one.entries))), None)
    if cached is None:
        for path in BUNDLED.glob("*.safetensors"):
            if spaces := _load([path], full):
                return spaces
    recipe = cached or recipe
    stem, entries = cache_directory() / recipe.key, recipe.entries
    if spaces := _load(entries, recipe):
        return spaces

    with lock(stem.with_suffix(".lock"), "space"):
        if spaces := _load(entries, recipe):  # another process was first
            return spaces
        if os.path.exists(entries[0]):
            _log.warning("The cached space %s is damaged; fitting it again.", entries[0])
        checkpoint = stem.with_suffix(".partial")
        spaces = fit_spaces(recipe, checkpoint)
        with caching("fitted space"):
            for space, entry in zip(spaces, entries, strict=True):
                space.save(entry)
            checkpoint.unlink(missing_ok=True)
    return spaces


def _load(paths: list[Path], recipe: Recipe) -> list[Space]:
    """The spaces in these files, or none unless all are whole and of this recipe."""
    try:
        spaces = [Space.load(path) for path in paths]
    except (OSError, ValueError):
        return []
    if any(space.provenance.get("key") != recipe.key for space in spaces):
        return []
    for space in spaces:
        space.provenance |= recipe.words.provenance()  # dropped words are no part of the key
    return spaces


def fit_spaces(recipe: Recipe, checkpoint: Path | None = None) -> list[Space]:
    """A fresh fit at each of the recipe's blocks, which resumes from any `checkpoint`."""
    fitted = zip(recipe.blocks, *fit_directions(recipe, checkpoint), strict=True)
    return [
        space_along(directions, recipe.words.names, block, recipe.provenance() | record)
        for block, directions, record in fitted
    ]
