"""The plugin inside the real vLLM, on the CPU. `make test-vllm` sets up what they need."""
