"""Choosing the back end for a device, and checking a kernel before its first use."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import logging
import math
from collections.abc import Callable, Iterable

import torch

from . import arguments, kernels
from .arguments import ALIGNMENT, DTYPE_CODES, MAX_SPACES, Inputs, Readout, Stage
from .kernels import native
from .reference import reference_readout

Kernel = Callable[[Inputs, Readout], None]
KERNELS: dict[str, Kernel] = {
    "cpu": kernels.native_readout,
    "cuda": kernels.native_readout,
    "triton": kernels.triton_readout,
    "torch": reference_readout,
}
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

# The dtype of the logits, and the number of spaces. Triton compiles a kernel for each of these.
_Variant = tuple[torch.dtype, int]

_log = logging.getLogger("ulens_fast")
_resolved: dict[tuple[str, torch.device, torch.dtype, int], str] = {}
_faults: dict[tuple[str, torch.device, _Variant | None], str | None] = {}


def resolve_backend(
    backend: str, device: torch.device, dtype: torch.dtype = torch.bfloat16, spaces: int = 1
) -> str:
    """The back end that reads logits of `dtype` on `device`, with that many spaces.

    One that is asked for by name raises if it cannot.
    """
    if (known := _resolved.get((backend, device, dtype, spaces))) is not None:
        return known
    variant = dtype if dtype in DTYPE_CODES else torch.float32, min(spaces, MAX_SPACES)
    if backend == "auto":
        candidates = _PREFERRED.get(device.type, ())
        working = (name for name in candidates if not _obstacle(name, device, variant))
        chosen = next(working, "torch")
        if candidates and not kernels.HAS_EXTENSION:
            _say_the_extension_is_missing()
    elif backend not in KERNELS:
        raise ValueError(f"backend must be 'auto' or one of {tuple(KERNELS)}, not {backend!r}.")
    elif obstacle := _obstacle(backend, device, variant):
        raise RuntimeError(f"The {backend!r} back end is not available: {obstacle}.")
    else:
        chosen = backend
    if not arguments.is_capturing(device):  # where it could not be checked
        _resolved[backend, device, dtype, spaces] = chosen
    return chosen


@functools.cache  # so that it is said once
def _say_the_extension_is_missing() -> None:
    _log.warning(
        "ulens_fast was installed without its C++ extension, so PyTorch or Triton reads each step. "
        "The scores are the same up to rounding, but the lens takes longer, most of all on a CPU "
        "and in a server. To get the extension, install GCC or Clang and Python's headers (on "
        "Windows, within WSL), and then install ulens_fast again."
    )


def _obstacle(name: str, device: torch.device, variant: _Variant) -> str | None:
    if name == "torch":
        return None
    if missing := _missing(name, device):
        return missing
    key = name, device, variant if name == "triton" else None
    if key not in _faults and not arguments.is_capturing(device):
        variants = [variant] if name == "triton" else itertools.product(DTYPE_CODES, (1, 2))
        _faults[key] = fault = _self_check(KERNELS[name], device, variants)
        if fault:
            _log.warning("The %r back end will not be used on %s: %s.", name, device, fault)
    return _faults.get(key)


def _missing(name: str, device: torch.device) -> str | None:
    if name in ("cpu", "cuda") and not kernels.HAS_EXTENSION:
        return "ulens_fast was installed without its C++ extension"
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


def _self_check(kernel: Kernel, device: torch.device, variants: Iterable[_Variant]) -> str | None:
    """What is wrong with the kernel in any of these variants, or None."""
    try:
        for dtype, spaces in variants:
            if kernel is kernels.triton_readout:
                _log.warning(
                    "Compiling the Triton kernel for %s logits and %d space(s). That takes a few "
                    "seconds, unless Triton has it in its cache.",
                    str(dtype).removeprefix("torch."),
                    spaces,
                )
            expected = _trial(reference_readout, torch.device("cpu"), dtype, spaces)
            if not torch.allclose(_trial(kernel, device, dtype, spaces), expected, 1e-4, 1e-3):
                return f"it disagrees with the reference in {dtype}"
    except Exception as error:  # compilers and drivers raise many kinds
        return f"its check raised {type(error).__name__}: {error}"
    return None


def _trial(kernel: Kernel, device: torch.device, dtype: torch.dtype, spaces: int) -> torch.Tensor:
    """All that a kernel writes for several tiles, an unaligned row, a masked span and a peak.

    It reads them alone, then as a whole step, and then judges that step with other tokens.
    """
    # Arithmetic instead of random numbers, to leave the caller's random state alone.
    wave = torch.arange(2 * 6151, dtype=torch.float32, device="cpu").square().sin()
    logits = (4 * wave).view(2, -1)
    logits[0, 2000:4200], logits[1, 5000] = -math.inf, 12
    logits, state = logits.to(device, dtype), wave[:600].view(2, 300).to(device, dtype)
    basis = (wave[1200:2400].view(300, 4) / 12).to(device)
    tokens, places, first = torch.tensor([[7, 5000], [1, 0], [0, 0]], device="cpu").to(device)

    alone = Inputs(logits, [state, -state][:spaces] + [state] * (spaces - 2), [basis] * spaces)
    step = alone._replace(
        tail=3, tokens=tokens, places=places, first_choices=first, stage=Stage(2, -logits)
    )
    again = step._replace(states=(), bases=(), tokens=places, places=None, only_tail=True)
    written = []
    for inputs in (alone, step, again):
        if not inputs.only_tail:
            values = basis.new_empty(2, ALIGNMENT + 4 * spaces + inputs.tail)
        kernel(inputs, Readout(values, owns_scratch=False))
        written.append(values.flatten().to("cpu", copy=True))
    return torch.cat([*written, first.cpu()])
