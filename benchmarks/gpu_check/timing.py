"""Clocks for work on the device, and a count of its graphs' replays."""

import time
from statistics import median
from unittest import mock

import torch

from .stage import DEVICE, REAL


def seconds_of(function):
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def microseconds_in_a_graph(functions):
    """The mean time of `functions`, captured one after another in a graph."""

    def run_all():
        for function in functions:
            function()

    run_all()
    if not REAL:
        return 1e6 * seconds_of(run_all) / len(functions)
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


def host_microseconds(function):
    """The time to queue one call. So few are queued that the host never waits for the GPU."""
    calls, times = 100 if REAL else 1, []

    def queue():
        start = time.perf_counter()
        for _ in range(calls):
            function()
        times.append(1e6 * (time.perf_counter() - start) / calls)

    for _ in range(7):
        seconds_of(queue)
    return median(times)


def counting_replays():
    """A context whose `call_count` says how many CUDA graphs were replayed in it."""
    graph = torch.cuda.CUDAGraph
    return mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay)
