"""The recipe on other concepts, and steering. docs/other-directions-results.md has the results."""
