"""What `attach` costs a transformers model: in each step, and the first time."""

import functools
import itertools
from statistics import median, quantiles

import numpy as np
import torch
import transformers as tf

from tests.support import oracle
from ulens_fast import attach

from .. import models
from . import fitting, subjects
from .stage import DEVICE, REAL, report, require_memory
from .timing import counting_replays, seconds_of


def eager_and_fit(name):
    model, steps = _load(name), 48 if REAL else 3
    try:
        _time(name, _checked_runs(name, model, steps, models.generator), steps)
    finally:  # neither depends on the other
        fitting.first_attach(name, model)


def graphs():
    compiling = tf.CompileConfig() if REAL else tf.CompileConfig(backend="eager", mode=None)
    compiling._compile_all_devices = True
    caches = {}  # one for all of a model's runs: at new addresses, graphs are recorded again

    def generator(model, batch, steps, **settings):
        cache = caches.setdefault(model, tf.StaticCache(model.config, max_cache_len=16 + steps))
        settings |= {"past_key_values": cache, "compile_config": compiling}
        generate = models.generator(model, batch, steps, **settings)
        return lambda: (cache.reset(), generate())[1]

    steps = 128 if REAL else 3
    runs = _checked_runs("graphs", _load("dense"), steps, generator)
    for arm, run in runs.items():
        with counting_replays() as replays:
            run()
        assert replays.call_count > steps / 2 or not REAL, f"The {arm} model ran without graphs."
    _time("graphs", runs, steps)


def _load(name):
    weights = subjects.model(name, "meta", torch.bfloat16).num_parameters() * 2 / 2**30
    require_memory(1.25 * weights)
    return subjects.model(name, DEVICE, torch.bfloat16)


def _checked_runs(key, bare, steps, generator):
    """Arm -> a function that generates. The three models share their weights."""
    space, further = subjects.space(bare.config), subjects.space(bare.config, below=1)
    options = {"plain": {}, "everything": {"deepconf": True, "extra": {"further": further}}}
    copies = {arm: models.sharing_weights(bare) for arm in options}  # before any is compiled
    runs = {"bare": generator(bare, 1, steps)}
    tokens, changed = runs["bare"](), 0
    for arm, model in copies.items():
        lens = attach(model, space=space, think_end=None, **options[arm])
        output = generator(model, 1, steps, return_dict_in_generate=True, output_logits=True)()
        changed += not torch.equal(output.sequences, tokens)
        require_right(lens.last[0], output, bare, space, **options[arm])
        runs[arm] = generator(model, 1, steps)
    report(f"{key}-tokens", changed, f"{changed} of 2, with {steps} tokens each")
    return runs


def _time(key, runs, steps):
    """The arms take turns in every order, so that a drift in the machine cancels."""
    orders = list(itertools.permutations(runs))
    orders = orders * 2 if REAL else orders[:2]
    rounds = [{arm: seconds_of(runs[arm]) for arm in order} for order in orders]
    step = 1e3 * median(seconds["bare"] for seconds in rounds) / steps
    for arm in ("plain", "everything"):
        added = [100 * (seconds[arm] / seconds["bare"] - 1) for seconds in rounds]
        low, middle, high = quantiles(added, n=4)
        figure = f"{middle:.2f}% of {step:.1f} ms (quartiles {low:.2f} and {high:.2f})"
        report(f"{key}-{arm}", middle, figure)


def require_right(trace, output, bare, space, deepconf=False, extra=None):
    """Logits are those of the same pass. States are of another, which bfloat16 rounds otherwise."""
    log_p = torch.cat(output.logits).double().log_softmax(1)
    prompt, answer = output.sequences[0, : -len(log_p)], output.sequences[0, -len(log_p) :]
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=2e-4)
    close(trace.entropy, -(log_p.exp() * log_p).sum(1).cpu())
    close(trace.logprob, log_p.gather(1, answer[:, None])[:, 0].cpu())
    if deepconf:
        close(trace.top_logprob, log_p.topk(20).values.mean(1).cpu())
    readings = [(trace, space), *((trace.extra[label], s) for label, s in (extra or {}).items())]
    for reading, its_space in readings:
        want = oracle.steps(bare, its_space, prompt.tolist(), answer.tolist())["alignment"][:-1]
        error = np.linalg.norm(reading.alignment - want) / np.linalg.norm(want)
        # Rounding gives up to 0.25 in a deep hybrid, and unrelated states give 1.4.
        assert error < 0.5, f"The alignment at block {its_space.block} is off by {error:.0%}."
