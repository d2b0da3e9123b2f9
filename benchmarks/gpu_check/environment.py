"""The hardware and the versions, and whether this machine can be checked at all."""

import contextlib
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

from .running import ROOT
from .stage import REAL, give_up, tell


def describe():
    try:
        import torch
    except ImportError:
        give_up("torch is not installed")

    if REAL and not torch.cuda.is_available():
        give_up("torch sees no GPU")
    machine = {}
    if REAL:
        gpu = torch.cuda.get_device_properties(0)
        size = f"{gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}"
        machine["GPU"] = f"{gpu.name} ({size})"
        query = ("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        machine["driver"] = _first(r"^([\d.]+)$", _printed(*query))
    with contextlib.suppress(OSError):
        machine["CPU"] = _first(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine["nvcc"] = _first(r"release ([\d.]+)", _printed("nvcc", "--version"))
    machine["Python"], machine["torch"] = platform.python_version(), str(torch.__version__)
    for package in ("triton", "transformers", "vllm"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            machine[package] = metadata.version(package)
    machine["ulens_fast"] = _first(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text())
    machine["commit"] = _printed("git", "-C", ROOT, "describe", "--always", "--dirty").strip()
    tell(machine={name: value for name, value in machine.items() if value})
    if REAL and gpu.major < 8:
        give_up("the check needs bfloat16, which came with sm_80")


def _printed(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def _first(pattern, text):
    return next(iter(re.findall(pattern, text, re.MULTILINE)), None)
