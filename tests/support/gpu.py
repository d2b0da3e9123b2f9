"""The device of the tests that are marked "gpu": a real one, or with $SECOND_DEVICE a stand-in."""

import os
import warnings

import torch

IS_REAL = "SECOND_DEVICE" not in os.environ
if IS_REAL:
    cuda, KIND = torch.cuda, "cuda"
else:
    from tests.support import second_device as cuda

    KIND = cuda.NAME
DEVICE, OTHER = torch.device(KIND, 0), torch.device(KIND, 1)


def launches_of(function):
    """How many kernels and copies it queues."""
    if not IS_REAL:
        return _growth(cuda.launches, function)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


def syncs_of(function):
    """How often it waits for the device."""
    if not IS_REAL:
        return _growth(cuda.syncs, function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)


def _growth(counter, function):
    before = counter.value
    function()
    return counter.value - before
