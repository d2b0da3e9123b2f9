"""A model whose weights are the same on every machine, for the files that releases made of it."""

import hashlib

import numpy as np
import torch

from tests.support import tiny

NAME = "released"


def model():
    made = tiny.model()
    for name, weight in made.named_parameters():
        drawn = np.frombuffer(hashlib.shake_256(name.encode()).digest(weight.numel()), np.int8)
        values = torch.tensor(drawn).view(weight.shape) / 512
        weight.data = values + 1 if weight.ndim == 1 else values
    made.name_or_path = NAME
    return made


def answers(lens, count=12):
    return lens.score([[n + 1] for n in range(count)], [tiny.ids("ok<eos>")] * count)


def as_today(saved):
    """A trace or policy of a release up to 0.7, with the fields that have since changed form."""
    sketch = {name: saved["space_sketch"][name] for name in ("layout", "directions")}
    today = saved | {"space_sketch": sketch | {"recipe": None}}
    if "allows_forced" in today:
        today |= {"overrides": ["forced"] if today.pop("allows_forced") else [], "weights": None}
    return today
