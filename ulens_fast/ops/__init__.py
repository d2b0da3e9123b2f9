"""The fused readout: checks, dispatch, and the PyTorch reference."""

from .arguments import Inputs, Readout, Stage
from .backends import resolve_backend
from .readout import fused_readout, read_step

__all__ = ["Inputs", "Readout", "Stage", "fused_readout", "read_step", "resolve_backend"]
