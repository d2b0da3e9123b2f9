"""Whether the doubt of a span finds the wrong sentences of an answer from memory."""
