"""How likely a language model's answer is to be wrong, from the pass that produced it.

Example:
    lens = ulens_fast.attach(model)
    model.generate(**inputs)
    print(lens.last[0].percentile, lens.last[0].flags)
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import evaluation as evaluation
    from .core.grounding import Grounding as Grounding
    from .core.lens import Lens as Lens
    from .core.policy import Policy as Policy
    from .core.reading import Decision as Decision
    from .core.reference import Reference as Reference
    from .core.space import Space as Space
    from .core.trace import Span as Span
    from .core.trace import Trace as Trace
    from .core.tracer import Tracer as Tracer
    from .engines import attach as attach
    from .engines.hf.steer import steer as steer
    from .engines.hf.streaming import StopWhenUncertain as StopWhenUncertain
    from .fitting.jacobian import JacobianLens as JacobianLens
    from .fitting.word_search import sort_words as sort_words
    from .fitting.word_search import suggest_words as suggest_words
    from .models.anatomy import UnsupportedModelError as UnsupportedModelError
    from .ops import fused_readout as fused_readout

__version__ = "0.12.0"

# Each public name's module, which is imported when the name is first used.
_HOMES = {
    "Decision": ".core.reading",
    "Grounding": ".core.grounding",
    "JacobianLens": ".fitting.jacobian",
    "Lens": ".core.lens",
    "Policy": ".core.policy",
    "Reference": ".core.reference",
    "Space": ".core.space",
    "Span": ".core.trace",
    "StopWhenUncertain": ".engines.hf.streaming",
    "Trace": ".core.trace",
    "Tracer": ".core.tracer",
    "UnsupportedModelError": ".models.anatomy",
    "attach": ".engines",
    "fused_readout": ".ops",
    "sort_words": ".fitting.word_search",
    "steer": ".engines.hf.steer",
    "suggest_words": ".fitting.word_search",
}
__all__ = [*_HOMES, "evaluation"]


def __getattr__(name: str) -> object:
    if name == "evaluation":
        return importlib.import_module(".evaluation", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
