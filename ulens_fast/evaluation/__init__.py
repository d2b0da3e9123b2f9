"""Measuring how well scores rank errors, and turning them into decisions."""

from .ranking import metrics

__all__ = ["metrics"]
