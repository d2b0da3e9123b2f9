"""The CUDA kernel, compiled for the host through shim.cpp and called like any back end."""

import ctypes
import functools
import itertools
import subprocess
import tempfile
from pathlib import Path

import torch

from ulens_fast.ops.native import rows

FAULTS = [None, "a load out of bounds", "a misaligned load", "a deadlock"]
_seeds = itertools.count()


class Rows(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("width", ctypes.c_int64),
        ("stride", ctypes.c_int64),
    )


class Arguments(ctypes.Structure):
    _fields_ = (
        ("batch", ctypes.c_int64),
        ("logits", Rows),
        ("hidden", Rows),
        ("basis", ctypes.c_void_p),
        ("directions", ctypes.c_int),
        ("out", ctypes.c_void_p),
    )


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


def readout(logits, hidden, basis, out, multiprocessors=1):
    arguments = Arguments(
        len(logits),
        Rows(*rows(logits)),
        Rows(*rows(hidden)),
        basis.data_ptr(),
        basis.shape[1],
        out.values.data_ptr(),
    )
    size = len(logits) * library().shim_partials_per_row(ctypes.byref(arguments))
    # NaN shows a read before the write; one more element of each shows a write past the end.
    partials = torch.full((size + 1,), torch.nan, dtype=torch.float64)
    tickets = torch.zeros(len(logits) + 1, dtype=torch.int32)
    fault = library().shim_readout(
        ctypes.byref(arguments),
        ctypes.c_void_p(tickets.data_ptr()),
        ctypes.c_void_p(partials.data_ptr()),
        multiprocessors,
        next(_seeds),
    )
    assert FAULTS[fault] is None
    assert not tickets.any()
    assert partials[-1].isnan()
