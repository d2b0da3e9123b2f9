"""The CUDA kernel, compiled for the host through shim.cpp and called like any back end."""

import ctypes
import functools
import itertools
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.support.words import words_of
from ulens_fast.ops.arguments import plain_inputs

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


def readout(inputs, out, multiprocessors=1, tiles_per_ticket=0):
    inputs = plain_inputs(inputs, out.values)
    arguments = words_of(inputs, out.values)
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
        tiles_per_ticket,
        next(_seeds),
    )
    assert FAULTS[fault] is None
    assert not tickets.any()
    assert partials[-1].isnan()
