"""The recipe on other concepts, and steering. docs/concept-results.md has the results."""
