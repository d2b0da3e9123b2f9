"""The prompts of one `generate` call, as the model read them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import modes
from .scored_model import ScoredModel


class Prompts:
    """Rows are those of the returned sequences, of which one prompt may have several.

    Attributes:
        ids: Each row's tokens without those that are masked. Empty for a prompt of embeddings.
        padded: Whether padding took part in a row's answer, where its ids alone do not show that.
        count: How many prompts the caller gave.
    """

    def __init__(
        self, scored: ScoredModel, arguments: Mapping[str, Any], ids: torch.Tensor, mask: Any
    ) -> None:
        """`ids` is [rows, P]. `mask` is `generate`'s own, with a row for each beam or sample."""
        self._arguments, given = arguments, modes.prompt_of(arguments)
        self.count = len(ids) if given is None else len(given)
        self.ids: list[list[int]] = ids.tolist()
        self.padded = [False] * len(ids)
        self._masks: list[list[int]] = []
        if torch.is_tensor(mask) and mask.ndim == 2:
            each = mask.tolist()
            self._masks = [each[row * len(each) // len(ids)] for row in range(len(ids))]
        ignores_masks = scored.anatomy.architecture == "rwkv"
        for row, kept in enumerate(self._masks):
            self.padded[row] = not (all(kept) if ignores_masks else kept[-1])
            if 0 < ids.shape[1] <= len(kept):  # the mask is longer if it covers a reused cache too
                self.ids[row] = list(itertools.compress(self.ids[row], kept[-ids.shape[1] :]))
        if arguments.get("attention_mask") is None and not any(self.padded):
            self.padded = scored.rule.padding.padded_rows(self.ids)

    def embeddings(self, rows: Sequence[int]) -> list[torch.Tensor] | None:
        """These rows' prompts [P, D] without padding, if the caller gave embeddings."""
        if (given := self._arguments.get("inputs_embeds")) is None:
            return None
        prompts = {row: given[row * self.count // len(self.ids)] for row in rows}
        if not self._masks:
            return list(prompts.values())
        return [prompt[list(map(bool, self._masks[row]))] for row, prompt in prompts.items()]
