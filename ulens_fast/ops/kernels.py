"""The calls into the compiled kernels: the "cpu", "cuda" and "triton" back ends."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
from pathlib import Path

import torch

from .arguments import Inputs, Readout, plain_inputs

try:
    import ulens_fast._native as native
except ModuleNotFoundError as error:
    if importlib.util.find_spec("ulens_fast.triton_kernels") is None:  # which an install adds
        raise ImportError(
            f"The ulens_fast in {Path(__file__).parents[1]} has no compiled module. It is a source "
            "checkout, which hides any installed package: start Python in another folder, or "
            "build the module in place with `pip install -e .`."
        ) from error
    from . import no_extension as native  # type: ignore[no-redef]


def _start_team() -> int:
    """The address of the function that starts torch's own OpenMP threads, or 0.

    The extension links no OpenMP runtime, since a second one would compete with torch's.
    """
    if sys.platform != "linux":
        return 0
    for library in (None, torch._C.__file__):  # the order in which torch's own calls are bound
        if function := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


INSTRUCTION_SETS = tuple(native.cpu_instruction_sets())  # fastest first
HAS_EXTENSION = bool(INSTRUCTION_SETS)
IS_THREADED = HAS_EXTENSION and _start_team() != 0
if HAS_EXTENSION:
    native.use_torch(torch.Tensor, _start_team())


def native_readout(
    inputs: Inputs, out: Readout, instruction_set: int = -1, tiles_per_ticket: int = 0
) -> None:
    """Fills `out` on the CPU, or queues the CUDA kernel on the current stream.

    Args:
        inputs: They are copied only if the kernel cannot take them as they are.
        out: Where the rows go.
        instruction_set: An index of `INSTRUCTION_SETS`. By default it is chosen.
        tiles_per_ticket: How many tiles a CUDA warp takes. By default it is chosen.
    """
    plan = torch.get_num_threads(), instruction_set, tiles_per_ticket
    if native.read(inputs, out, *plan) is None:
        return
    inputs = plain_inputs(inputs, out.values)
    with torch.cuda.device(inputs.logits.get_device()):  # -1, for the CPU, does nothing
        if fault := native.read(inputs, out, *plan):
            raise ValueError(fault)


def triton_readout(inputs: Inputs, out: Readout) -> None:
    """Queues the Triton kernel on the current stream, to fill `out`."""
    from ..triton_kernels import readout as kernel

    inputs = plain_inputs(inputs, out.values)
    with torch.cuda.device(inputs.logits.get_device()):  # -1, under the interpreter, does nothing
        if inputs.only_tail:
            kernel.launch_tail(inputs, out.values)
        else:
            kernel.launch(inputs, out.values, *out.scratch(kernel.partials_per_row(inputs)))
