"""Runs a module with the model's linear layers in 16-bit fixed point, on a CPU with AVX2.

    python -m benchmarks.quality.fixed_point ulens_fast eval --dtype float32 ...

Such a CPU has no fast bfloat16, and this halves the hours that the quality benchmarks take on it.
"""

from __future__ import annotations

import ctypes
import functools
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch.utils.weak import WeakIdKeyDictionary


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-mavx2", "-mfma", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC"]
        built = f"{folder}/fixed_point.so"
        subprocess.run(["c++", *flags, Path(__file__).with_suffix(".cpp"), "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.packed_bytes.restype = ctypes.c_long
    return library


def _call(name: str, *arguments: torch.Tensor | int) -> int:
    words = (a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments)
    return getattr(_library(), name)(*map(ctypes.c_long, words))


class Packed:
    """A float32 matrix [N, K], to multiply rows of K numbers by."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.shape = weight.shape
        self._bytes = torch.empty(_call("packed_bytes", *self.shape), dtype=torch.uint8)
        _call("pack", weight.detach().float().contiguous(), *self.shape, self._bytes)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(*x.shape[:-1], self.shape[0])
        _call("multiply", x.contiguous(), self._bytes, y, x.shape[:-1].numel(), *self.shape)
        return y


def use_fixed_point() -> torch.library.Library:
    """Takes over products with parameters, forward and backward, while the result is kept."""
    packed: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def mm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        owner = weight if weight._base is None else weight._base
        if not isinstance(owner, torch.nn.Parameter) or x.dtype is not torch.float32:
            return torch.mm(x, weight, out=x.new_empty(0))
        layouts = packed.setdefault(owner, {})
        layout = (weight.data_ptr(), weight.shape, weight.stride())
        if layouts.get(layout, (None,))[0] != owner._version:
            layouts[layout] = owner._version, Packed(weight.T)
        return layouts[layout][1](x)

    def addmm(
        bias: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, beta: float = 1, alpha: float = 1
    ) -> torch.Tensor:
        return beta * bias + alpha * mm(x, weight)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("mm", mm, "CPU")
        library.impl("addmm", addmm, "CPU")
    return library


if __name__ == "__main__":
    kept = use_fixed_point()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
