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

binaries = []
run = readout.readout_kernel.run
readout.readout_kernel.run = lambda *args, warmup, **kwargs: binaries.append(
    run(*args, warmup=True, **kwargs)
)

for architecture in (80, 90):
    driver = SimpleNamespace(
        get_current_device=lambda device=architecture: device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda sm=architecture: GPUTarget("cuda", sm, 32),
    )
    triton.runtime.driver.set_active(driver)
    for name in ("float32", "bfloat16", "float16"):
        rows = torch.zeros(2, 4096, dtype=getattr(torch, name))
        out, tickets, partials = torch.zeros(2, 10), torch.zeros(2).int(), torch.zeros(9).double()
        readout.launch(rows, rows[:, :64], torch.zeros(64, 4), out, tickets, partials)
        readout.launch(
            rows[:1, 1:], rows[:1, 3:4], torch.zeros(1, 1), out[1:], tickets[1:], partials
        )
        assert binaries[-1] is binaries[-2], "sizes or alignment chose another binary"
        stem = Path(sys.argv[1], f"sm_{architecture}-{name}")
        stem.with_suffix(".cubin").write_bytes(binaries[-1].asm["cubin"])
        stem.with_suffix(".ptx").write_text(binaries[-1].asm["ptx"])
