"""Token ids from a caller, checked and grouped for forward passes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.flags import Padding
from .anatomy import Anatomy

MAX_TOKENS = 2**22  # of one sequence


def like_lengths(lengths: list[int], batch_tokens: int, alone_after: float) -> Iterator[list[int]]:
    """Groups of like length, longest first, each within `batch_tokens` once padded."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        longest = lengths[batch[0]] if batch else 0
        full = longest * (len(batch) + 1) > batch_tokens
        if batch and (full or longest > min(2 * lengths[index] + 16, alone_after)):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def checked_ids(given: Any, what: str, vocabulary: int) -> list[int]:
    """`given` as a list, once it is known to hold a model's token ids. Errors name it `what`."""
    ids = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    if ids.shape == (0,):
        raise ValueError(f"{what} is empty; it needs at least one token.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise TypeError(f"{what} must be a list of token ids, not {given!r:.60}.")
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(f"{what} holds id {outside[0]}, but the model has {vocabulary} tokens.")
    return list(ids.tolist())


def padding_of(anatomy: Anatomy, tokenizer: Any) -> Padding:
    """The model's padding, opening and closing tokens, wherever they are set."""
    return Padding.of(tokenizer, anatomy.model.generation_config, anatomy.config)


def require_unpadded(ids: list[int], what: str, padding: Padding) -> None:
    """Raises ValueError for a prompt or text that starts or ends with padding."""
    if end := padding.padded_end(ids):
        raise ValueError(
            f"{what} {end} with padding (id {ids[0 if end == 'starts' else -1]}), which the model "
            "would read as text. Pass each prompt without it: ids[attention_mask.bool()]."
        )
