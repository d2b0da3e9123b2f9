"""Measuring how well scores find a model's wrong answers. It needs the `eval` extra."""

from typing import TYPE_CHECKING

from .grading import grade
from .ranking import metrics

if TYPE_CHECKING:
    from .running import run

__all__ = ["grade", "metrics", "run"]


def __getattr__(name: str) -> object:
    """Imports `run` when it is first used, since nothing else here needs torch."""
    if name != "run":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .running import run

    return run
