"""What `attach` costs: in time for each step, against today's way, and to start."""

import random
import time
from statistics import median

import numpy as np
import pytest
import torch
import transformers

from ulens_fast import Space, attach
from ulens_fast.fitting.fit import Recipe

from . import formulas, models
from .memory import peak_growth


@pytest.mark.parametrize("batch", [1, 16])
def test_time_added_to_a_step(race, report, batch):
    steps, base = 128, models.random_model(49_152)
    plain, attached = (models.sharing_weights(base) for _ in range(2))  # a copy is a little slower
    lens = models.attach_random(attached)
    with_lens, without = (models.generator(model, batch, steps) for model in (attached, plain))
    assert torch.equal(with_lens(), without())
    assert len(lens.last[0]) == steps
    # A heap that the lens fragments would show here first.
    report(
        "MB added at the peak", (peak_growth(with_lens) - peak_growth(without)) / 1e6, at_most=50
    )

    real, _ = models.pretrained()
    few, more = models.generator(real, batch, 1), models.generator(real, batch, 5)
    seconds = race(with_lens, {"few": few, "more": more, "plain": without}, rounds=40, warm=False)
    added = np.median(np.subtract(seconds["ours"], seconds["plain"])) / steps
    step = np.median(np.subtract(seconds["more"], seconds["few"])) / 4
    report("microseconds added", added * 1e6)
    report("milliseconds in a step of SmolLM2-135M", step * 1e3)
    report("percent of that step", 100 * added / step, at_most=0.5)


class Clock:
    """A streamer that notes when each token comes."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        self.step, self.times = np.median(np.diff(self.times)[2:]), []


def steps_in_turns(benchmark, ways, clock, rounds):
    """The microseconds of a step in each round, for each of `ways`, which run in random order."""
    steps, draw = {name: [] for name in ways}, random.Random(0)

    def turn():
        for name in draw.sample(list(ways), len(ways)):
            ways[name]()
            steps[name].append(1e6 * clock.step)

    benchmark.pedantic(turn, rounds=rounds)
    return steps


def test_time_that_further_readings_add(benchmark, report):
    """On one thread, and in many short turns, since a difference is a few microseconds."""
    torch.set_num_threads(1)
    base, clock = models.random_model(49_152), Clock()
    same, other = (Space(torch.eye(16, 4), list("abcd"), block) for block in (0, 1))
    options = {
        "the lens alone": {},
        "a space at the same block": {"extra": {"more": same}},
        "a space at another block": {"extra": {"more": other}},
        "deepconf": {"deepconf": True},
    }
    copies = {name: models.sharing_weights(base) for name in ("plain", *options)}
    lenses = [attach(copies[name], space=same, think_end=7, **options[name]) for name in options]
    ways = {name: models.generator(m, 1, 16, streamer=clock) for name, m in copies.items()}
    steps = steps_in_turns(benchmark, ways, clock, rounds=1000)
    assert [len(lens.last[0].extra) for lens in lenses] == [0, 1, 1, 0]
    assert lenses[-1].last[0].top_logprob is not None
    alone = np.median(np.subtract(steps["the lens alone"], steps["plain"]))
    report("microseconds added by the lens alone", alone)
    for name, most in zip(list(options)[1:], (0.1, None, 0.25), strict=True):
        more = np.median(np.subtract(steps[name], steps["the lens alone"]))
        report(f"microseconds more with {name}", more)
        report(f"share more with {name}", more / alone, at_most=most)


def test_time_added_under_a_penalty(benchmark, report):
    torch.set_num_threads(1)
    base, clock = models.random_model(49_152), Clock()
    bare, attached = (models.sharing_weights(base) for _ in range(2))
    models.attach_random(attached)
    kinds = {"plain": {}, "penalty": {"repetition_penalty": 1.1}}
    ways = {
        (kind, model): models.generator(model, 1, 16, streamer=clock, **settings)
        for kind, settings in kinds.items()
        for model in (bare, attached)
    }
    steps = steps_in_turns(benchmark, ways, clock, rounds=500)
    plain, penalty = (np.median(np.subtract(steps[k, attached], steps[k, bare])) for k in kinds)
    report("microseconds added to a plain step", plain)
    report("share more under a penalty", penalty / plain - 1, at_most=0.25)


def test_the_check_for_changed_weights(benchmark, report):
    """It is made once in each call of `generate`."""
    benchmark(attach(*models.pretrained())._attached().follow_weights)
    report("milliseconds", 1e3 * benchmark.stats.stats.median)


def test_against_keeping_logits_and_hidden_states(race, report):
    batch, steps = 8, 128
    plain, tokenizer = models.pretrained()
    attached = models.sharing_weights(plain)
    lens = attach(attached, tokenizer)
    keep = {"return_dict_in_generate": True, "output_logits": True, "output_hidden_states": True}
    scores = []

    def today():
        output, space = models.generator(plain, batch, steps, **keep)(), lens.space
        readings = [
            formulas.eager(logits, states[space.block + 1][:, -1], space.basis)
            for logits, states in zip(output.logits, output.hidden_states, strict=True)
        ]
        mean_entropy = torch.stack([entropy for entropy, _ in readings]).mean(0)
        scores[:] = (readings[0][1] * mean_entropy).tolist()

    ways = {"plain": models.generator(plain, batch, steps), "today": today}
    ours = models.generator(attached, batch, steps)
    peaks = {name: peak_growth(way) for name, way in {**ways, "ours": ours}.items()}
    assert [trace.score for trace in lens.last] == pytest.approx(scores, rel=1e-3)
    seconds = race(ours, ways, rounds=5, warm=False)
    for name, times in seconds.items():
        report(f"{name}, seconds", median(times))
        report(f"{name}, slowest round less fastest", max(times) - min(times))
        report(f"{name}, peak MB", peaks[name] / 1e6)


def test_a_warm_attach_to_a_27b_model(benchmark, report):
    # The weights are allocated but never written, so they need address space and no memory.
    model = models.random_model(248_320, models.SHAPE_27B, "meta", torch.bfloat16).to_empty(
        device="cpu"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL)
    recipe = Recipe.of(model, tokenizer)
    cached = Space(torch.eye(5120, 4), recipe.words.names, *recipe.blocks, recipe.provenance())
    cached.save(*recipe.entries)

    def warm_attach():
        with attach(model, tokenizer) as lens:
            assert lens.space.id == cached.id

    benchmark.pedantic(warm_attach, rounds=5)
    report("seconds", benchmark.stats.stats.max, at_most=1)


def test_a_first_attach_that_also_loads_the_tokenizer(benchmark, report):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.SMOL)
    benchmark.pedantic(lambda: attach(model).detach(), rounds=3)
    report("seconds", benchmark.stats.stats.max, at_most=1)
