"""What a grounding adds to the lens's time in a step of a real model."""

import random
import time

import numpy as np
import pytest
import torch

from ulens_fast import Tracer, attach
from ulens_fast.engines.hf.model import Tap

from . import models


@pytest.mark.parametrize(("size", "batch"), [("135M", 1), ("135M", 16), ("1.7B", 1)])
def test_time_that_a_grounding_adds(benchmark, report, monkeypatch, size, batch):
    """The lens keeps a block's state and then reads the step. Both are timed inside `generate`."""
    torch.set_num_threads(1)
    keeping, reading = [], []
    forward_of, read = Tap.forward_of, Tracer.read

    def timed(into, function, *arguments):
        start = time.perf_counter()
        function(*arguments)
        into.append(1e6 * (time.perf_counter() - start))

    def timed_forward_of(tap, block):
        keep = forward_of(tap, block)

        def forward(original, *args, **kwargs):
            output = original(*args, **kwargs)
            timed(keeping, keep, lambda: output)
            return output

        return forward

    monkeypatch.setattr(Tap, "forward_of", timed_forward_of)
    monkeypatch.setattr(Tracer, "read", lambda *arguments: timed(reading, read, *arguments))
    base, tokenizer = models.pretrained(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    copies = {grounded: models.sharing_weights(base) for grounded in (False, True)}
    lenses = [attach(model, tokenizer, grounding=grounded) for grounded, model in copies.items()]
    times, draw = {grounded: [] for grounded in copies}, random.Random(0)

    def turn():
        for grounded in draw.sample(list(copies), 2):
            keeping.clear()
            reading.clear()
            models.generator(copies[grounded], batch, 12)()
            times[grounded] += list(np.add(keeping, reading)[1:])  # the first sets the record up

    benchmark.pedantic(turn, rounds=12)
    assert [lens.last[0].ungrounded is None for lens in lenses] == [True, False]
    alone, with_it = (np.median(times[grounded]) for grounded in copies)
    report("microseconds of the lens in a step", alone)
    report("microseconds more with a grounding", with_it - alone)
    report("share more", with_it / alone - 1, at_most=0.05)
