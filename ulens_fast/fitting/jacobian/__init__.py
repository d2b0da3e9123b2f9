"""Whole J-lenses: their fit, their files, and the spaces that they give."""
