"""Which back end serves a device. Each is checked against the reference before it is trusted."""

from __future__ import annotations

import importlib.util
import itertools
import logging
import math
from collections.abc import Callable

import torch

from . import cpu, gpu, reference
from .native import DTYPE_CODES, native
from .result import ALIGNMENT, Inputs, Readout

Kernel = Callable[[Inputs, Readout], None]

KERNELS: dict[str, Kernel] = {
    "cpu": cpu.readout,
    "cuda": gpu.cuda_readout,
    "triton": gpu.triton_readout,
    "torch": reference.readout,
}
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

_log = logging.getLogger("ulens_fast")
_resolved: dict[tuple[str, torch.device], str] = {}
resolved_to_cpu: set[str] = set()  # the names that are known to give "cpu" on the CPU
_faults: dict[tuple[str, torch.device], str | None] = {}


def resolve_backend(backend: str, device: torch.device) -> str:
    """The back end that serves `device`. One asked for by name raises if it cannot."""
    if (known := _resolved.get((backend, device))) is not None:
        return known
    if backend == "auto":
        candidates = _PREFERRED.get(device.type, ())
        chosen = next((name for name in candidates if not _obstacle(name, device)), "torch")
    elif backend not in KERNELS:
        raise ValueError(f"backend must be 'auto' or one of {tuple(KERNELS)}, not {backend!r}.")
    elif obstacle := _obstacle(backend, device):
        raise RuntimeError(f"The {backend!r} back end is not available: {obstacle}.")
    else:
        chosen = backend
    if not gpu.is_capturing(device):  # where it could not be checked
        _resolved[backend, device] = chosen
        if chosen == "cpu":
            resolved_to_cpu.add(backend)
    return chosen


def _obstacle(name: str, device: torch.device) -> str | None:
    if name == "torch":
        return None
    if missing := _missing(name, device):
        return missing
    if (name, device) not in _faults and not gpu.is_capturing(device):
        _faults[name, device] = fault = _self_check(KERNELS[name], device)
        if fault:
            _log.warning("The %r back end will not be used on %s: %s.", name, device, fault)
    return _faults.get((name, device))


def _missing(name: str, device: torch.device) -> str | None:
    if name == "cuda" and not native.has_cuda:
        return "ulens_fast was built without nvcc"
    if name == "cuda" and torch.version.hip:
        return "it needs an NVIDIA GPU"
    needed = "cpu" if name == "cpu" else "cuda"
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        from ..triton_kernels.readout import is_interpreted

        if is_interpreted() and device.type == "cpu":
            return None
    return None if device.type == needed else f"it reads {needed} tensors, not {device.type} ones"


def _self_check(kernel: Kernel, device: torch.device) -> str | None:
    """Several tiles, an unaligned row, a masked span and a peak, alone and as a whole step."""
    # Arithmetic instead of random numbers, to leave the caller's random state alone.
    wave = torch.arange(2 * 6151, dtype=torch.float32, device="cpu").square().sin()
    logits = (4 * wave).view(2, -1)
    logits[0, 2000:4200], logits[1, 5000] = -math.inf, 12
    states, basis = wave[:1200].view(2, 2, 300), wave[1200:2400].view(300, 4) / 12
    indices = torch.tensor([[7, 5000], [1, 0]], device="cpu")

    def read(function: Kernel, where: torch.device, dtype: torch.dtype, tail: int) -> torch.Tensor:
        spaces = list(states[: 1 + bool(tail)].to(where, dtype))
        given = logits.to(where, dtype), spaces, [basis.to(where)] * len(spaces)
        values = wave.new_empty(2, ALIGNMENT + 4 * len(spaces) + tail, device=where)
        function(Inputs(*given, tail, *indices[:tail].to(where)), Readout(values, False))
        return values.cpu()

    try:
        for dtype, tail in itertools.product(DTYPE_CODES, (0, 3)):
            expected = read(reference.readout, wave.device, dtype, tail)
            if not torch.allclose(read(kernel, device, dtype, tail), expected, 1e-4, 1e-3):
                return f"it disagrees with the reference in {dtype}"
    except Exception as error:  # compilers and drivers raise many kinds
        return f"its check raised {type(error).__name__}: {error}"
    return None
