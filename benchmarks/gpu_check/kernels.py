"""The speed of the GPU kernels beside their rivals. Each is held against float64 first."""

import functools
import traceback

import torch

from ulens_fast import fused_readout
from ulens_fast.ops import Inputs
from ulens_fast.ops.kernels import native_readout

from .. import formulas
from .backends import absent
from .claims import KERNELS, STAGES, TIMES
from .stage import DEVICE, REAL, give_up, report, require_memory, skip, tell
from .timing import host_microseconds, microseconds_in_a_graph

VOCABULARY, WIDTH = (248_320, 5120) if REAL else (2500, 64)
SMALL, LARGE = (1, 8) if REAL else (1,), 512 if REAL else 9
BETWEEN = (2, 4, 16, 32, 64, 128, 256) if REAL else (2,)


class Batch:
    """Inputs of one size, and the microseconds that each way of reading them takes."""

    def __init__(self, size):
        self.size, self.times = size, {}
        self.inputs = formulas.inputs(size, VOCABULARY, WIDTH, torch.bfloat16, DEVICE)
        # Small batches are read as they were just written, from L2. Larger ones rotate through
        # 500 MB or more, so that nothing is still there when its turn comes again.
        logits = self.inputs[0]
        if size <= 8:
            self.turns = [logits] * (100 if REAL else 2)
        else:
            self.turns = [logits.clone() for _ in range(max(2, 1024 // size) if REAL else 2)]

    def time(self, name, read):
        formulas.require_right(read(*self.inputs), *self.inputs)
        self._time(name, [functools.partial(read, x, *self.inputs[1:]) for x in self.turns])

    def time_kernel(self, kernel):
        """Returns the call that was timed."""
        backend = "cpu" if kernel == "cuda" and not REAL else kernel
        out = fused_readout(*self.inputs, backend=backend)
        read = functools.partial(fused_readout, backend=backend, out=out)
        formulas.require_right((out.entropy, out.cone), *self.inputs)
        out.values.zero_()
        self._time(kernel, [functools.partial(read, x, *self.inputs[1:]) for x in self.turns])
        formulas.require_right((out.entropy, out.cone), *self.inputs)  # as the last replay left it
        return functools.partial(read, *self.inputs)

    def time_plan(self, tiles):
        """Times the CUDA kernel with so many tiles for a ticket, and returns its rows."""
        _, hidden, basis = self.inputs
        out = fused_readout(*self.inputs)
        out.values.zero_()
        read = functools.partial(native_readout, out=out, tiles_per_ticket=tiles)
        steps = [Inputs(logits, [hidden], [basis]) for logits in self.turns]
        self._time(f"{tiles} tiles", [functools.partial(read, step) for step in steps])
        formulas.require_right((out.entropy, out.cone), *self.inputs)
        return out.values

    def time_copy(self):
        self._time("copy", [functools.partial(torch.empty_like(x).copy_, x) for x in self.turns])

    def _time(self, name, calls):
        self.times[name] = microseconds_in_a_graph(calls)
        tell(batch=self.size, way=name, microseconds=round(self.times[name], 2))


def _measured(stage, sizes):
    """Batches of these sizes, and kernel -> its call on each. One kernel may fail alone."""
    missing = absent()
    if "triton" in missing:  # which both compiled rivals need
        give_up(missing["triton"])
    require_memory(8)
    [claims] = (each.claims for each in STAGES if each.name == stage)
    for claim in claims:
        if reason := missing.get(claim.key.partition("-")[0]):
            skip(claim.key, reason)
    batches, calls = [Batch(size) for size in sizes], {}
    for kernel in (kernel for kernel in KERNELS if kernel not in missing):
        try:
            calls[kernel] = [batch.time_kernel(kernel) for batch in batches]
        except (AssertionError, RuntimeError):
            traceback.print_exc()
    return batches, calls


def _report_ratios(claim, batches, kernel, rival):
    ratios = [batch.times[rival] / batch.times[kernel] for batch in batches]
    report(claim, min(ratios), ", ".join(f"{ratio:.2f}{TIMES}" for ratio in ratios))


def _against_rivals(key, batches, kernels):
    from .row_kernel import row_per_program

    # Each batch size gets its own static compilation, which is Inductor's best case.
    torch._dynamo.config.recompile_limit = 64
    backend = "inductor" if REAL else "eager"
    compiled = torch.compile(formulas.shifted, dynamic=False, fullgraph=True, backend=backend)
    for rival, read in {"rows": row_per_program, "compiled": compiled}.items():
        for batch in batches:
            batch.time(rival, read)
        for kernel in kernels:
            _report_ratios(f"{kernel}-{key}-{rival}", batches, kernel, rival)


def headline():
    """The kernels' own figures are reported before the rivals are compiled."""
    batches, kernels = _measured("kernel-speed", (*SMALL, LARGE))
    *small, large = batches
    for batch in small:
        batch.time("eager", formulas.eager)
    large.time_copy()
    for kernel, calls in kernels.items():
        times = [batch.times[kernel] for batch in small]
        report(f"{kernel}-small", max(times), ", ".join(f"{time:.1f} µs" for time in times))
        _report_ratios(f"{kernel}-eager", small, kernel, "eager")
        share = 100 * large.times["copy"] / 2 / large.times[kernel]  # a copy moves each byte twice
        report(f"{kernel}-copy", share, f"{share:.1f}%, in {large.times[kernel]:.0f} µs")
        host = host_microseconds(calls[0])
        report(f"{kernel}-host", host, f"{host:.0f} µs")
    if "cuda" in kernels:
        assert torch.equal(large.time_plan(1), large.time_plan(4)), "The plans give other bits."
        gain = large.times["1 tiles"] / large.times["4 tiles"]
        report("cuda-plans", gain, f"{gain:.2f}{TIMES}")
    _against_rivals("headline", batches, kernels)


def sweep():
    _against_rivals("sweep", *_measured("kernel-sweep", BETWEEN))
