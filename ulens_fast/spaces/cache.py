"""Fitted spaces on disk, named by the key of their recipe."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from .fit import Recipe, fit_basis
from .space import Space

BUNDLED = Path(__file__).parent / "bundled"

# Logged rather than warned: under `-W error` a warning would stop the run.
_log = logging.getLogger("ulens_fast")


def cache_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("ULENS_FAST_CACHE") or os.path.join(base, "ulens_fast")
    return Path(os.path.expanduser(chosen))


def cached_space(recipe: Recipe) -> Space:
    """The bundled or cached space for `recipe`, fitted first if there is none."""
    key = recipe.key
    entry = cache_directory() / f"{key}.safetensors"
    for path in (*BUNDLED.glob("*.safetensors"), entry):
        if (space := _load(path, key)) is not None:
            return space

    with _lock(entry.with_suffix(".lock")):
        if (space := _load(entry, key)) is not None:  # another process has just fitted it
            return space
        if os.path.exists(entry):
            _log.warning("The cached space %s is damaged; fitting it again.", entry)
        checkpoint = entry.with_suffix(".partial")
        space = fit_space(recipe, checkpoint)
        try:
            space.save(entry)
            checkpoint.unlink(missing_ok=True)
        except OSError as error:
            _log.warning(
                "The fitted space could not be cached (%s), so the next run will fit it again. "
                "Set ULENS_FAST_CACHE to a folder that you can write to.",
                error,
            )
    return space


def fit_space(recipe: Recipe, checkpoint: Path | None = None) -> Space:
    basis = fit_basis(recipe, checkpoint)
    return Space(basis, recipe.words.names, recipe.block, recipe.provenance())


def _load(path: Path, key: str) -> Space | None:
    try:
        space = Space.load(path)
    except (OSError, ValueError):
        return None
    return space if space.provenance.get("key") == key else None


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
