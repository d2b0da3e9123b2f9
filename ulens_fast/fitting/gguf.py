"""The space and grounding of a GGUF file, fitted on the weights that transformers unpacks."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ..core.grounding import Grounding
from ..core.marker import Marker, MarkerLike
from ..core.space import Space
from ..models.loading import load_model, load_tokenizer
from .cache import cache_directory
from .grounding.stored import cache_grounding, stored_grounding


def space_of_gguf(path: Path, weights: str, earlier_digest: str, block: int | None) -> Space:
    """It is cached under the name of the file's own `weights` too, since unpacking is slow."""
    earlier, entry = (
        cache_directory() / f"gguf-{name}-{block}.safetensors"
        for name in (earlier_digest[:32], weights)
    )
    for file in (earlier, entry):
        with contextlib.suppress(OSError, ValueError):
            return Space.load(file)
    tokenizer = load_tokenizer(str(path))
    space = Space.fit(load_model(str(path)), tokenizer, block=block)
    with contextlib.suppress(OSError):  # of which the fit has warned
        space.save(entry)
    return space


def grounding_of_gguf(
    path: Path, weights: str, think_end: MarkerLike, marker: Marker | None
) -> Grounding:
    """It is cached for the file's own `weights`. `think_end` names the `marker`."""
    if stored := stored_grounding(weights, marker):
        return stored
    tokenizer = load_tokenizer(str(path))
    grounding = Grounding.fit(load_model(str(path)), tokenizer, think_end=think_end)
    cache_grounding(own := grounding.for_weights(weights))
    return own
