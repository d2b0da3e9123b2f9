"""A stand-in for two GPUs, on which the tests that need one run where there is none.

Importing it registers the device of device.cpp, from the library that $SECOND_DEVICE names. The
module then has the parts of `torch.cuda` that those tests use. The CPU kernel stands for both GPU
kernels, so this shows what surrounds them: devices, arguments, launches and syncs.
"""

import contextlib
import ctypes
import os
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ulens_fast.ops import Inputs, Readout, Stage, backends, kernels
from ulens_fast.ops.arguments import plain_inputs

NAME = "second"
_library = ctypes.CDLL(os.environ["SECOND_DEVICE"])
launches, syncs = (ctypes.c_long.in_dll(_library, name) for name in ("launches", "syncs"))


def is_available():
    return True


def device_count():
    return 2


def current_device():
    return 0


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def get_rng_state(device=None):
    return torch.get_rng_state()


def _nothing(*_, **__):
    pass


is_initialized = is_available
_is_in_bad_fork = manual_seed_all = set_rng_state = synchronize = _sleep = _nothing
stream = contextlib.nullcontext


class Stream(contextlib.nullcontext):
    wait_stream = synchronize = _nothing

    def __init__(self, device=None):
        super().__init__()


current_stream = Stream


class CUDAGraph(TorchDispatchMode):
    """Runs the operators that it has seen again, on the same memory, and no Python between them."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        before = syncs.value
        result = operator(*args, **(kwargs or {}))
        assert syncs.value == before, f"{operator} waits for the device, which no graph can."
        if not operator.is_view:
            self._calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, kept in self._calls:
            results = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(kept), tree_leaves(results), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


def graph(recorder):
    return recorder


_operators = torch.library.Library("second_device", "DEF")
_operators.define(
    "readout_kernel(Tensor logits, Tensor[] states, Tensor[] bases, int tail, Tensor? tokens, "
    "Tensor? places, Tensor(a!)? first, int bits, Tensor? scores, Tensor? temperatures, "
    "bool only_tail, Tensor(b!) out) -> ()"
)


@torch.library.impl(_operators, "readout_kernel", "CPU")
def _on_the_host(*arguments):
    *step, bits, scores, temperatures, only_tail, out = arguments
    stage = None if scores is None else Stage(bits, scores)
    kernels.native_readout(Inputs(*step, stage, temperatures, only_tail), Readout(out))


def _kernel(inputs, out):
    *step, stage, temperatures, only_tail = plain_inputs(inputs, out.values)
    judged = *(stage or (0, None)), temperatures
    torch.ops.second_device.readout_kernel(*step, *judged, only_tail, out.values)


torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, sys.modules[__name__])
torch.accelerator.empty_cache = _nothing
backends.KERNELS |= {"cuda": _kernel, "triton": _kernel}
backends._PREFERRED[NAME] = backends._PREFERRED["cuda"]
backends._missing = _nothing
