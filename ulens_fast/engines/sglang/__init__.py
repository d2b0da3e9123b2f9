"""The SGLang plugin. `worker` reads each step, and `front_end` scores an answer once it has ended.

The model returns the blocks' states through the output that feeds EAGLE-3, which CUDA graphs carry.
`arguments` turns that on, with no drafter.

One launch reads the whole batch: once it is sampled, or before if more than plain sampling applies.
The sampler writes over the logits, so unless the step is plainly greedy they are copied first. A
step's rows are copied to the host without blocking, and nothing ever waits for them: they are
handed to their requests once they have arrived. They stay in the scheduler until a request's last
message.
"""
