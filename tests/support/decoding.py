"""Prompts, and ways to decode them and hold the traces against the oracle."""

import numpy as np
import torch

from tests.support import oracle, tiny
from ulens_fast import attach

INPUTS = tiny.batch("Hi", "Who wrote")
PROMPTS = oracle.unpadded(INPUTS)
ONE = tiny.batch("ab ab ab ab a")
EXTRA = {
    "same block": tiny.space(seed=2, names=("up", "down")),
    "lower": tiny.space(block=0, seed=3, names=("only",)),
    "last": tiny.space(block=3, seed=4),
}


def check(model, inputs, marker_at=None, arguments=dict, **settings):
    """Generates with and without the lens, checks each trace, and returns the traces."""

    def generate():
        torch.manual_seed(0)
        return model.generate(**inputs, **{"max_new_tokens": 8, **settings}, **arguments())

    plain = generate()
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        sequences = generate()
    assert torch.equal(sequences, plain)
    assert len(lens.last) == len(sequences)
    prompts, start = oracle.unpadded(inputs), inputs["input_ids"].shape[1]
    for row, trace in enumerate(lens.last):
        index = row * len(prompts) // len(sequences)
        assert trace.token_ids.tolist() == sequences[row, start : start + len(trace)].tolist()
        assert set(sequences[row, start + len(trace) :].tolist()) <= {tiny.PAD, tiny.EOS}
        marker = marker_at[index] if marker_at else None
        oracle.assert_teacher_forced(trace, model, lens.space, prompts[index], marker)
    return lens.last


def assert_each_space_is_read_alone(trace, model, prompt):
    oracle.assert_teacher_forced(trace, model, tiny.space(), prompt)
    assert list(trace.extra) == list(EXTRA)
    for label, space in EXTRA.items():
        want, reading = (
            oracle.steps(model, space, prompt, trace.token_ids.tolist()),
            trace.extra[label],
        )
        assert (reading.names, reading.space_id) == (space.names, space.id)
        for quantity in ("alignment", "cone", "shares"):
            np.testing.assert_allclose(getattr(reading, quantity), want[quantity][:-1], atol=1e-4)
