"""Fitted spaces on disk, named by the key of their recipe."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..core.space import Space
from .basis import space_along
from .fit import Recipe, fit_directions

BUNDLED = Path(__file__).parent / "bundled"

# Logged rather than warned: under `-W error` a warning would stop the run.
_log = logging.getLogger("ulens_fast")


def cache_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("ULENS_FAST_CACHE") or os.path.join(base, "ulens_fast")
    return Path(os.path.expanduser(chosen))


def cached_spaces(recipe: Recipe) -> list[Space]:
    """The bundled or cached space at each of the recipe's blocks, fitted first if need be."""
    key, several = recipe.key, len(recipe.blocks) > 1
    stem = cache_directory() / key
    entries = [Path(f"{stem}{f'-{b}' if several else ''}.safetensors") for b in recipe.blocks]
    for paths in (*([path] for path in BUNDLED.glob("*.safetensors")), entries):
        if spaces := _load(paths, key, recipe):
            return spaces

    with _lock(stem.with_suffix(".lock")):
        if spaces := _load(entries, key, recipe):  # another process has just fitted them
            return spaces
        if os.path.exists(entries[0]):
            _log.warning("The cached space %s is damaged; fitting it again.", entries[0])
        checkpoint = stem.with_suffix(".partial")
        spaces = fit_spaces(recipe, checkpoint)
        try:
            for space, entry in zip(spaces, entries, strict=True):
                space.save(entry)
            checkpoint.unlink(missing_ok=True)
        except OSError as error:
            _log.warning(
                "The fitted space could not be cached (%s), so the next run will fit it again. "
                "Set ULENS_FAST_CACHE to a folder that you can write to.",
                error,
            )
    return spaces


def fit_spaces(recipe: Recipe, checkpoint: Path | None = None) -> list[Space]:
    return [
        space_along(directions, recipe.words.names, block, recipe.provenance())
        for block, directions in zip(recipe.blocks, fit_directions(recipe, checkpoint), strict=True)
    ]


def _load(paths: list[Path], key: str, recipe: Recipe) -> list[Space]:
    try:
        spaces = [Space.load(path) for path in paths]
    except (OSError, ValueError):
        return []
    for space in spaces:
        space.provenance |= recipe.words.provenance()  # dropped words are no part of the key
    return spaces if all(space.provenance.get("key") == key for space in spaces) else []


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Saves a second process the same fit. Writes are atomic, so it is safe to go without."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(path)
            try:
                held.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                _log.warning("Waiting for another process that is fitting the same space.")
                held.enter_context(lock.acquire())
        yield
