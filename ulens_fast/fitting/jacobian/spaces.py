"""Taking a space from a whole J-lens, with no backward pass through the blocks."""

from __future__ import annotations

from typing import Any

import torch

from ...core.space import Space, WordsLike
from ...models.anatomy import Anatomy
from ...models.passes import backward_passes
from ...models.tokenizer import text_tokenizer
from ...models.unembedding import token_cotangents
from ..basis import space_along, unit
from ..words import words_for
from .lens import LensLike, one_block


def space_from_lens(
    lens: LensLike, model: Any, tokenizer: Any, words: WordsLike, block: int | None, gain: str
) -> Space:
    """See `Space.from_lens`."""
    if gain not in ("applied", "stored"):
        raise ValueError(f'gain must be "applied" or "stored", not {gain!r:.60}.')
    anatomy = Anatomy.of(model)
    with torch.device("cpu"):  # whatever default device the caller has set
        tokens = words_for(anatomy, words, text_tokenizer(tokenizer))
        lens = one_block(lens, anatomy, block)
        with backward_passes(anatomy.model, "Load its head unquantized."):
            cotangents = token_cotangents(anatomy, tokens.token_ids, gain == "stored")
        [block] = lens.blocks
        provenance = {
            **anatomy.provenance(),
            "estimator": "r-lens" if lens.provenance.get("r_lens") else "lens",
            "gain": gain,
            "prompts": lens.n_prompts,
            **tokens.provenance(),
        }
        directions = tokens.contrast @ unit(cotangents @ lens[block].double())
        return space_along(directions, tokens.names, block, provenance)
