"""Telling a refit of a space from another space, by a few numbers that a trace can carry."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..files.tensors import digest

_PROJECTIONS = 64
# Distances between two unit directions. Refits of one recipe may stop at different passages, and
# lie within half of the first limit. Without a recipe, only rounding passes: a sampled fit and the
# full one, at a cosine near 0.995, are twice as far apart as the second limit.
_OF_ONE_RECIPE, _OF_ROUNDING = 0.2, 0.05


@dataclass(frozen=True)
class Sketch:
    """A basis seen along fixed random vectors, which keeps distances to within about a fifth.

    Attributes:
        layout: A digest of the space's names, block and width.
        recipe: A digest of the model, words, corpus and estimator of its fit, if known.
        directions: K rows of projections, in hundredths.
    """

    layout: str
    recipe: str | None
    directions: tuple[tuple[int, ...], ...]

    @classmethod
    def of(
        cls, basis: torch.Tensor, names: Sequence[str], block: int, provenance: Mapping[str, Any]
    ) -> Sketch:
        """The sketch of a space with these parts."""
        # A hash, unlike a library's generator, gives the same signs in every release.
        drawn = hashlib.shake_256(b"ulens_fast").digest(len(basis) * _PROJECTIONS // 8)
        signs = 2.0 * np.unpackbits(np.frombuffer(drawn, np.uint8)).reshape(len(basis), -1) - 1
        directions = (100 * basis.numpy().T @ signs).round().astype(int).tolist()
        return cls(
            digest([list(names), block, len(basis)], {})[:16],
            provenance.get("recipe"),
            tuple(map(tuple, directions)),
        )

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Sketch:
        """The inverse of `dataclasses.asdict`."""
        directions = np.array(saved["directions"], dtype=np.int16).reshape(-1, _PROJECTIONS)
        rows = tuple(map(tuple, directions.tolist()))
        return cls(str(saved["layout"]), saved.get("recipe"), rows)

    def matches(self, other: Sketch) -> bool:
        """Whether the two spaces are fits of one recipe, or differ by no more than rounding."""
        if self.layout != other.layout or len(self.directions) != len(other.directions):
            return False
        one_recipe = self.recipe is not None and self.recipe == other.recipe
        limit = _OF_ONE_RECIPE if one_recipe else _OF_ROUNDING
        distances = map(math.dist, self.directions, other.directions)
        return max(distances, default=math.inf) <= limit * 100 * math.sqrt(_PROJECTIONS)
