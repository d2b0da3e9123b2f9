"""The fused readout: checks, dispatch, and the PyTorch reference."""

from .backends import resolve_backend
from .dispatch import fused_readout, read_step
from .result import Inputs, Readout

__all__ = ["Inputs", "Readout", "fused_readout", "read_step", "resolve_backend"]
