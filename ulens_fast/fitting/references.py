"""The references that are bundled or cached, each for one space, model and readout rule."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path

from ..core.identity import Identity, why_differ
from ..core.reference import EARLIER_WEIGHTS, Reference
from ..core.space import Space
from ..files.tensors import digest
from ..models.identity import checkpoint_folder, identity_of_checkpoint
from .cache import BUNDLED, cache_directory, modified

# Whether a reference that was cached before models had an identity, in this file, is of the model.
EarlierCheck = Callable[[Reference, Path], bool]

_log = logging.getLogger("ulens_fast")


def stored_references(space: Space, model: Identity, is_its_own: EarlierCheck) -> list[Reference]:
    """For each rule, the one of this model through `space`. The user's latest goes first.

    A fine-tune that borrows a space has usual answers of its own, and gets none of these.
    """
    by_rule = {}
    cached = sorted(cache_directory().glob(f"{space.id}*.json"), key=modified)
    for path in (*BUNDLED.glob("*.json"), *cached):
        try:
            reference = Reference.load(path)
        except (OSError, ValueError) as error:
            _log.warning("%s It is not used; `ulens-fast fit --reference` makes another.", error)
            continue
        if reference.space_id != space.id or why_differ(Identity.of(reference), model):
            continue
        if reference.weights or is_its_own(reference, path):
            by_rule[reference.readout_at] = reference
    return list(by_rule.values())


def with_digest(earlier_digest: Callable[[], str]) -> EarlierCheck:
    """For an engine that can make the digest that such a reference has of its model."""
    return lambda reference, _: reference.provenance.get(EARLIER_WEIGHTS) == earlier_digest()


def served_checkpoint(
    name: str, revision: str | None, cache: str | None, depth: int, quantization: str
) -> tuple[Identity, Callable[[Space, Identity], list[Reference]]]:
    """For a server's front end, which has only the files: the model, and what finds its references.

    A Hub model must have been downloaded, to `cache` or to the usual place.
    """
    folder = checkpoint_folder(name, revision, cache)

    def is_its_own(reference: Reference, path: Path) -> bool:
        """With no model to digest, it must have the reference's name, and no file that is newer."""
        if folder is None or reference.provenance.get("model") != name:
            return False
        files = (*folder.glob("*.safetensors"), *folder.glob("*.bin"))
        return all(modified(file) <= modified(path) for file in files)

    stored = functools.partial(stored_references, is_its_own=is_its_own)
    return identity_of_checkpoint(name, folder, depth, quantization), stored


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
