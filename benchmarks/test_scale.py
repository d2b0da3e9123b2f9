"""Long generations, long answers to score, and many attach cycles."""

import gc
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from . import models
from .memory import peak_growth, resident


def test_memory_kept_for_each_token(benchmark, report):
    batch, steps = 256, 2000
    plain = models.random_model(256, window=8)
    attached = models.sharing_weights(plain)
    lens = models.attach_random(attached)

    def at_the_last_step(model):
        seen = []

        def measure(input_ids, scores):
            if input_ids.shape[1] in (17, 16 + steps):
                seen.append(resident())
            return torch.tensor(False)

        models.generator(model, batch, steps, stopping_criteria=[measure])()
        return seen[1] - seen[0]

    without = at_the_last_step(plain)
    during = benchmark.pedantic(at_the_last_step, (attached,), rounds=1) - without
    assert len(lens.last[0].shares) == steps
    with_traces = resident()
    models.generator(attached, 1, 1)()  # which drops them
    report("bytes while generating", during / batch / steps, at_most=128)
    report("bytes in a trace", (with_traces - resident()) / batch / steps, at_most=128)


def test_time_added_is_flat_over_a_long_generation(benchmark, report):
    """Two generations, one attached, take turns of 64 steps, so that they meet the same noise."""
    steps, turn = 65_536, 64
    torch.set_num_threads(1)
    plain = models.random_model(256, window=8)
    attached = models.sharing_weights(plain)
    lens = models.attach_random(attached)
    batons = [queue.SimpleQueue(), queue.SimpleQueue()]

    def run(side, model):
        torch.set_num_threads(1)
        turns, started = [], [batons[side].get(timeout=60) and time.perf_counter()]

        def take_turns(input_ids, scores):
            if (input_ids.shape[1] - 15) % turn == 0:
                turns.append(time.perf_counter() - started[0])
                batons[1 - side].put(True)
                started[0] = batons[side].get(timeout=60) and time.perf_counter()
            return scores

        models.generator(model, 1, steps, logits_processor=[take_turns])()
        closing = time.perf_counter() - started[0]
        batons[1 - side].put(True)
        assert model is plain or len(lens.last[0]) == steps
        return np.array(turns) / turn, closing / steps

    def both():
        batons[0].put(True)
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run, (0, 1), (plain, attached)))

    (without, _), (with_lens, closing) = benchmark.pedantic(both, rounds=1)
    added, window = 1e6 * (with_lens - without + closing), 4000 // turn
    early, late = np.median(added[:window]), np.median(added[-window:])
    report("microseconds added around step 2,000", early)
    report("microseconds added up to step 65,536", late)
    report("late over early", late / early, at_most=1.25)


def test_scoring_a_long_answer(benchmark, report):
    model = models.random_model(248_320, {**models.SHAPE_TINY, "hidden_size": 64})
    lens, ids = models.attach_random(model), torch.randint(8, 248_320, (1, 32_769))
    traces = []
    with torch.no_grad():
        backbone = peak_growth(lambda: model.model(ids[:, :-1], use_cache=False))

    def score():
        traces.extend(lens.score(ids[:, :1], ids[:, 1:]))

    peak = benchmark.pedantic(peak_growth, (score,), rounds=1)
    assert np.isfinite(traces[0].entropy).sum() == 32_768
    report("MB at the backbone's own peak", backbone / 1e6)
    report("MB added", (peak - backbone) / 1e6, at_most=1000)


def test_a_thousand_cycles_leak_nothing(benchmark, report):
    model = models.random_model(49_152)
    generate = models.generator(model, 2, 4)

    def cycles(count):
        for _ in range(count):
            with models.attach_random(model) as lens:
                generate()
            assert len(lens.last) == 2

    def state():
        entries = sum(
            len(vars(m)) + len(m._forward_hooks) + len(m._forward_pre_hooks)
            for m in model.modules()
        )
        return np.array([resident(), len(gc.get_objects()), entries])

    cycles(50)
    before = state()
    benchmark.pedantic(cycles, (1000,), rounds=1)
    memory, objects, hooks = state() - before
    report("KB more resident", memory / 1e3, at_most=1000)
    report("more Python objects", int(objects), at_most=100)
    report("more hooks and attributes", int(hooks), at_most=0)
