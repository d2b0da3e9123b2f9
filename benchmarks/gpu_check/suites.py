"""The stages that run the package's own tests."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from .backends import absent
from .claims import KERNELS
from .stage import REAL, give_up, report, skip

_OPTIONS = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
# What stands for each kernel in a rehearsal, and the tests that stand for all.
_REHEARSED = {"cuda": "cuda-on-host", "triton": "interpreted"}
_FEW = "known_entropies"


class Tally:
    """A pytest plugin that keeps each test's outcome."""

    def __init__(self):
        self.outcomes = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome

    def settle(self, claim):
        failed = [test for test, outcome in self.outcomes.items() if outcome == "failed"]
        passed, skipped = (list(self.outcomes.values()).count(o) for o in ("passed", "skipped"))
        if not passed and not failed:
            return skip(claim, f"all {skipped} tests were skipped")
        names = sorted({test.partition("::")[2].partition("[")[0] for test in failed})
        figure = f"{len(failed)} of {passed + len(failed)}"
        figure += f", in {', '.join(names[:3])}" if failed else ""
        return report(claim, len(failed), figure + (f"; {skipped} skipped" if skipped else ""))


def run_tests(claim, *arguments):
    import pytest

    tally = Tally()
    status = pytest.main([*_OPTIONS, *arguments], plugins=[tally])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {status!r}.")
    tally.settle(claim)


def _gpu_tests(left_out=(), among="gpu"):
    """Options for the tests marked "gpu", less the cases of kernels that are absent or left out."""
    cases = [f"not [{k} and not -{k} and not is_{k}" for k in (*absent(), *left_out)]
    return ["-m", "gpu", "-k", " and ".join([f"({among})", *cases])]


def _require_pytest():
    if missing := [name for name in ("pytest", "hypothesis") if not find_spec(name)]:
        give_up(f"it needs {' and '.join(missing)}")


def kernel(name):
    _require_pytest()
    if reason := absent().get(name):
        give_up(reason)
    rehearsed = ["-k", f"{_REHEARSED[name]} and {_FEW}"]
    chosen = _gpu_tests(left_out=KERNELS.keys() - {name}) if REAL else rehearsed
    run_tests(f"{name}-tests", "tests/ops", *chosen)


def models():
    """In a rehearsal these are collected and skipped."""
    _require_pytest()
    if not find_spec("accelerate"):
        give_up("it needs accelerate")
    run_tests("model-tests", "tests/engines/hf/test_gpu.py", *_gpu_tests())


def sanitizer():
    _require_pytest()
    beside_nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parent
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=beside_nvcc
    )
    if REAL and not program:
        give_up("compute-sanitizer is not installed")
    some = "not stride and (real_sizes or any_address or directions or outside or any_batch"
    some += " or first_choice or overrides)"
    chosen = _gpu_tests(among=some) if REAL else ["-k", f"cpu-baseline and {_FEW}"]
    for tool in ("memcheck", "racecheck"):
        options = [f"--tool={tool}", "--error-exitcode=9"]
        options += [f"--kernel-name=kns={name}" for name in ("readout_kernel", "tail_kernel")]
        options += ["--report-api-errors=no"] * (tool == "memcheck")  # libraries probe the driver
        tests = [sys.executable, "-m", "pytest", *_OPTIONS, "tests/ops", *chosen]
        done = subprocess.run(
            [program, *options, *tests] if REAL else tests,
            # Without torch's pool, a read past the end of a tensor is past its allocation.
            env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        print(done.stdout)
        if "Device not supported" in done.stdout:
            give_up("compute-sanitizer does not support this device")
        if passed := re.search(r"\d+ passed", done.stdout):
            errors = f"exit status {done.returncode}" if done.returncode else "none"
            report(tool, abs(done.returncode), f"{errors}; {passed[0]}")
        else:
            raise RuntimeError(f"No test passed under {tool}.")
