"""What a server's front end can tell of a model from its files, without loading it."""

from __future__ import annotations

import functools
from pathlib import Path

from ..files.weights import files_fingerprint


def checkpoint_fingerprint(name: str, revision: str | None, cache: str | None) -> str | None:
    """Of a folder or file, or a Hub model that is in the `cache`. None if it is not at hand."""
    from huggingface_hub import try_to_load_from_cache

    try:
        if Path(name).exists():
            return files_fingerprint(Path(name))
        find = functools.partial(try_to_load_from_cache, name, "config.json", revision=revision)
        config = (cache and find(cache_dir=cache)) or find()
        return files_fingerprint(Path(config).parent) if isinstance(config, str) else None
    except (OSError, ValueError):  # such as a bucket's URL
        return None
