"""Inside a stage's process: `python -m benchmarks.gpu_check.stage MODULE FUNCTION [ARGUMENT]`.

A stage tells the run what it finds in lines of JSON, as soon as it finds it.
"""

import importlib
import json
import math
import os
import signal
import sys

PREFIX = "RESULT "
# Told by the run, and not taken from torch: a GPU that goes missing must not start a rehearsal.
REHEARSAL_VARIABLE = "GPU_CHECK_REHEARSAL"
REAL = os.environ.get(REHEARSAL_VARIABLE) != "1"
DEVICE = "cuda" if REAL else "cpu"


def tell(**fields):
    # In one write, which a worker's log on the same pipe cannot split.
    print(f"\n{PREFIX}{json.dumps(fields)}\n", end="", flush=True)


def report(claim, value, figure):
    """`value` is held against the claim's target, and `figure` is shown. NaN meets no target."""
    tell(claim=claim, value=float(value) if math.isfinite(value) else None, figure=figure)


def skip(claim, reason):
    tell(claim=claim, not_run=reason)


def give_up(reason):
    """Ends a stage that this machine cannot run."""
    tell(not_run=reason)
    sys.exit()


def require_memory(gibibytes):
    import torch

    if REAL and (free := torch.cuda.mem_get_info()[0] / 2**30) < gibibytes:
        give_up(f"it needs {gibibytes:.0f} GiB of GPU memory, and {free:.0f} are free")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    module, function, *arguments = sys.argv[1:]
    getattr(importlib.import_module(f".{module}", __package__), function)(*arguments)
