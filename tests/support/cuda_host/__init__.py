"""The CUDA kernel, compiled for the host through shim.cpp and called like any back end."""

import ctypes
import functools
import itertools
import subprocess
import tempfile
from pathlib import Path

import torch

from ulens_fast.ops.arguments import MAX_SPACES
from ulens_fast.ops.kernels import words_of

FAULTS = [None, "a load out of bounds", "a misaligned load", "a deadlock"]
_seeds = itertools.count()


@functools.cache
def library():
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/shim.so"
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{here.parents[2] / 'csrc'}"]
        subprocess.run(["c++", *flags, here / "shim.cpp", "-o", built], check=True)
        shim = ctypes.CDLL(built)
    shim.shim_partials_per_row.restype = shim.shim_wide_bytes.restype = ctypes.c_int64
    return shim


def readout(inputs, out, multiprocessors=1):
    # The kernel takes the whole struct, and so also the spaces that are not in use.
    arguments = words_of(inputs, out.values).ljust(8 * (16 + 6 * MAX_SPACES), b"\0")
    batch = len(inputs.logits)
    size = batch * library().shim_partials_per_row(arguments)
    # NaN shows a read before the write; one more element of each shows a write past the end.
    partials = torch.full((size + 1,), torch.nan, dtype=torch.float64)
    tickets = torch.zeros(batch + 1, dtype=torch.int32)
    fault = library().shim_readout(
        arguments,
        ctypes.c_void_p(tickets.data_ptr()),
        ctypes.c_void_p(partials.data_ptr()),
        multiprocessors,
        next(_seeds),
    )
    assert FAULTS[fault] is None
    assert not tickets.any()
    assert partials[-1].isnan()
