"""The vLLM plugin. A step's rows travel from the worker through `wire` to `front_end`.

The model returns the blocks' states through the output that feeds EAGLE-3, which compiled graphs
and pipeline stages already carry. A drafter is given those that it asked for, and no others.

Once the tokens are sampled, one launch reads the whole batch. If a request has a grammar, a bias, a
penalty, a ban, a thinking budget or a temperature above 1, it comes before the sampler, and one
more pass finds the model's own choices. A token's 56 bytes are copied to the host without blocking,
ahead of the copy that vLLM already waits for; a GPU in confidential-computing mode makes that copy
block. They collect on vLLM's own state for the request, so aborts need no code.
"""
