"""Serve a GGUF file with llama-cpp-python's OpenAI server, whose options it takes."""

from __future__ import annotations

import argparse

from ..core.settings import VARIABLE, Settings
from ..extras import require_extra
from ..fitting.stored import groundings_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    parser.prefix_chars = "\0"  # so that all of them pass through, --help too
    parser.add_argument("options", nargs=argparse.REMAINDER)


def run(arguments: argparse.Namespace) -> None:
    """Carries the command out, until it is interrupted."""
    settings = Settings.from_environment(groundings_of)
    if settings is None and "--help" not in arguments.options:
        raise ValueError(f"""Set {VARIABLE} to settings like '{{"space": "space.safetensors"}}'.""")
    require_extra("llama-cpp", "llama_cpp", "fastapi", "sse_starlette", "uvicorn")
    from ..engines.llama_cpp.server import serve

    serve(settings, arguments.options)
