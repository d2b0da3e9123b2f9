"""The measuring stages of the GPU check. On "cpu" they run at tiny sizes, as a rehearsal."""

import functools
import json
import platform
import sys
import time
from importlib import metadata
from statistics import median

import torch

from ulens_fast import fused_readout
from ulens_fast.fitting.fit import Recipe, fit_directions
from ulens_fast.fitting.pullback import Pullback
from ulens_fast.fitting.words import WordTokens
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.passes import differentiable
from ulens_fast.ops import resolve_backend
from ulens_fast.ops.backends import KERNELS

from .. import formulas, models
from .__main__ import RESULT_PREFIX


def emit(**figure):
    print(f"\n{RESULT_PREFIX}{json.dumps(figure)}", flush=True)


def seconds_of(function, device):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def microseconds_in_a_graph(functions, device):
    """The mean time of `functions`, captured one after another in a graph."""

    def run_all():
        for function in functions:
            function()

    run_all()
    if device.type != "cuda":
        return 1e6 * seconds_of(run_all, device) / len(functions)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy, so that the host's launch is not timed
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / len(functions))
    return median(times)


def backends_on(device):
    states = {}
    for name in KERNELS:
        try:
            states[resolve_backend(name, device)] = "ready"
        except RuntimeError as error:
            states[name] = str(error)
    return states


def environment(device):
    emit(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        python=platform.python_version(),
        **{name: metadata.version(name) for name in ("torch", "triton", "transformers")},
        backends=backends_on(device),
    )


def kernel_speed(device):
    from .row_kernel import row_per_program

    real = device.type == "cuda"
    vocabulary, width = (248_320, 5120) if real else (2500, 64)
    ours = [
        name for name, state in backends_on(device).items() if state == "ready" and name != "torch"
    ]
    # Each batch size gets its own static compilation, which is Inductor's best case.
    torch._dynamo.config.recompile_limit = 64
    compiled = torch.compile(
        formulas.shifted, dynamic=False, backend="inductor" if real else "eager"
    )
    rivals = {"eager": formulas.eager, "compiled": compiled, "row_per_program": row_per_program}

    for batch in (1, 8, 512, 2, 4, 16, 32, 64, 128, 256) if real else (1, 9):
        inputs = logits, hidden, basis = formulas.inputs(
            batch, vocabulary, width, torch.bfloat16, device
        )
        # Small batches are read as they were just written, from L2. Larger ones rotate through
        # 500 MB or more, so that nothing is still there when its turn comes again.
        cold = batch > 8
        copies = (
            [logits.clone() for _ in range(max(2, 1024 // batch) if real else 2)]
            if cold
            else [logits]
        )
        calls = copies if cold else copies * (100 if real else 2)

        timed = {}
        for name in ours:
            out = fused_readout(*inputs, backend=name)
            formulas.require_right((out.entropy, out.cone), *inputs)
            timed[name] = functools.partial(fused_readout, backend=name, out=out)
        for name, rival in rivals.items():
            formulas.require_right(rival(*inputs), *inputs)
            timed[name] = rival
        times = {
            name: microseconds_in_a_graph(
                [functools.partial(f, x, hidden, basis) for x in calls], device
            )
            for name, f in timed.items()
        }
        copy = microseconds_in_a_graph(
            [functools.partial(torch.empty_like(x).copy_, x) for x in calls], device
        )
        emit(
            batch=batch,
            cold_l2=cold,
            microseconds=times,
            times_faster={n: {rival: times[rival] / times[n] for rival in rivals} for n in ours},
            # A copy moves each byte twice.
            share_of_copy_bandwidth={name: copy / 2 / times[name] for name in ours},
        )


def generate_speed(device):
    from transformers import CompileConfig, StaticCache

    real = device.type == "cuda"
    shape, steps = (models.SHAPE_7B, 64) if real else (models.SHAPE_TINY, 3)
    plain = models.random_model(248_320 if real else 256, shape, device, torch.bfloat16)
    attached = models.sharing_weights(plain)
    lens = models.attach_random(attached)
    compiling = CompileConfig() if real else CompileConfig(backend="eager", mode=None)
    compiling._compile_all_devices = True

    def with_graphs(model):
        # One cache for all runs: at new addresses, the graphs would be recorded again.
        cache = StaticCache(model.config, max_cache_len=16 + steps)
        generate = models.generator(
            model, 1, steps, past_key_values=cache, compile_config=compiling
        )
        return lambda: (cache.reset(), generate())[1]

    modes = {"eager": lambda model: models.generator(model, 1, steps), "graphs": with_graphs}
    for mode, make in modes.items():
        runs = [make(plain), make(attached)]
        same_tokens = torch.equal(runs[0](), runs[1]())
        assert len(lens.last[0]) == steps
        orders = [1, -1] * (4 if real else 1) + [1]
        pairs = [[seconds_of(run, device) for run in runs[::order]][::order] for order in orders][
            1:
        ]
        emit(
            mode=mode,
            backend=lens.backend,
            same_tokens=same_tokens,
            milliseconds_per_token=1e3 * median(without for without, _ in pairs) / steps,
            percent_added=sorted(100 * (with_lens / without - 1) for without, with_lens in pairs),
        )


def fit_speed(device):
    real = device.type == "cuda"
    shape, words, passages = (models.SHAPE_27B, 328, 100) if real else (models.SHAPE_TINY, 8, 3)
    model = models.random_model(248_320 if real else 256, shape, device, torch.bfloat16)
    anatomy = Anatomy.of(model)
    # Random tokens, in the numbers that the default words and corpus come to.
    contrast = torch.randn(4, words, dtype=torch.float64)
    tokens = WordTokens(tuple("abcd"), list(range(8, 8 + words)), contrast, [])
    prompts = torch.randint(8, anatomy.vocabulary, (passages, 127)).tolist()
    recipe = Recipe(anatomy, (anatomy.readout_block(),), tokens, prompts, False, "random")

    def jacobian_rows(count):
        rows = torch.eye(count, anatomy.width, dtype=torch.float64)
        with differentiable(model):
            list(Pullback(anatomy, recipe.blocks).sweep(rows, prompts[:1]))

    jacobian_rows(4)
    rows = min(512, anatomy.width)
    full = seconds_of(lambda: jacobian_rows(rows), device) * anatomy.width / rows * passages
    fit = seconds_of(lambda: fit_directions(recipe), device)
    emit(fit_seconds=fit, full_jacobian_seconds=full, times_faster=full / fit)


if __name__ == "__main__":
    stages = (environment, kernel_speed, generate_speed, fit_speed)
    stage = {function.__name__.replace("_", "-"): function for function in stages}[sys.argv[1]]
    stage(torch.empty(0, device=sys.argv[2]).device)
