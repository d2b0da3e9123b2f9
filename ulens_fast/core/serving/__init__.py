"""What every server shares, from the operator's settings to the `ulens` object of a choice."""
