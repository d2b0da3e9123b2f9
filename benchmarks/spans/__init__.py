"""Whether the doubt of a span finds invented values and wrong sentences."""
