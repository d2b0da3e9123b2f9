"""Fitting a basis without forming the Jacobian."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..files.tensors import digest
from ..models.anatomy import Anatomy
from ..models.identity import identity_of, weights_of
from ..models.passes import backward_passes
from ..models.tokenizer import text_tokenizer
from ..models.unembedding import token_cotangents
from ..models.weights import in_any_dtype
from .basis import unit
from .checkpoint import Checkpoint
from .convergence import converged_mean
from .corpus import CorpusLike, prompts_for
from .earlier import digest_of_model
from .gradient_check import require_true_gradient
from .pullback import Pullback
from .word_norms import shared_weights, word_weights
from .words import WordsLike, WordTokens, words_for

# Part of every key: take an unused number when the same inputs give another basis.
_VERSIONS = {"exact": 1, "full": 1, "sampled": 2}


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
        tokenizer: Any,
        words: WordsLike = None,
        corpus: CorpusLike = None,
        blocks: Iterable[int] | None = None,
        exact: bool = False,
        full: bool = False,
    ) -> Recipe:
        """From the arguments of `Space.fit_blocks`, which it checks."""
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

    def as_earlier(self) -> Recipe:
        """The same, under the key that releases up to 0.7 gave it."""
        return replace(self, model=digest_of_model(self.anatomy, self.words.token_ids))

    @property
    def estimator(self) -> str:
        """Which fit this is: "sampled", "full" or "exact"."""
        return "exact" if self.exact else "full" if self.full else "sampled"

    @property
    def key(self) -> str:
        """The recipe's name in the cache."""
        return self._digest(self.model, self.blocks[0] if len(self.blocks) == 1 else self.blocks)

    @property
    def in_any_dtype(self) -> str:
        """What its refits share, on any machine and in any float dtype."""
        return self._digest(in_any_dtype(self.weights), self.blocks)[:16]

    def _digest(self, model: str, blocks: object) -> str:
        # The tokenizer, words and corpus enter as what the fit sees of them: token ids.
        parts = [
            _VERSIONS[self.estimator],
            model,
            blocks,
            self.exact,
            self.words.names,
            self.words.token_ids,
            self.prompts,
        ]
        return digest(parts, {"contrast": self.words.contrast})[:32]

    def provenance(self) -> dict[str, Any]:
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
    """The head's, in full, since the directions start from them."""
    head = {id(module) for module in anatomy.head.modules()}
    return {
        name: tensor[token_ids].to("cpu", torch.float32)
        for name, module, tensor in weights_of(anatomy.model, tied=True)
        if id(module) in head and tensor.ndim == 2 and len(tensor) > max(token_ids)
    }


def fit_smallest_category(recipe: Recipe) -> torch.Tensor:
    """The direction [blocks, D] of the category with the fewest words, for a share of the cost."""
    contrast = recipe.words.contrast
    row = int(contrast.count_nonzero(dim=1).argmin())
    columns = contrast[row].nonzero()[:, 0].tolist()
    words = replace(
        recipe.words,
        names=recipe.words.names[row : row + 1],
        token_ids=[recipe.words.token_ids[column] for column in columns],
        contrast=contrast[row : row + 1, columns],
    )
    return fit_directions(replace(recipe, words=words))[0][:, 0]


def fit_directions(
    recipe: Recipe, checkpoint: Path | None = None
) -> tuple[torch.Tensor, list[dict[str, Any]]]:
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
