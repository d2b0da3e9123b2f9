"""The references that are bundled or cached, each for one space, set of weights and rule."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from ..core.quantization import UNQUANTIZED, quantization_of
from ..core.reference import Reference
from ..core.space import Space
from ..models.anatomy import Anatomy
from ..models.fingerprint import fingerprint
from .cache import BUNDLED, cache_directory

_log = logging.getLogger("ulens_fast")


def stored_references(space: Space, suits: Callable[[Reference], bool]) -> list[Reference]:
    """For each rule, the one through `space` that `suits`. The user's own goes before ours."""
    by_rule = {}
    cached = (path for path in cache_directory().glob("*.json") if path.name.startswith(space.id))
    for path in (*BUNDLED.glob("*.json"), *sorted(cached)):
        try:
            reference = Reference.load(path)
        except (OSError, ValueError) as error:
            _log.warning("%s It is not used; `ulens-fast fit --reference` makes another.", error)
            continue
        if reference.space_id == space.id and suits(reference):
            by_rule[reference.readout_at] = reference
    return list(by_rule.values())


def references_for(anatomy: Anatomy, space: Space) -> list[Reference]:
    """Those of these very weights. A fine-tune that borrows a space has its own usual answers."""
    weights = functools.cache(lambda: fingerprint(anatomy))
    return stored_references(space, lambda known: known.provenance.get("weights") == weights())


def references_by_name(model: str, quantization: str, space: Space) -> list[Reference]:
    """For a server, which has no transformers model to take a fingerprint of."""

    def suits(known: Reference) -> bool:
        made = known.provenance
        return (made.get("model"), made.get("quantization", UNQUANTIZED)) == (model, quantization)

    return stored_references(space, suits)


def stamp_of(anatomy: Anatomy) -> dict[str, str]:
    """What a stored reference records of its model."""
    return {
        "model": anatomy.provenance()["model"],
        "weights": fingerprint(anatomy),
        "quantization": quantization_of(anatomy.model.config),
    }


def stamped(reference: Reference, stamp: Mapping[str, str], space: Space) -> Reference:
    """`reference`, with the record of its model and space by which it is found again."""
    return dataclasses.replace(
        reference, space_id=space.id, space_sketch=space.sketch, provenance=dict(stamp)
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
    name = f"{reference.space_id}-{reference.provenance['weights'][:16]}-{reference.readout_at}"
    path = writable_cache() / f"{name}.json"
    reference.save(path)
    return path
