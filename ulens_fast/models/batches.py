"""Token ids from a caller, checked and grouped for forward passes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .anatomy import Anatomy

BATCH_TOKENS = 8192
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
    ids = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    if ids.shape == (0,):
        raise ValueError(f"{what} is empty; it needs at least one token.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise TypeError(f"{what} must be a list of token ids, not {given!r:.60}.")
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(f"{what} holds id {outside[0]}, but the model has {vocabulary} tokens.")
    return list(ids.tolist())


def require_unpadded(ids: list[int], what: str, anatomy: Anatomy, tokenizer: Any) -> None:
    pads, openers = (special_ids(f"{end}_token_id", anatomy, tokenizer) for end in ("pad", "bos"))
    closers = set(end_tokens(anatomy.model.generation_config.eos_token_id))
    for side, edge, natural in (("starts", ids[:2], openers), ("ends", ids[:-3:-1], closers)):
        # Where the padding token also opens or closes a text, one of them is no padding.
        if edge[0] in pads and (edge[0] not in natural or edge == [edge[0]] * 2):
            raise ValueError(
                f"{what} {side} with padding (id {edge[0]}), which the model would "
                "read as text. Pass each prompt without it: ids[attention_mask.bool()]."
            )


def special_ids(name: str, anatomy: Anatomy, tokenizer: Any) -> set[int | None]:
    sources = (anatomy.model.generation_config, anatomy.config, tokenizer)
    return {getattr(source, name, None) for source in sources}


def end_tokens(eos_token_id: Any) -> list[int]:
    """`eos_token_id` in any of transformers' forms, as a list."""
    if eos_token_id is None:
        return []
    plain = eos_token_id.tolist() if hasattr(eos_token_id, "tolist") else eos_token_id
    return [plain] if isinstance(plain, int) else list(plain)
