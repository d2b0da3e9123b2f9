"""How likely a language model's answer is to be wrong, from the pass that produced it.

Example:
    lens = ulens_fast.attach(model)
    model.generate(**inputs)
    print(lens.last[0].percentile, lens.last[0].flags)
"""

import importlib
from typing import TYPE_CHECKING, Any

from .attaching import attach
from .core.grounding import Grounding
from .core.policy import Decision, Policy
from .core.reference import Reference
from .core.space import Space
from .core.spans import Span
from .core.trace import Trace
from .engines.hf.lens import Lens
from .engines.hf.steer import steer
from .engines.hf.stopping import StopWhenUncertain
from .fitting.jacobian.lens import JacobianLens
from .fitting.word_search import sort_words, suggest_words
from .models.anatomy import UnsupportedModelError
from .ops import fused_readout

if TYPE_CHECKING:
    from . import evaluation

__version__ = "0.9.0"

__all__ = [
    "Decision",
    "Grounding",
    "JacobianLens",
    "Lens",
    "Policy",
    "Reference",
    "Space",
    "Span",
    "StopWhenUncertain",
    "Trace",
    "UnsupportedModelError",
    "attach",
    "evaluation",
    "fused_readout",
    "sort_words",
    "steer",
    "suggest_words",
]


def __getattr__(name: str) -> Any:
    if name == "evaluation":
        return importlib.import_module(".evaluation", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
