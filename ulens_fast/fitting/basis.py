"""From pulled-back words to orthonormal directions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..core.space import Space

# Below this ratio of singular values, rounding noise would choose a direction.
_INDEPENDENT_ABOVE = 1e-4


def unit(rows: torch.Tensor) -> torch.Tensor:
    """Each row over its length; a row of zeros stays one."""
    return rows * inverse_norms(rows)[..., None]


def inverse_norms(rows: torch.Tensor) -> torch.Tensor:
    """One over each row's length, or 0 for a row of zeros."""
    norms = rows.norm(dim=-1)
    return torch.where(norms > 0, 1 / norms, 0)


def require_independent(rows: torch.Tensor, names: Sequence[str]) -> None:
    """Raises if the categories' rows [K, N] are linearly dependent, and names those involved."""
    for name, row in zip(names, rows, strict=True):
        if not row.norm() > 1e-12:
            raise ValueError(
                f"The anchors and poles of category {name!r} cancel, so it has no direction."
            )
    directions = unit(rows)
    values, vectors = torch.linalg.eigh(directions @ directions.T)
    if values[0] < _INDEPENDENT_ABOVE**2 * values[-1]:
        involved = [name for name, w in zip(names, vectors[:, 0], strict=True) if w.abs() > 0.01]
        raise ValueError(
            f"The categories {involved} are linearly dependent; drop one or change its words."
        )


def nearest_orthonormal(directions: torch.Tensor) -> torch.Tensor:
    """B (B^T B)^(-1/2) as [..., D, K], where B's columns are the unit `directions` [..., K, D]."""
    left, _, right = torch.linalg.svd(unit(directions).mT, full_matrices=False)
    basis: torch.Tensor = left @ right
    return basis


def lowdin(directions: torch.Tensor, names: Sequence[str]) -> torch.Tensor:
    """`nearest_orthonormal` for the categories' `directions` [K, D], which must be independent."""
    require_independent(directions, names)
    return nearest_orthonormal(directions)


def space_along(
    directions: torch.Tensor, names: Sequence[str], block: int, provenance: Mapping[str, Any]
) -> Space:
    """The space nearest to the categories' `directions` [K, D], which records their cosines."""
    basis, units = lowdin(directions, names), unit(directions)
    cosines = (units @ units.T).round(decimals=6).tolist()
    return Space(basis, names, block, {**provenance, "cosines": cosines})
