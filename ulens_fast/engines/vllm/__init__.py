"""The vLLM plugin. A step's readings travel from `worker` through `wire` to `scorer`."""
