"""The groundings that are bundled or cached, each for one model's weights."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path

from ...core.grounding import Grounding
from ...core.identity import Identity
from ...core.marker import Marker
from ...files.tensors import digest
from ..cache import BUNDLED, cache_directory, modified

_FOLDER = "groundings"

_log = logging.getLogger("ulens_fast")


def stored_groundings() -> Iterator[Grounding]:
    """The oldest come first, so that what the default gave once, it goes on giving."""
    cached = sorted((cache_directory() / _FOLDER).glob("*.safetensors"), key=modified)
    for path in (*cached, *(BUNDLED / _FOLDER).glob("*.safetensors")):
        try:
            yield Grounding.load(path)
        except (OSError, ValueError) as error:
            _log.warning("%s It is not used.", error)


def groundings_of(weights: str | None) -> list[Grounding]:
    """Those among them that are for these weights."""
    stored = stored_groundings() if weights else ()
    return [grounding for grounding in stored if not grounding.why_not_for(Identity(weights))]


def stored_grounding(weights: str, marker: Marker | None) -> Grounding | None:
    """One for these weights, whose fit looked for any thinking that this `marker` ends."""
    suitable = (one for one in groundings_of(weights) if marker is None or one.marker == marker.ids)
    return next(suitable, None)


def entry_of(weights: str, marker_ids: tuple[int, ...] | None) -> Path:
    """Where a fit for these weights is cached."""
    return cache_directory() / _FOLDER / f"{digest([weights, marker_ids], {})[:32]}.safetensors"


def cache_grounding(grounding: Grounding) -> None:
    """A cache that cannot be written only logs a warning."""
    entry = entry_of(grounding.weights, grounding.marker)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        grounding.save(entry)
    except OSError as error:
        _log.warning(
            "The grounding could not be cached (%s), so the next run will fit it again. Set "
            "ULENS_FAST_CACHE to a folder that you can write to.",
            error,
        )
