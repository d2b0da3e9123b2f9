"""The `doctor` command."""

from __future__ import annotations

import argparse
import json
import platform
from collections.abc import Mapping
from importlib import metadata

import torch

from .. import __version__
from ..fitting.references import cache_directory
from ..models.loading import default_device, fast_dtype
from ..ops import resolve_backend
from ..ops.backends import KERNELS
from ..ops.kernels import INSTRUCTION_SETS, IS_THREADED


def add_options(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    """Runs `doctor`."""
    device = default_device()
    report: dict[str, Mapping[str, object]] = {
        "versions": {
            "ulens_fast": __version__,
            "python": platform.python_version(),
            **{name: _version(name) for name in ("torch", "transformers", "triton")},
        },
        "backends": {name: _state(name, device) for name in KERNELS},
        "defaults": {
            "device": str(device),
            "backend": resolve_backend("auto", device),
            "dtype": str(fast_dtype(device)).removeprefix("torch."),
            "instruction_set": next(iter(INSTRUCTION_SETS), "none"),
            "threads": torch.get_num_threads() if IS_THREADED else 1,
            "cache": str(cache_directory()),
        },
    }
    if arguments.json:
        print(json.dumps(report))
        return
    for heading, entries in report.items():
        print(heading)
        for name, value in entries.items():
            print(f"  {name:<16} {value}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _state(backend: str, device: torch.device) -> str:
    try:
        resolve_backend(backend, torch.device("cpu") if backend == "cpu" else device)
    except RuntimeError as error:
        return str(error)
    return "ready"
