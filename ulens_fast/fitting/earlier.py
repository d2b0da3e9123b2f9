"""The digests by which releases up to 0.7 knew a model.

Cached spaces, cached references and runs of those releases carry them. They are made only to find
and check such files, and nothing that is saved now has one.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from ..models.anatomy import Anatomy, adapter_settings
from ..models.identity import sample_of, weights_of

_RUNS, _RUN_BYTES = 256, 1024


def digest_of_model(anatomy: Anatomy, token_ids: Sequence[int] = ()) -> str:
    """Of a model in memory. A space's key also took the head's rows for its words' `token_ids`."""
    digest = hashlib.sha256()
    settings = [anatomy.architecture, anatomy.settings, adapter_settings(anatomy.model)]
    digest.update(json.dumps(settings, sort_keys=True, default=str).encode())
    head = {id(module) for module in anatomy.head.modules()}
    for _, module, tensor in weights_of(anatomy.model, tied=True):
        parts = [sample_of(tensor)]
        if id(module) in head and tensor.ndim == 2 and len(tensor) > max(token_ids, default=0):
            parts.append(tensor[list(token_ids)])
        digest.update(repr(tuple(tensor.shape)).encode())
        for part in parts:
            digest.update(part.to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()


def digest_of_folder(folder: Path) -> str:
    """Of a checkpoint, as a server made it."""
    kinds = ("safetensors", "bin")
    return digest_of_files(sorted(file for kind in kinds for file in folder.glob(f"*.{kind}")))


def digest_of_files(files: Iterable[Path]) -> str:
    """Of their sizes, and of evenly spaced samples of each."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        digest.update(f"{size}:".encode())
        with file.open("rb", buffering=0) as opened:
            for start in range(0, size, max(size // _RUNS, _RUN_BYTES)):
                opened.seek(start)
                digest.update(opened.read(_RUN_BYTES))
    return digest.hexdigest()
