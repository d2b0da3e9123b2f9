"""The process's resident memory, as Linux counts it."""

import ctypes
import gc
import re
from pathlib import Path


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def peak_growth(function):
    """The most bytes that were resident during `function`, above those resident before it."""
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    function()
    return _status("VmHWM") - before
