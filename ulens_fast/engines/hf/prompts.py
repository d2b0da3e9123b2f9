"""The prompts of one `generate` call, as the model read them."""

from __future__ import annotations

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
        self._arguments, self._rows = arguments, len(ids)
        given = modes.prompt_of(arguments)
        self.count = len(ids) if given is None else len(given)
        self._mask = None
        if torch.is_tensor(mask) and mask.ndim == 2:
            self._mask = mask[[row * len(mask) // len(ids) for row in range(len(ids))]].bool().cpu()
        self.ids = [self._unmasked(row, prompt).tolist() for row, prompt in enumerate(ids.cpu())]
        self.padded = [False] * len(ids)
        if self._mask is not None:
            ignores_masks = scored.anatomy.architecture == "rwkv"
            self.padded = (~(self._mask.all(1) if ignores_masks else self._mask[:, -1])).tolist()
        if arguments.get("attention_mask") is None and not any(self.padded):
            self.padded = scored.rule.padding.padded_rows(self.ids)

    def source(self, row: int) -> int:
        """Which of the caller's prompts a row answers."""
        return row * self.count // self._rows

    def embeddings(self, rows: Sequence[int]) -> list[torch.Tensor] | None:
        """These rows' prompts [P, D] without padding, if the caller gave embeddings."""
        given = self._arguments.get("inputs_embeds")
        return None if given is None else [self._unmasked(r, given[self.source(r)]) for r in rows]

    def _unmasked(self, row: int, prompt: torch.Tensor) -> torch.Tensor:
        # The mask is the longer where it covers a reused cache too.
        if self._mask is None or not 0 < len(prompt) <= self._mask.shape[1]:
            return prompt
        return prompt[self._mask[row, -len(prompt) :].to(prompt.device)]
