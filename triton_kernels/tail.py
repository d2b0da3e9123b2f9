"""A row's first choice, and its last two columns, as csrc/tail.h writes them."""

import triton
import triton.language as tl

from .logits import INF, LN_2, LOGITS_PER_TILE, nan
from .words import load_index, load_value, numbers_of

_AT_ONCE = tl.constexpr(256)


@triton.jit
def first_choice(
    row: tl.tensor, width: tl.tensor, tile_maxima: tl.tensor, tiles: tl.tensor, largest: tl.tensor
) -> tl.tensor:
    """The lowest id of the `largest` logit. Only the first tile that holds it is read again."""
    tile = _first_with(largest, tile_maxima, tiles).to(tl.int64)
    start = tile * LOGITS_PER_TILE
    left = tl.minimum(width - start, LOGITS_PER_TILE).to(tl.int32)
    return start + _first_with(largest, row + start, left)


@triton.jit
def _first_with(value: tl.tensor, data: tl.tensor, size: tl.tensor) -> tl.tensor:
    first = tl.full((_AT_ONCE,), size - 1, tl.int32)
    start = 0
    while start < size:
        index = start + tl.arange(0, _AT_ONCE)
        x = tl.load(data + index, index < size, -INF, cache_modifier=".cg").to(tl.float32)
        first = tl.where(x == value, tl.minimum(first, index), first)
        start += _AT_ONCE
    return tl.min(first, 0)


@triton.jit
def write_tail(
    end: tl.tensor,
    row: tl.tensor,
    logits: tl.tensor,
    width: tl.tensor,
    tokens: tl.tuple,
    judged: tl.tuple,
    first: tl.tensor,
    largest: tl.tensor,
) -> None:
    """Takes the end of the row's result, and the start of its logits.

    `judged` has the words of the scores, of the temperatures and of the bits. With no scores, the
    overrides stay as they are.
    """
    token = load_index(tokens, row, tl.full((), -1, tl.int64))
    logit = nan()
    if (token >= 0) & (token < width):
        logit = tl.load(logits + token).to(tl.float32)
    tl.store(end - 2, logit)
    scores, temperatures, bits = judged
    if numbers_of(scores)[0] != 0:
        shortfall, overrides = logit - largest, tl.zeros((), tl.float32)
        if (shortfall < 0) & (first >= 0) & (first < width):
            gap = load_value(scores, row, token) - load_value(scores, row, first)
            if numbers_of(temperatures)[0] != 0:
                gap = gap / load_value(temperatures, row, 0)
            plain = gap < tl.minimum(shortfall + LN_2, 0.0)
            overrides = tl.where(plain, 0.0, numbers_of(bits)[0].to(tl.float32))
        tl.store(end - 1, overrides)
