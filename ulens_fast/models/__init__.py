"""Finding the parts of a transformers model, and running it without changing it."""
