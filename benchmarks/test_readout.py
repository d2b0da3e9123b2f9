"""`fused_readout` on the CPU, called from Python, at the size of a 27B model.

With ATEN_CPU_CAPABILITY=avx2, torch and the kernel both leave AVX-512 alone.
"""

import functools
from statistics import median

import numpy as np
import pytest
import torch
import torch._inductor.config

from ulens_fast import fused_readout
from ulens_fast.fitting.corpus import read_corpus
from ulens_fast.ops import kernels

from . import formulas, models

VOCABULARY, WIDTH = 248_320, 5120
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])


@pytest.fixture(autouse=True)
def _torchs_instruction_set(monkeypatch):
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        chosen = kernels.INSTRUCTION_SETS.index("avx2")
        read = functools.partial(kernels.native.read, instruction_set=chosen)
        monkeypatch.setattr(kernels.native, "read", read)
    # That cache does not tell instruction sets apart, and the other's code crashes the process.
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


@functools.cache
def real_logits():
    """[64, V]: SmolLM2-135M-Instruct's over a passage, each row repeated to fill the vocabulary."""
    model, tokenizer = models.pretrained()
    with torch.no_grad():
        logits = model(**tokenizer(read_corpus(None)[0], return_tensors="pt")).logits[0, 16:80]
    return logits.repeat(1, 6)[:, :VOCABULARY].contiguous()


def checked_inputs(batch, dtype, real=False):
    inputs = formulas.inputs(batch, VOCABULARY, WIDTH, dtype)
    if real:
        inputs[0].copy_(real_logits()[:batch])
    result = fused_readout(*inputs)
    formulas.require_right((result.entropy, result.cone), *inputs)
    return inputs


def plain_reads(logits):
    words = logits.view(torch.float32).flatten()
    return {
        "sum": words.sum,
        "max": words.amax,
        "dot": lambda: words @ words,
        "numpy": words.numpy().view(np.uint32).max,
    }


@each_dtype
@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("real", [False, True], ids=["random", "real"])
def test_one_thread(race, report, batch, dtype, real):
    torch.set_num_threads(1)
    torch.compiler.reset()
    inputs = checked_inputs(batch, dtype, real)
    compiled = {
        f"compiled {formula.__name__}": torch.compile(formula, dynamic=False)
        for formula in (formulas.eager, formulas.shifted, formulas.shifted_with_matmul)
    }
    rivals = {
        name: functools.partial(f, *inputs)
        for name, f in {"eager": formulas.eager, **compiled}.items()
    }
    for rival in rivals.values():
        formulas.require_right(rival(), *inputs)
    reads = plain_reads(inputs[0])

    rounds, calls = (60, 20) if batch == 1 else (15, 1)
    seconds = race(lambda: fused_readout(*inputs), {**rivals, **reads}, rounds, calls)
    ours, eager = median(seconds["ours"]), median(seconds["eager"])
    best = min(median(seconds[name]) for name in compiled)
    read = min(median(seconds[name]) for name in reads)
    memory_bound = batch == 64 and dtype == torch.float32
    report("microseconds", ours * 1e6)
    report("times faster than eager", eager / ours, at_least=10)
    report("times faster than torch.compile", best / ours, at_least=4)
    report("times a plain read", ours / read, at_most=1.2 if memory_bound else None)


@each_dtype
def test_two_threads(race, report, dtype):
    inputs = checked_inputs(64, dtype)

    def on(threads, function):
        return lambda: (torch.set_num_threads(threads), function())

    read = functools.partial(fused_readout, *inputs)
    reads = {name: on(2, function) for name, function in plain_reads(inputs[0]).items()}
    seconds = race(on(2, read), {"one thread": on(1, read), **reads}, rounds=40, calls=3)
    ours = median(seconds["ours"])
    of_bandwidth = min(median(seconds[name]) for name in reads) / ours
    report("share of the measured bandwidth", of_bandwidth)
    report(
        "times faster than one thread",
        median(seconds["one thread"]) / ours,
        at_least=1.6 if of_bandwidth < 0.95 else None,
    )
