"""Adapters that feed an engine's steps to the kernel and to the scoring rule.

A new engine must:

1. Make a `Rule` from a `Space`, a `ThinkingFinder`, a `Padding`, the model's `Identity` and any
   references, and a `StepReader` from `rule.columns`.
2. At each step, get the raw logits, before any mask or penalty, and the output of each of
   `reader.blocks`.
3. Once the tokens are chosen, call `reader.read` with all three. If the sampler would have changed
   the logits or states by then, copy them first.
4. If anything but plain sampling applies, put what `overriding` gives in the rows' last column.
5. Keep each row with its request.
6. If `rule.needs_last_token_read`, run one more step where that is possible.
7. Describe the ended answer as an `Answer`, with its reason from `finish_reason_of`.
8. Call `rule.trace`.
9. Put the result where the engine's users look, and refuse at start-up what cannot be read.
10. To be evaluated, implement `Engine` of `evaluation/runners/engine.py`.
11. Pass `tests/support/conformance.py`.

For a server, `core/serving` does most of this: `BatchReader` steps 3 to 5, and `Scorer` 1 and 8.
"""
