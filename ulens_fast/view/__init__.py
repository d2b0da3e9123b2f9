"""Showing readings: in a terminal, as a page, and as a plot."""
