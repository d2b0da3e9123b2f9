"""The vLLM plugin. A step's rows travel from `worker` through `wire` to `front_end`."""
