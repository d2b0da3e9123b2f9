"""Measuring how well scores find a model's wrong answers. It needs the `eval` extra."""

from .grading import grade
from .ranking import metrics
from .running import run

__all__ = ["grade", "metrics", "run"]
