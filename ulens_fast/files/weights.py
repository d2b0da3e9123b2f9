"""Telling one model's weight files from another's without reading them all."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

_RUNS, _RUN_BYTES = 256, 1024
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def weight_files(path: Path) -> list[Path]:
    """Those in a model's folder, or a GGUF file with its further parts."""
    if path.is_dir():
        return sorted(file for kind in ("safetensors", "bin") for file in path.glob(f"*.{kind}"))
    if (shard := _SHARD.search(path.name)) is None:
        return [path]
    stem, parts = path.name[: shard.start()], range(1, int(shard[1]) + 1)
    return [path.with_name(f"{stem}-{part:05}-of-{shard[1]}.gguf") for part in parts]


def files_fingerprint(*paths: Path) -> str:
    """A digest of the sizes of their `weight_files`, and of evenly spaced samples of each."""
    digest = hashlib.sha256()
    for file in (file for path in paths for file in weight_files(path)):
        size = file.stat().st_size
        digest.update(f"{size}:".encode())
        with file.open("rb", buffering=0) as opened:
            for start in range(0, size, max(size // _RUNS, _RUN_BYTES)):
                opened.seek(start)
                digest.update(opened.read(_RUN_BYTES))
    return digest.hexdigest()
