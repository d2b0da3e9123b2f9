"""Caching what is fitted, and finding a model's groundings."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..core.grounding import Grounding
from ..core.identity import Identity
from ..core.reference import Reference
from ..core.space import Space
from ..core.thinking import Marker
from ..files.formats import digest
from .references import BUNDLED, cache_directory, modified

_GROUNDINGS = "groundings"  # their folder, in the cache and among the bundled files

_log = logging.getLogger("ulens_fast")


@contextlib.contextmanager
def lock(path: Path, fitted: str) -> Iterator[None]:
    """Saves a second process the same fit. Writes are atomic, so it is safe to go without."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = filelock.FileLock(path)
            try:
                held.enter_context(file.acquire(timeout=0))
            except filelock.Timeout:
                _log.warning("Waiting for another process that is fitting the same %s.", fitted)
                held.enter_context(file.acquire())
        yield


@contextlib.contextmanager
def caching(fitted: str) -> Iterator[None]:
    """Inside it, a cache that cannot be written only logs a warning."""
    try:
        yield
    except OSError as error:
        _log.warning(
            "The %s could not be cached (%s), so the next run will fit it again. Set "
            "ULENS_FAST_CACHE to a folder that you can write to.",
            fitted,
            error,
        )


def stamped(reference: Reference, name: str, model: Identity, space: Space) -> Reference:
    """`reference`, with the record of its model and space by which it is found again."""
    provenance = {"model": name, **model._asdict()}
    return dataclasses.replace(
        reference, space_id=space.id, space_sketch=space.sketch, provenance=provenance
    )


def writable_cache() -> Path:
    """The cache's folder, made if need be. Call it before the work that it is to keep."""
    with contextlib.suppress(OSError):
        cache_directory().mkdir(parents=True, exist_ok=True)
    if not os.access(folder := cache_directory(), os.W_OK):
        raise ValueError(f"The cache {folder} cannot be written; set ULENS_FAST_CACHE to another.")
    return folder


def cache_reference(reference: Reference) -> Path:
    """Makes a `stamped` reference the default for its model, in place of any earlier one."""
    model = digest(Identity.of(reference), {})[:16]
    path = writable_cache() / f"{reference.space_id}-{model}-{reference.readout_at}.json"
    reference.save(path)
    return path


def stored_groundings() -> Iterator[Grounding]:
    """The oldest come first, so that what the default gave once, it goes on giving."""
    cached = sorted((cache_directory() / _GROUNDINGS).glob("*.safetensors"), key=modified)
    for path in (*cached, *(BUNDLED / _GROUNDINGS).glob("*.safetensors")):
        try:
            yield Grounding.load(path)
        except (OSError, ValueError) as error:
            _log.warning("%s It is not used.", error)


def groundings_of(weights: str | None) -> list[Grounding]:
    """The stored groundings that are for these weights."""
    stored = stored_groundings() if weights else ()
    return [grounding for grounding in stored if not grounding.why_not_for(Identity(weights))]


def stored_grounding(weights: str, marker: Marker | None) -> Grounding | None:
    """One for these weights, whose fit looked for any thinking that this `marker` ends."""
    suitable = (one for one in groundings_of(weights) if marker is None or one.marker == marker.ids)
    return next(suitable, None)


def entry_of(weights: str, marker_ids: tuple[int, ...] | None) -> Path:
    """Where a fit for these weights is cached."""
    key = digest([weights, marker_ids], {})[:32]
    return cache_directory() / _GROUNDINGS / f"{key}.safetensors"


def cache_grounding(grounding: Grounding) -> None:
    """Saves it where `stored_groundings` looks."""
    entry = entry_of(grounding.weights, grounding.marker)
    with caching("grounding"):
        entry.parent.mkdir(parents=True, exist_ok=True)
        grounding.save(entry)
