"""Versioned, checksummed tensor files, written atomically."""

from __future__ import annotations

import base64
import errno
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray

from .atomic import replacing
from .formats import Format


def digest(header: object, tensors: dict[str, torch.Tensor]) -> str:
    """SHA-256 of `header` as sorted JSON, then of the tensors' bytes in order of name."""
    sha = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        sha.update(tensors[name].contiguous().numpy().data)
    return sha.hexdigest()


def pack_floats(values: Any) -> str:
    """An array as text: little-endian float32, in base64."""
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def unpack_floats(text: str) -> NDArray[np.float32]:
    """The flat array that `pack_floats` made `text` from."""
    return np.frombuffer(base64.b64decode(text), "<f4").astype(np.float32)


def write_tensors(
    path: Path, form: Format, header: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> None:
    """Saves a safetensors file, with `header` and a checksum in its metadata."""
    metadata = {name: str(value) for name, value in form.stamp.items()}
    metadata |= {"header": json.dumps(header), "sha256": digest(header, tensors)}
    with replacing(path) as temporary:
        try:
            whole = {name: tensor.contiguous() for name, tensor in tensors.items()}
            safetensors.torch.save_file(whole, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None


def read_tensors(path: Path, form: Format) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The header and tensors. Raises ValueError for a damaged, foreign or later file."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no {form.kind} file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != form.stamp["format"]:  # it may be a whole model
                raise ValueError(f"{path} is a safetensors file, but not a ulens_fast {form.kind}.")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version = metadata.get("version", "")
        saved = {**metadata, "version": int(version) if version.isdecimal() else None}
        saved |= {"header": json.loads(saved.get("header", "null")), "tensors": tensors}
        current = form.open(saved, path)
        intact = digest(saved["header"], tensors) == metadata["sha256"]
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not a {form.kind} file: {error}.") from None
    if not intact:
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    return current["header"], current["tensors"]
