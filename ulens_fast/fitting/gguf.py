"""The space of a GGUF file, fitted on the weights that transformers unpacks from it."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ..core.space import Space
from ..files.weights import files_fingerprint
from ..models.loading import load_model, load_tokenizer
from .cache import cache_directory


def space_of_gguf(path: Path, block: int | None = None) -> Space:
    """It is cached under the file's own fingerprint too, since unpacking is slow and large."""
    entry = cache_directory() / f"gguf-{files_fingerprint(path)[:32]}-{block}.safetensors"
    with contextlib.suppress(OSError, ValueError):
        return Space.load(entry)
    tokenizer = load_tokenizer(str(path))
    space = Space.fit(load_model(str(path)), tokenizer, block=block)
    with contextlib.suppress(OSError):  # of which the fit has warned
        space.save(entry)
    return space
