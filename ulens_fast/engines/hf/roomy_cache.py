"""A key-value cache that is not copied at every step, or whenever a row leaves."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

_SPARE_POSITIONS = 32


class _RoomyLayer(DynamicLayer):
    """`keys` and `values` [B, heads, T, size] are views of buffers with positions to spare."""

    keys: torch.Tensor
    values: torch.Tensor
    _buffers: list[torch.Tensor]

    def update(self, *states: Any, **_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        rows, _heads, used, _size = self.keys.shape
        length = used + states[0].shape[2]
        if length > self._buffers[0].shape[2]:
            spare = (0, 0, 0, length - used + _SPARE_POSITIONS)
            self._buffers = [
                torch.nn.functional.pad(old, spare) for old in (self.keys, self.values)
            ]
        self.keys, self.values = (buffer[:rows, :, :length] for buffer in self._buffers)
        self.keys[:, :, used:], self.values[:, :, used:] = states[:2]
        return self.keys, self.values

    def reorder_cache(self, kept: torch.Tensor) -> None:
        """Takes no more rows than there are, and copies only those that change place."""
        moved = (kept != torch.arange(len(kept))).nonzero()[:, 0]
        for states in (self.keys, self.values):
            states[moved] = states[kept[moved]]
        self.keys, self.values = self.keys[: len(kept)], self.values[: len(kept)]


def make_roomy(cache: Any) -> None:
    """Converts the layers that keep every position. Sliding and recurrent ones stay small."""
    for place, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[place] = roomy = _RoomyLayer()
            roomy.__dict__.update(vars(layer), _buffers=[layer.keys, layer.values])
