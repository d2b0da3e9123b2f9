"""What the vLLM plugin costs. They need vLLM installed."""
