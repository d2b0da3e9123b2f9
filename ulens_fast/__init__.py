"""How likely a language model's answer is to be wrong, from the pass that produced it."""

from .engines.hf.lens import Lens, attach
from .engines.hf.stopping import StopWhenUncertain
from .models.anatomy import UnsupportedModelError
from .ops import fused_readout
from .spaces.space import Space
from .trace import Trace

__version__ = "0.1.0"

__all__ = [
    "Lens",
    "Space",
    "StopWhenUncertain",
    "Trace",
    "UnsupportedModelError",
    "attach",
    "fused_readout",
]
