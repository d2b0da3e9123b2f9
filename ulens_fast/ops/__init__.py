"""The fused readout: checks, dispatch, and the PyTorch reference."""

from .backends import resolve_backend
from .dispatch import fused_readout
from .result import Readout

__all__ = ["Readout", "fused_readout", "resolve_backend"]
