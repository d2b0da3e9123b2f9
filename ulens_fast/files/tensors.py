"""Versioned, checksummed tensor files, written atomically."""

from __future__ import annotations

import errno
import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from .text import replacing


def digest(header: object, tensors: dict[str, torch.Tensor]) -> str:
    """SHA-256 of `header` as sorted JSON, then of the tensors' bytes in order of name."""
    sha = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        sha.update(tensors[name].contiguous().numpy().data)
    return sha.hexdigest()


def write_tensors(
    path: Path, kind: str, version: int, header: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> None:
    metadata = {
        "format": f"ulens_fast.{kind}",
        "version": str(version),
        "header": json.dumps(header),
        "sha256": digest(header, tensors),
    }
    with replacing(path) as temporary:
        try:
            whole = {name: tensor.contiguous() for name, tensor in tensors.items()}
            safetensors.torch.save_file(whole, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None


def read_tensors(
    path: Path, kind: str, version: int
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Raises ValueError for a file that is damaged, foreign or of a later version."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"ulens_fast.{kind}":
                raise ValueError(f"{path} is a safetensors file, but not a ulens_fast {kind}.")
            if metadata["version"] != str(version):
                raise ValueError(
                    f"{path} has format version {metadata['version']!r}, and this release reads "
                    f"version {version}; upgrade ulens_fast."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = json.loads(metadata["header"])
        intact = digest(header, tensors) == metadata["sha256"]
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not a {kind} file: {error}.") from None
    if not intact:
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    return header, tensors
