"""Which GPU kernels this installation has. One that is there and broken is not left out."""

from importlib.util import find_spec

import torch

from ulens_fast.ops.kernels import native

from .stage import REAL


def absent():
    """Kernel -> why it is not there."""
    reasons = {}
    if REAL and torch.version.hip:
        reasons["cuda"] = "it needs an NVIDIA GPU"
    elif REAL and not native.has_cuda:
        reasons["cuda"] = "the extension was built without nvcc"
    if not find_spec("triton"):
        reasons["triton"] = "Triton is not installed"
    return reasons
