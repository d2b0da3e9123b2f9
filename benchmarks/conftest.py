"""Timing against baselines in alternation, and a closing table of each figure and its target."""

import statistics
import time

import pytest
import torch

_lines = []


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("ULENS_FAST_CACHE", str(tmp_path))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def race(benchmark):
    """Seconds for each call of `subject` and of each baseline, as a list with one for each round.

    Every round times all of them, so that a busy spell of the machine slows them alike.
    """

    def run(subject, baselines, rounds, calls=1, warm=True):
        seconds = {name: [] for name in baselines}

        def repeat(function):
            for _ in range(calls):
                function()

        def time_baselines():
            for name, function in baselines.items():
                if warm:
                    function()
                start = time.perf_counter()
                repeat(function)
                seconds[name].append((time.perf_counter() - start) / calls)
            if warm:
                subject()

        benchmark.pedantic(lambda: repeat(subject), setup=time_baselines, rounds=rounds)
        seconds["ours"] = [total / calls for total in benchmark.stats.stats.data]
        benchmark.extra_info["median_seconds"] = {
            name: statistics.median(times) for name, times in seconds.items()
        }
        return seconds

    return run


@pytest.fixture
def report(request, benchmark):
    """Records a figure. The benchmark fails, once it has ended, if one missed its target."""
    missed = []

    def record(name, value, at_least=None, at_most=None):
        benchmark.extra_info[name] = value
        line = f"{request.node.name}: {name} = {value:.4g}"
        if at_least is not None or at_most is not None:
            met = value >= at_least if at_most is None else value <= at_most
            target = f">= {at_least}" if at_most is None else f"<= {at_most}"
            line += f"  (target {target}: {'met' if met else 'MISSED'})"
            missed.extend([] if met else [line])
        _lines.append(line)

    yield record
    assert not missed


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    for line in _lines:
        terminalreporter.line(line)
