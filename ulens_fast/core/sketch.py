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
# The distance between two unit directions, which is a cosine of 0.995. A refit in bfloat16 stays
# well within it, and other words, corpora or blocks lie well outside. A sampled fit and the full
# one lie about this far apart, so they may or may not match.
_SAME_WITHIN = 0.1


@dataclass(frozen=True)
class Sketch:
    """A basis seen along fixed random vectors, which keeps distances to within about a fifth.

    Attributes:
        layout: A digest of the space's names, block and width.
        dtype: That of the model that it was fitted on, if known.
        weights: The fingerprint of that model, if known.
        directions: K rows of projections, in hundredths.
    """

    layout: str
    dtype: str | None
    weights: str | None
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
            provenance.get("dtype"),
            provenance.get("weights"),
            tuple(map(tuple, directions)),
        )

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Sketch:
        """The inverse of `dataclasses.asdict`."""
        directions = np.array(saved["directions"], dtype=np.int16).reshape(-1, _PROJECTIONS)
        rows = tuple(map(tuple, directions.tolist()))
        return cls(str(saved["layout"]), saved["dtype"], saved["weights"], rows)

    def matches(self, other: Sketch) -> bool:
        """Whether the two spaces differ by no more than the rounding of a fit."""
        if self.layout != other.layout or len(self.directions) != len(other.directions):
            return False
        # Light training moves the scores more than the basis. Only in one dtype do the fingerprints
        # show it, since rounding the weights changes them too.
        known = None not in (self.weights, other.weights) and self.dtype == other.dtype
        if known and self.weights != other.weights:
            return False
        distances = map(math.dist, self.directions, other.directions)
        return max(distances, default=math.inf) <= _SAME_WITHIN * 100 * math.sqrt(_PROJECTIONS)
