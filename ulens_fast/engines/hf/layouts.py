"""The two ways in which a batch of answers goes through a model after their shared start."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from transformers.cache_utils import Cache, DynamicLayer

from ...models.anatomy import Anatomy

_MOST_PACKED = 2560  # tokens after the start; each costs every row attention
_SHARED = -1
_GO_BY_THE_CACHE = ("doge", "llama4_text")  # their attention depends on how many tokens it holds


class Layout(Protocol):
    """Its `cache` is the model's, or None before the first pass."""

    cache: Any

    def inputs(self, ids: torch.Tensor) -> dict[str, Any]:
        """The model's arguments for the next tokens [B, N] of each answer."""

    def last(self, values: torch.Tensor) -> torch.Tensor:
        """[B, ...], at each answer's last token, from the values of that pass."""

    def keep(self, rows: Sequence[int]) -> None:
        """Goes on with these answers alone."""


class Stacked:
    """A `Layout` that any model takes. Each answer has a row, and so a copy of the start."""

    def __init__(self, start: Cache | None, rows: int) -> None:
        self.cache: Any = copy.deepcopy(start)
        if start is not None:
            self.keep([0] * rows)

    def inputs(self, ids: torch.Tensor) -> dict[str, Any]:
        """See `Layout`."""
        return {"input_ids": ids, "logits_to_keep": 1}

    def last(self, values: torch.Tensor) -> torch.Tensor:
        """See `Layout`."""
        return values[:, -1]

    def keep(self, rows: Sequence[int]) -> None:
        """See `Layout`."""
        self.cache.reorder_cache(torch.tensor(rows))


class Packed:
    """A `Layout` in which all the answers follow the start in one row, and a mask keeps them apart.

    The start's keys and values are then stored and read once, and not once for each answer.
    """

    def __init__(self, start: Cache, rows: int, anatomy: Anatomy) -> None:
        self.cache: Any = copy.deepcopy(start)
        self._position = start.get_seq_length()
        self._dtype, self._rows = anatomy.model.dtype, torch.arange(rows, device=anatomy.device)
        self._owners = self._rows.new_full([self._position], _SHARED)  # of each cached token

    @staticmethod
    def suits(start: Cache, tokens: int, anatomy: Anatomy) -> bool:
        """Whether the model's attention is plain, and so many `tokens` after the start are few."""
        config = anatomy.model.config.get_text_config()
        return (
            tokens <= _MOST_PACKED
            and anatomy.model.is_backend_compatible()
            and config._attn_implementation in ("sdpa", "eager")
            and config.model_type not in _GO_BY_THE_CACHE
            and all(type(layer) is DynamicLayer for layer in start.layers)
        )

    def inputs(self, ids: torch.Tensor) -> dict[str, Any]:
        """The tokens go by position, so those that end the answers come last."""
        rows, count = ids.shape
        positions = torch.arange(count, device=ids.device).repeat_interleave(rows) + self._position
        new, cached = self._rows.repeat(count), len(self._owners)
        self._owners, self._position = torch.cat([self._owners, new]), self._position + count
        seen = ((self._owners == new[:, None]) | (self._owners == _SHARED)).tril(cached)
        mask = torch.zeros_like(seen, dtype=self._dtype)
        return {
            "input_ids": ids.T.reshape(1, -1),
            "logits_to_keep": rows,
            "position_ids": positions[None],
            "attention_mask": mask.masked_fill(~seen, torch.finfo(self._dtype).min)[None, None],
        }

    def last(self, values: torch.Tensor) -> torch.Tensor:
        """See `Layout`."""
        return values[0, -len(self._rows) :]

    def keep(self, rows: Sequence[int]) -> None:
        """The tokens of the others stay in the cache, unseen."""
        self._rows = self._rows[list(rows)]
