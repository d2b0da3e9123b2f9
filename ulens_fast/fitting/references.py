"""The references that are bundled or cached, each for one space, set of weights and rule."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..core.reference import Reference, opened_references
from ..core.space import Space
from ..models.anatomy import Anatomy
from ..models.fingerprint import fingerprint
from .cache import BUNDLED, cache_directory

AUTO = "auto"

_log = logging.getLogger("ulens_fast")


def references_named(given: Any) -> list[Reference] | str:
    """`AUTO`, or the references that an option names. The word "none" names none."""
    if given in (AUTO, "none"):
        return AUTO if given == AUTO else []
    return opened_references(given)


def stored_references(space: Space, suits: Callable[[Reference], bool]) -> list[Reference]:
    """For each rule, the one through `space` that `suits`. The user's own goes before ours."""
    by_rule = {}
    for path in (*BUNDLED.glob("*.json"), *sorted(cache_directory().glob(f"{space.id}-*.json"))):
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


def stamped(reference: Reference, anatomy: Anatomy, space: Space) -> Reference:
    """`reference`, with the record of its model and space by which it is found again."""
    known = {"model": anatomy.provenance()["model"], "weights": fingerprint(anatomy)}
    return dataclasses.replace(reference, space_sketch=space.sketch, provenance=known)


def cache_reference(reference: Reference) -> Path:
    """Makes a `stamped` reference the default for its model, in place of any earlier one."""
    name = f"{reference.space_id}-{reference.provenance['weights'][:16]}-{reference.readout_at}"
    path = cache_directory() / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    reference.save(path)
    return path
