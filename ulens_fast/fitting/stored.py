"""What is bundled or cached for a model: where that is kept, its references and its groundings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from ..core.grounding import Grounding, GroundingLike, fullest
from ..core.identity import Identity, quantization_of, why_differ
from ..core.reference import EARLIER_WEIGHTS, Reference
from ..core.scorer import Options, Scorer, Stored
from ..core.space import Space
from ..core.thinking import Marker, Tokenizer
from ..files.formats import digest
from ..models.identity import checkpoint_folder, identity_of_checkpoint

BUNDLED = Path(__file__).parent / "bundled"

# Whether a reference that was cached before models had an identity, in this file, is of the model.
EarlierCheck = Callable[[Reference, Path], bool]

_log = logging.getLogger("ulens_fast")


def cache_directory() -> Path:
    """Where fitted spaces and checkpoints are kept. It may not exist yet."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("ULENS_FAST_CACHE") or os.path.join(base, "ulens_fast")
    return Path(os.path.expanduser(chosen))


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


def modified(path: Path) -> float:
    """When an entry was written, or 0 for one such as a link that leads nowhere."""
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0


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
) -> tuple[Identity, Stored]:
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


def scorer_of_checkpoint(
    name: str, options: Options, grounding: GroundingLike, tokenizer: Tokenizer | None
) -> Scorer:
    """For a `Tracer` whose decoder runs the weights in the folder or Hub repository `name`."""
    from transformers import AutoConfig

    if (folder := checkpoint_folder(name, None, None)) is None:
        raise ValueError(f"The checkpoint {name!r:.80} is no folder, and has not been downloaded.")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = config.get_text_config()
    depth, quantization = text.num_hidden_layers, quantization_of(config)
    identity, stored = served_checkpoint(name, None, None, depth, quantization)
    if grounding is True:
        grounding = fullest(groundings_of(identity.weights))
    options = options.with_grounding(grounding)
    options.require_match(text)
    return Scorer.of(options, tokenizer, text.vocab_size, text).for_model(identity, stored)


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


_FOLDER = "groundings"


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
