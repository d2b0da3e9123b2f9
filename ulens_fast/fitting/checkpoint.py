"""Naming a model from its files alone, and finding what has been fitted for it."""

from __future__ import annotations

import functools
from pathlib import Path

from ..core.grounding import fullest
from ..core.identity import Identity, quantization_of
from ..core.reference import Reference
from ..core.scorer import Keywords, Scorer, Stored
from ..core.thinking import Tokenizer
from ..models.loading import checkpoint_folder, identity_of_checkpoint
from .references import modified, stored_references
from .stored import groundings_of


def served_checkpoint(
    name: str, revision: str | None, cache: str | None, depth: int, quantization: str
) -> tuple[Identity, Stored]:
    """Names a model from its files alone, and returns that with what finds its references.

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


def scorer_of_checkpoint(name: str, keywords: Keywords, tokenizer: Tokenizer | None) -> Scorer:
    """The scorer of a `Tracer` that runs the weights in the folder or Hub repository `name`."""
    from transformers import AutoConfig

    if (folder := checkpoint_folder(name, None, None)) is None:
        raise ValueError(f"The checkpoint {name!r:.80} is no folder, and has not been downloaded.")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = config.get_text_config()
    depth, quantization = text.num_hidden_layers, quantization_of(config)
    identity, stored = served_checkpoint(name, None, None, depth, quantization)
    options = keywords.opened(default_grounding=lambda: fullest(groundings_of(identity.weights)))
    options.require_match(text)
    return Scorer.of(options, tokenizer, text.vocab_size, text).for_model(identity, stored)
