"""Settings and checks for continuous batching."""

import transformers as tf

from tests.support import oracle, tiny

PROMPTS = [tiny.ids(text) for text in ("Hi", "x" * 45, "Who wrote it?", "x" * 40 + "y")]


def engine(**changes):
    settings = {"num_blocks": 32, "max_batch_tokens": 32, **changes}
    return {"continuous_batching_config": tf.ContinuousBatchingConfig(**settings)}


def generation(**changes):
    settings = {"max_new_tokens": 6, "eos_token_id": tiny.EOS, "do_sample": False, **changes}
    return {"generation_config": tf.GenerationConfig(**settings)}


def assert_right(output, model, marker_at=None):
    assert output.error is None
    assert output.ulens.token_ids.tolist() == output.generated_tokens
    oracle.assert_teacher_forced(output.ulens, model, tiny.space(), output.prompt_ids, marker_at)
