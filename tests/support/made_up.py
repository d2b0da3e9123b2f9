"""Traces and scored answers with chosen values, for the views."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from ulens_fast import Trace

KINDS = ("north", "east", "south", "west")


def trace(tokens, names=KINDS, thinking=0, **changes):
    """The state that has read token i leads with kind i % K."""
    random, steps, kinds = np.random.default_rng(0), len(tokens), len(names)
    alignment = random.uniform(-0.02, 0.02, (steps, kinds))
    alignment[np.arange(steps), (np.arange(steps) - 1) % kinds] = 0.1
    saved = {
        "format": "ulens_fast.trace",
        "version": 1,
        "token_ids": random.integers(50_000, size=steps).tolist(),
        "tokens": list(tokens),
        "entropy": random.uniform(0, 3, steps).tolist(),
        "logprob": (-random.uniform(0, 3, steps)).tolist(),
        "cone": [2.0] * steps,
        "self_certainty": [-9.0] * steps,
        "top_logprob": None,
        "alignment": alignment.tolist(),
        "names": list(names),
        "thinking_steps": thinking,
        "readout_cone": 2.0,
        "readout_alignment": alignment[min(thinking, steps - 1)].tolist(),
        "finish_reason": "stop",
        "space_id": "made up",
    }
    return Trace.from_dict(saved | changes)


def reading(score=1.0, alignment=(0, 0, 0, 0), thinking=0, **changes):
    """A short trace with this score and peak alignment, whose entropy is 1 at every step."""
    fields = {"entropy": np.ones(3, np.float32), "readout_cone": score, "thinking_steps": thinking}
    fields["alignment"] = np.array([alignment] * 3, np.float32)
    return dataclasses.replace(_SHORT, **fields | changes)


_SHORT = trace("abc")


def long_trace(steps=65_536):
    words = [f" w{i % 997}" + "\n" * (i % 61 == 60) for i in range(steps)]
    return trace(words, thinking=steps - 500)


def scored(count=400):
    """Higher scores are wrong more often. The last 20 were cut off."""
    random = np.random.default_rng(0)
    return [
        {
            "id": f"q{i}",
            "score": (score := random.uniform()),
            "wrong": bool(random.uniform() < score),
            "mean_entropy": round(score + random.normal(), 0),
            "length": int(random.integers(10, 500)),
            "finish_reason": "stop" if i < count - 20 else "length",
        }
        for i in range(count)
    ]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


# Each, repeated, could send a careless pattern into backtracking.
REPEATABLE = [
    *(" ", "\n", "(", "{", "$", "*", "1", "1 ", "1+", "1, ", "1.", "1.0", "a", "a.", "one "),
    *("\\(", "\\[", "\\boxed{", "\\boxed{1} or ", "(A) or ", "answer is ", "answer is A or "),
    *("not Paris ", "Paris. ", "wait no, ", "yes, ", "1,000", "hundred ", "1 or ", "a1"),
]
