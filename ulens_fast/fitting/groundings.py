"""The groundings that are bundled or cached, each for one model's weights."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path

from ..core.grounding import Grounding
from ..core.identity import Identity
from ..files.tensors import digest
from .cache import BUNDLED, cache_directory, modified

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


def stored_grounding(weights: str | None, may_think: bool) -> Grounding | None:
    """The one for these weights. If the model `may_think`, its fit must have looked for that."""
    for grounding in stored_groundings() if weights else ():
        is_enough = grounding.think_end or not may_think
        if is_enough and not grounding.why_not_for(Identity(weights)):
            return grounding
    return None


def entry_of(weights: str, may_think: bool) -> Path:
    """Where a fit for these weights is cached."""
    return cache_directory() / _FOLDER / f"{digest([weights, may_think], {})[:32]}.safetensors"


def cache_grounding(grounding: Grounding) -> None:
    """A cache that cannot be written only logs a warning."""
    entry = entry_of(grounding.weights, grounding.think_end)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        grounding.save(entry)
    except OSError as error:
        _log.warning(
            "The grounding could not be cached (%s), so the next run will fit it again. Set "
            "ULENS_FAST_CACHE to a folder that you can write to.",
            error,
        )
