"""Where the cache is, and which of the bundled or cached references are a model's.

References and runs of releases up to 0.7 know their model by a digest, and not by its identity.
Such digests are made only to check those files. Nothing that is saved now has one.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from ..core.identity import Identity, why_differ
from ..core.reference import EARLIER_WEIGHTS, Reference
from ..core.space import Space

BUNDLED = Path(__file__).parent / "bundled"
_RUNS, _RUN_BYTES = 256, 1024  # of each file that is digested

# Whether a reference that was cached before models had an identity, in this file, is of the model.
EarlierCheck = Callable[[Reference, Path], bool]

_log = logging.getLogger("ulens_fast")


def cache_directory() -> Path:
    """Where fitted spaces and checkpoints are kept. It may not exist yet."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("ULENS_FAST_CACHE") or os.path.join(base, "ulens_fast")
    return Path(os.path.expanduser(chosen))


def modified(path: Path) -> float:
    """When an entry was written, or 0 for one such as a link that leads nowhere."""
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0


def stored_references(space: Space, model: Identity, is_its_own: EarlierCheck) -> list[Reference]:
    """For each rule, the one of this model through `space`, or else through a refit of it.

    The user's latest goes first. A fine-tune that borrows a space has usual answers of its own, and
    gets none of these.
    """
    by_rule = {}
    cached = list(cache_directory().glob("[0-9a-f]" * len(space.id) + "*.json"))
    cached.sort(key=lambda path: (path.name.startswith(space.id), modified(path)))
    for path in (*BUNDLED.glob("*.json"), *cached):
        try:
            reference = Reference.load(path)
        except (OSError, ValueError) as error:
            _log.warning("%s It is not used; `ulens-fast fit --reference` makes another.", error)
            continue
        if not reference.serves(space) or why_differ(Identity.of(reference), model):
            continue
        if reference.weights or is_its_own(reference, path):
            by_rule[reference.readout_at] = reference
    return list(by_rule.values())


def with_digest(earlier_digest: Callable[[], str]) -> EarlierCheck:
    """The check for an engine that can make the digest that such a reference has of its model."""
    return lambda reference, _: reference.provenance.get(EARLIER_WEIGHTS) == earlier_digest()


def digest_of_folder(folder: Path) -> str:
    """Digests a checkpoint, as a server did."""
    kinds = ("safetensors", "bin")
    return digest_of_files(sorted(file for kind in kinds for file in folder.glob(f"*.{kind}")))


def digest_of_files(files: Iterable[Path]) -> str:
    """Digests their sizes, and evenly spaced samples of each."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        digest.update(f"{size}:".encode())
        with file.open("rb", buffering=0) as opened:
            for start in range(0, size, max(size // _RUNS, _RUN_BYTES)):
                opened.seek(start)
                digest.update(opened.read(_RUN_BYTES))
    return digest.hexdigest()
