"""The runs behind docs/results.md: their questions, how they are made, and their figures."""
