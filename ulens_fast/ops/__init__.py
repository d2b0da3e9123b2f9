"""The fused readout: checks, dispatch, and the PyTorch reference."""

from .arguments import Inputs, Readout
from .readout import fused_readout, read_step, resolve_backend

__all__ = ["Inputs", "Readout", "fused_readout", "read_step", "resolve_backend"]
