"""The compiled module, and tensors in the form that it takes."""

from __future__ import annotations

import struct
from pathlib import Path

import torch  # before the extension, which then shares torch's OpenMP threads

from .result import MAX_SPACES, Inputs

try:
    import ulens_fast._native as native
except ModuleNotFoundError as error:
    raise ImportError(
        f"The ulens_fast in {Path(__file__).parents[1]} has no compiled module. If that is a "
        "source checkout, it hides the installed package: start Python in another folder, or "
        "build the module in place with `pip install -e .`."
    ) from error

__all__ = ["DTYPE_CODES", "PACK", "native", "words_of"]

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# By the number of spaces. Each takes the fields of `ReadoutArgs` in csrc/readout.h.
PACK = [struct.Struct(f"{16 + 6 * count}q").pack for count in range(MAX_SPACES + 1)]


def words_of(inputs: Inputs, values: torch.Tensor) -> bytes:
    """The `ReadoutArgs` that fill `values`."""
    logits, states, bases, tail, tokens, places = inputs
    words = [logits.shape[0], *_rows(logits), *_indices(tokens), *_indices(places)]
    words += states[0].shape[0], values.data_ptr(), values.shape[1], tail, len(bases)
    for state, basis in zip(states, bases, strict=True):
        words += *_rows(state), basis.data_ptr(), basis.shape[1]
    return PACK[len(bases)](*words)


def _rows(matrix: torch.Tensor) -> tuple[int, int, int, int]:
    return matrix.data_ptr(), DTYPE_CODES[matrix.dtype], matrix.shape[1], matrix.stride()[0]


def _indices(vector: torch.Tensor | None) -> tuple[int, int, int]:
    return (0, 0, 0) if vector is None else (vector.data_ptr(), vector.itemsize, vector.stride()[0])
