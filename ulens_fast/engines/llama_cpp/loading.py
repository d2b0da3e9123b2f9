"""Opening a GGUF file with llama.cpp, and what a loaded one says of itself."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from packaging.specifiers import SpecifierSet

from ...extras import require_extra

SUPPORTED = SpecifierSet(">=0.3.38,<0.4")


def is_llama(model: Any) -> bool:
    """Whether this is a `llama_cpp.Llama`."""
    return isinstance(model, getattr(sys.modules.get("llama_cpp"), "Llama", ()))


@functools.cache
def library() -> Any:
    """The module `llama_cpp`, if it is of a release whose private parts are known."""
    require_extra("llama-cpp", "llama_cpp")
    import llama_cpp

    if llama_cpp.__version__ not in SUPPORTED:
        raise RuntimeError(
            f"ulens_fast reads llama-cpp-python{SUPPORTED}, and this is {llama_cpp.__version__}."
        )
    return llama_cpp


def require_gguf_options(revision: str | None, dtype: str, device: str | None) -> None:
    """Raises for those options of the commands that mean nothing to llama.cpp."""
    if (revision, dtype) != (None, "auto") or device not in (None, "cpu"):
        raise ValueError(
            "llama.cpp runs a GGUF file as it is, and finds its own GPU: it takes no revision or "
            'dtype, and no device but "cpu".'
        )


def load_llama(path: str, tokens: int, device: str | None) -> Any:
    """The model with room for `tokens`, on any GPU that llama.cpp was built for, or on "cpu"."""
    threads = torch.get_num_threads()
    return library().Llama(
        path,
        n_ctx=tokens,
        n_gpu_layers=0 if device else -1,
        n_threads=threads,
        n_threads_batch=threads,
        verbose=False,
    )
