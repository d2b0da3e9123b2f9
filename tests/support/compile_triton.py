"""Compiles the Triton kernel for GPUs that need not be present, and saves it in a given folder.

It goes through the real launcher, with a driver that only names a target.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from ulens_fast.triton_kernels import readout

from ulens_fast.ops.arguments import Inputs, Stage

VARIANTS = [("float32", 1), ("bfloat16", 1), ("float16", 1), ("bfloat16", 8)]

binaries = []


def compile_only(kernel):
    run = kernel.run
    kernel.run = lambda *args, warmup, **kwargs: binaries.append(run(*args, warmup=True, **kwargs))


compile_only(readout.readout_kernel)
compile_only(readout.tail_kernel)


def binary_for(inputs, offset=0):
    out, tickets, partials = torch.zeros(3, 50), torch.zeros(3).int(), torch.zeros(9).double()
    readout.launch(inputs, out[offset:], tickets[offset:], partials[offset:])
    return binaries[-1]


for architecture in (80, 90):
    driver = SimpleNamespace(
        get_current_device=lambda device=architecture: device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda sm=architecture: GPUTarget("cuda", sm, 32),
    )
    triton.runtime.driver.set_active(driver)
    for name, count in VARIANTS:
        rows, ids = torch.zeros(2, 2**19, dtype=getattr(torch, name)), torch.zeros(4, dtype=int)
        states, bases = [rows[:, :64]] * count, [torch.zeros(64, 4)] * count
        binary = binary_for(Inputs(rows, states, bases))
        odd = rows[:1, 1:4096], [rows.half()[:1, 3:4]] * count, [torch.zeros(2, 1)[1:]] * count
        for inputs in (
            Inputs(*odd),
            Inputs(*odd, 2, ids[1:2], ids.int()[1:2]),
            Inputs(rows, [state.float() for state in states], bases, 3, ids.int()[::2], ids[:2]),
            Inputs(rows, states, bases, 2, ids[:2], None, ids[2:], Stage(1, rows), rows[:, 1:2]),
        ):
            assert binary_for(inputs, 1) is binary, "more than a dtype and a count chose the binary"
        readout.launch_tail(Inputs(rows, (), (), 2, ids[:2]), torch.zeros(2, 50))
        stem = Path(sys.argv[1], f"sm_{architecture}-{name}-{count}")
        stem.with_suffix(".cubin").write_bytes(binary.asm["cubin"])
        stem.with_suffix(".ptx").write_text(binary.asm["ptx"])
