"""What a grounding adds to the lens's time in a step of a real model."""

import random
import time

import numpy as np
import pytest
import torch

from ulens_fast import attach
from ulens_fast.engines.hf.recorder import Recorder

from . import models


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("size", ["135M", "1.7B"])
def test_time_that_a_grounding_adds(benchmark, report, monkeypatch, size, batch):
    """It changes only the call that reads a step, which is timed where the model left the caches.

    The lens does more in a step than that call, so its share of the whole is smaller still.
    """
    torch.set_num_threads(1)
    base, tokenizer = models.pretrained(f"HuggingFaceTB/SmolLM2-{size}-Instruct", torch.bfloat16)
    copies = {grounded: models.sharing_weights(base) for grounded in (False, True)}
    lenses = [attach(model, tokenizer, grounding=grounded) for grounded, model in copies.items()]
    latest, read = [], Recorder.read

    def timed(*arguments):
        start = time.perf_counter()
        read(*arguments)
        latest.append(1e6 * (time.perf_counter() - start))

    monkeypatch.setattr(Recorder, "read", timed)
    times, draw = {grounded: [] for grounded in copies}, random.Random(0)

    def turn():
        for grounded in draw.sample(list(copies), 2):
            models.generator(copies[grounded], batch, 12)()
            times[grounded] += latest[1:]  # the first also sets the record up
            latest.clear()

    benchmark.pedantic(turn, rounds=12)
    assert [lens.last[0].ungrounded is None for lens in lenses] == [True, False]
    alone, with_it = (np.median(times[grounded]) for grounded in copies)
    report("microseconds to read a step", alone)
    report("microseconds more with a grounding", with_it - alone)
    report("share more", with_it / alone - 1, at_most=0.05)
