"""Builds, tests and measures on a GPU, offline and within eight minutes, into one results file.

Stages run in their own processes, so one that fails, hangs or is unavailable is recorded and the
rest still run. This file needs only the standard library.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOTAL_SECONDS = 470
GRACE_SECONDS = 3
# Stages of a wave run together, so each timing has a wave to itself. The number is its share of
# the time; what a wave leaves over goes to those after it.
WAVES = [
    (["build"], 70),
    (["environment", "kernel-tests", "model-tests", "sanitizer"], 100),
    (["kernel-speed"], 90),
    (["fit-speed"], 60),
    (["generate-speed"], 150),
]
STAGES = [stage for stages, _ in WAVES for stage in stages]
RESULT_PREFIX = "RESULT "


class Check:
    def __init__(self, output, work, rehearse):
        self.output, self.work, self.rehearse = output, work, rehearse
        self.results = {"date": time.strftime("%Y-%m-%d"), "rehearsal": rehearse, "stages": {}}
        self.lock = threading.Lock()

    def record(self, stage, figure=None, **fields):
        with self.lock:
            entry = self.results["stages"].setdefault(stage, {})
            entry.update(fields)
            if figure is not None:
                entry.setdefault("figures", []).append(figure)
            self.output.parent.mkdir(parents=True, exist_ok=True)
            temporary = self.output.with_suffix(".tmp")
            temporary.write_text(json.dumps(self.results, indent=1) + "\n")
            temporary.replace(self.output)

    def execute(self, stage, command, deadline, **variables):
        """Runs one command, records the figures that it prints, and returns (status, log)."""
        variables = {
            "HF_HUB_OFFLINE": "1",
            "TRITON_INTERPRET": str(int(self.rehearse)),
            **variables,
        }
        process = subprocess.Popen(
            command,
            cwd=self.work,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONPATH": str(self.work), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        # Interrupted first, so that pytest prints the failures that it has so far.
        interrupt_at = deadline - GRACE_SECONDS
        timers = [
            threading.Timer(when - time.monotonic(), os.killpg, (process.pid, how))
            for when, how in ((interrupt_at, signal.SIGINT), (deadline, signal.SIGKILL))
        ]
        for timer in timers:
            timer.daemon = True
            timer.start()
        log = []
        with process:
            for line in process.stdout:
                if line.startswith(RESULT_PREFIX):
                    self.record(stage, figure=json.loads(line.removeprefix(RESULT_PREFIX)))
                else:
                    log.append(line.rstrip().replace(str(self.work), ".")[:300])
        for timer in timers:
            timer.cancel()
        late = time.monotonic() >= interrupt_at
        return "passed" if process.returncode == 0 else "timed out" if late else "failed", log

    def run(self, stage, deadline):
        start = time.monotonic()
        self.record(stage, status="running")
        special = {"build": self.build, "sanitizer": self.sanitize}
        try:
            if stage in special:
                status, log = special[stage](deadline)
            else:
                status, log = self.execute(stage, self.command(stage), deadline)
        except OSError as error:
            status, log = "failed", [str(error)]
        seconds = round(time.monotonic() - start, 1)
        self.record(
            stage, status=status, seconds=seconds, log=log[-1 if status == "passed" else -80 :]
        )
        print(
            f"{stage}: {status} in {seconds} s",
            *([] if status == "passed" else log[-30:]),
            sep="\n",
            flush=True,
        )

    def command(self, stage):
        pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--disable-warnings"]
        if stage == "kernel-tests":
            chosen = ["-k", "interpreted and known"] if self.rehearse else ["-m", "gpu"]
            return [*pytest, "tests/ops/test_readout.py", *chosen]
        if stage == "model-tests":  # without a GPU these are collected and skipped
            return [*pytest, "tests/engines/hf/test_gpu.py"]
        if stage == "sanitizer":
            chosen = "not stride and (real_sizes or any_address or directions)"
            kind = (
                ["-k", f"cuda-on-host and {chosen}"]
                if self.rehearse
                else ["-m", "gpu", "-k", chosen]
            )
            return [*pytest, "tests/ops/test_readout.py", *kind]
        return [
            sys.executable,
            "-m",
            "benchmarks.gpu_check.measure",
            stage,
            "cpu" if self.rehearse else "cuda",
        ]

    def build(self, deadline):
        source = self.work / "source"
        built = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "__pycache__")
        shutil.copytree(ROOT, source, ignore=built)
        for folder in ("tests", "benchmarks", "csrc"):
            shutil.copytree(source / folder, self.work / folder)
        shutil.copy(source / "pyproject.toml", self.work)
        options = ["--no-index", "--no-deps", "--no-build-isolation", "--target", self.work]
        install = [sys.executable, "-m", "pip", "install", *options, source]
        status, log = self.execute("build", install, deadline)
        if status != "passed":  # Triton can still be checked
            self.execute("build", install, deadline + 30, CMAKE_ARGS="-DULENS_CUDA=OFF")
        return status, log

    def sanitize(self, deadline):
        nvcc_folder = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parent
        tool = shutil.which(
            "compute-sanitizer", path=f"{os.environ['PATH']}{os.pathsep}{nvcc_folder}"
        )
        if self.rehearse:  # a stand-in that drops the tool's options and runs the program
            tool = self.work / "compute-sanitizer"
            tool.write_text('#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"\n')
            tool.chmod(0o755)
        if tool is None:
            return "unavailable", ["compute-sanitizer is not installed"]
        for name in ("memcheck", "racecheck"):
            options = [f"--tool={name}", "--error-exitcode=9", "--kernel-name=kns=readout_kernel"]
            # Without torch's pool, a read past the end of a tensor is past its allocation.
            status, log = self.execute(
                "sanitizer",
                [tool, *options, *self.command("sanitizer")],
                deadline,
                PYTORCH_NO_CUDA_MEMORY_CACHING="1",
            )
            if any("Device not supported" in line for line in log):
                return "unavailable", [
                    "compute-sanitizer refuses this machine: Device not supported"
                ]
            self.record("sanitizer", figure={name: status})
            if status != "passed":
                break
        return status, log


def run_waves(check, waves, seconds):
    end = time.monotonic() + seconds
    for index, (stages, share) in enumerate(waves):
        now = time.monotonic()
        deadline = now + (end - now) * share / sum(later for _, later in waves[index:])
        with ThreadPoolExecutor() as pool:
            list(pool.map(check.run, stages, [deadline] * len(stages)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; default: all")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    parser.add_argument("--output", type=Path, default=os.environ.get("RESULTS"))
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"unknown stages: {sorted(unknown)}")
    chosen = {"build", "environment", *(arguments.stages or STAGES)}
    waves = [
        (kept, share) for stages, share in WAVES if (kept := [s for s in stages if s in chosen])
    ]
    default = "build/gpu-rehearsal.json" if arguments.rehearse else "benchmarks/results/gpu.json"
    with tempfile.TemporaryDirectory() as work:
        check = Check(arguments.output or ROOT / default, Path(work), arguments.rehearse)
        # A rehearsal checks the logic, on a machine that may be far slower.
        run_waves(check, waves, TOTAL_SECONDS * (5 if arguments.rehearse else 1))
    print(f"Results are in {check.output}")
    statuses = {stage["status"] for stage in check.results["stages"].values()}
    return int(not statuses <= {"passed", "unavailable"})


if __name__ == "__main__":
    sys.exit(main())
