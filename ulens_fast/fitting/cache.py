"""Fitted spaces on disk, named by the key of their recipe.

The key covers the block, the estimator, the words and corpus as token ids, the rotary, window,
routing and activation settings, the model's identity, and the words' unembedding rows. A bfloat16
checkpoint has the same key when loaded in float32.

One process waits for another's fit. A damaged entry is fitted again, and a cache that cannot be
written only logs a warning. An entry whose gradient was never checked is confirmed once: its
smallest category is fitted afresh, and must lie in the space at a cosine above 0.995.
"""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path

from ..core.space import Space
from .fit import Recipe, fit_directions, fit_smallest_category
from .stored import BUNDLED, cache_directory, lock
from .words import space_along, unit

_CHECKED = "gradient_checked"  # in the provenance of a space that is known to be of a true gradient
_CONFIRMED_ABOVE = 0.995  # a cosine, which leaves room for the same weights in another dtype

# Logged rather than warned: under `-W error` a warning would stop the run.
_log = logging.getLogger("ulens_fast")


def cached_spaces(recipe: Recipe) -> list[Space]:
    """The bundled or cached space at each of the recipe's blocks, fitted first if need be.

    What the default gave once, it goes on giving, since policies and references are fitted on it.
    So a full fit stands in for a sampled one only if it was there first.
    """
    full = replace(recipe, full=True)
    earlier = recipe.as_earlier()
    known = [replace(earlier, full=True), earlier, recipe, full]
    cached = next((one for one in known if any(map(os.path.exists, _entries(one)))), None)
    if cached is None:
        key = full.key
        for path in BUNDLED.glob("*.safetensors"):
            if spaces := _load([path], key, full):
                return spaces
    recipe = cached or recipe
    key = recipe.key
    stem, entries = cache_directory() / key, _entries(recipe)
    if _all_checked(spaces := _load(entries, key, recipe)):
        return spaces

    with lock(stem.with_suffix(".lock"), "space"):
        if _all_checked(spaces := _load(entries, key, recipe)):  # another process was first
            return spaces
        checkpoint = stem.with_suffix(".partial")
        if not (spaces and _confirm(spaces, recipe)):
            if os.path.exists(entries[0]):
                fault = "does not match the true gradient" if spaces else "is damaged"
                _log.warning("The cached space %s %s; fitting it again.", entries[0], fault)
            spaces = fit_spaces(recipe, checkpoint)
        try:
            for space, entry in zip(spaces, entries, strict=True):
                space.save(entry)
            checkpoint.unlink(missing_ok=True)
        except OSError as error:
            _log.warning(
                "The fitted space could not be cached (%s), so the next run will fit it again. "
                "Set ULENS_FAST_CACHE to a folder that you can write to.",
                error,
            )
    return spaces


def fit_spaces(recipe: Recipe, checkpoint: Path | None = None) -> list[Space]:
    """A fresh fit at each of the recipe's blocks, which resumes from any `checkpoint`."""
    provenance = {**recipe.provenance(), _CHECKED: True}
    fitted = zip(recipe.blocks, *fit_directions(recipe, checkpoint), strict=True)
    return [
        space_along(directions, recipe.words.names, block, provenance | record)
        for block, directions, record in fitted
    ]


def _entries(recipe: Recipe) -> list[Path]:
    key = recipe.key
    endings = [f"-{block}" for block in recipe.blocks] if len(recipe.blocks) > 1 else [""]
    return [cache_directory() / f"{key}{ending}.safetensors" for ending in endings]


def _all_checked(spaces: list[Space]) -> bool:
    return bool(spaces) and all(space.provenance.get(_CHECKED) for space in spaces)


def _confirm(spaces: list[Space], recipe: Recipe) -> bool:
    """Marks spaces from before fits checked their gradient, if this model bears them out.

    They are kept rather than fitted again, because policies name their ids. It is not enough that
    the model passes the check: the same weights may have run through other kernels back then. So
    one category's direction is found afresh, and must lie in the space.
    """
    for space, direction in zip(spaces, unit(fit_smallest_category(recipe)), strict=True):
        if not (direction @ space.basis.double()).norm() > _CONFIRMED_ABOVE:
            return False
    for space in spaces:
        space.provenance[_CHECKED] = True
    return True


def _load(paths: list[Path], key: str, recipe: Recipe) -> list[Space]:
    try:
        spaces = [Space.load(path) for path in paths]
    except (OSError, ValueError):
        return []
    if any(space.provenance.get("key") != key for space in spaces):
        return []
    for space in spaces:
        # Dropped words are no part of the key, and an earlier release's entry has no recipe.
        space.provenance |= {**recipe.words.provenance(), "recipe": recipe.in_any_dtype}
    return spaces
