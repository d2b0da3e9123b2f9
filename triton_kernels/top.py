"""The exact mean of a row's 20 largest logits, by the three levels of csrc/cuda/top.cuh."""

import triton
import triton.language as tl

from .logits import INF, LOGITS_PER_TILE

_TOP = tl.constexpr(20)
# A tile is [_RUNS, _GROUPS, _RUN], so that a group's maximum stays within a few adjacent threads.
_GROUPS = tl.constexpr(32)
_RUN = tl.constexpr(16)
_RUNS = tl.constexpr(LOGITS_PER_TILE // (_GROUPS * _RUN))
_SLOTS = tl.constexpr(32)  # _TOP, as a power of two


def partials_for_top(tiles: int) -> int:
    """In float64, for a row's 32-bit scratch: a list of ids, then each group's maximum."""
    return int(_SLOTS.value + _GROUPS.value * tiles) // 2


@triton.jit
def leave_group_maxima(x: tl.tensor, tile: tl.tensor, scratch: tl.tensor) -> None:
    maxima = tl.max(tl.max(tl.reshape(x, (_RUNS, _GROUPS, _RUN)), 0), 1)
    tl.store(scratch + _SLOTS + tile * _GROUPS + tl.arange(0, _GROUPS), maxima)


@triton.jit
def top_mean(
    row: tl.tensor,
    width: tl.tensor,
    tile_maxima: tl.tensor,
    tiles: tl.tensor,
    scratch: tl.tensor,
    most_tiles: tl.constexpr,
) -> tl.tensor:
    """For a row with no NaN or +inf."""
    tile = tl.arange(0, most_tiles)
    x = tl.load(tile_maxima + tile, tile < tiles, -INF, cache_modifier=".cg").to(tl.float32)
    cut = _raise_cut(x, tl.full((), -INF, tl.float32))

    each = tl.arange(0, _SLOTS * _GROUPS)
    group = _listed(tile, x > cut, each // _GROUPS, scratch) * _GROUPS + each % _GROUPS
    x = tl.load(scratch + _SLOTS + group, group >= 0, -INF, cache_modifier=".cg")
    cut = _raise_cut(x, cut)

    each = tl.arange(0, _SLOTS * _RUNS * _RUN)
    group = _listed(group, x > cut, each // (_RUNS * _RUN), scratch)
    within = (each // _RUN % _RUNS * _GROUPS + group % _GROUPS) * _RUN + each % _RUN
    index = group // _GROUPS * LOGITS_PER_TILE + within
    x = tl.load(row + index, (group >= 0) & (index < width), -INF).to(tl.float32)
    cut = _raise_cut(x, cut)

    above = tl.sum((x > cut).to(tl.int32), 0)
    tied = tl.where(cut == -INF, 0, _TOP - above)
    total = tl.sum(tl.where(x > cut, x, 0.0).to(tl.float64), 0)  # a float32 could overflow
    total += tl.where(tied > 0, cut, 0.0).to(tl.float64) * tied
    return (total / (above + tied)).to(tl.float32)


@triton.jit
def _raise_cut(x: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """A cut that at least _TOP logits reach and at most _TOP of `x` exceed, found by bisection.

    Every value is a multiple of `step`, which saves the rounds for bits that no logit has.
    """
    keys = _key_of(tl.maximum(x, cut))
    bits = keys | 1 << 23
    step = tl.min(bits & -bits, 0)
    best = tl.max(tl.reshape(keys, (x.shape[0] // _SLOTS, _SLOTS)), 0)
    low, high = tl.min(best, 0), tl.max(best, 0)  # _SLOTS logits reach the worst column's best
    probe = low
    while low < high:
        above = tl.sum((keys > probe).to(tl.int32), 0)
        low = tl.where(above < _TOP, low, tl.where(above == _TOP, probe, probe + step))
        high = tl.where(above > _TOP, high, probe)
        probe = ((low.to(tl.int64) + high) >> 1).to(tl.int32) & -step
    magnitude = tl.abs(low).to(tl.float32, bitcast=True)
    return tl.where(low < 0, -magnitude, magnitude)


@triton.jit
def _key_of(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with the same trailing zeros."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _listed(ids: tl.tensor, chosen: tl.tensor, at: tl.tensor, scratch: tl.tensor) -> tl.tensor:
    """Entries `at` of a list of the chosen ids, which are _TOP at most, followed by -1."""
    slots = scratch.to(tl.pointer_type(tl.int32))
    tl.store(slots + tl.arange(0, _SLOTS), -1)
    tl.debug_barrier()
    tl.store(slots + tl.cumsum(chosen.to(tl.int32), 0) - 1, ids, chosen)
    tl.debug_barrier()
    entries = tl.load(slots + at)
    tl.debug_barrier()  # before the next list takes its place
    return entries
