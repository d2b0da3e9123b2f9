"""The compiled module, and tensors in the form that it takes."""

from __future__ import annotations

from pathlib import Path

import torch  # before the extension, which then shares torch's OpenMP threads

try:
    import ulens_fast._native as native
except ModuleNotFoundError as error:
    raise ImportError(
        f"The ulens_fast in {Path(__file__).parents[1]} has no compiled module. If that is a "
        "source checkout, it hides the installed package: start Python in another folder, or "
        "build the module in place with `pip install -e .`."
    ) from error

__all__ = ["DTYPE_CODES", "native", "rows"]

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def rows(tensor: torch.Tensor) -> tuple[int, int, int, int]:
    """(address, dtype, width, row stride) of a matrix whose rows are contiguous."""
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], tensor.shape[1], tensor.stride()[0]
