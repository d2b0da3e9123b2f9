"""Entropy and the other sums over a row of logits: what one tile leaves, and the merge."""

import triton
import triton.language as tl

LOGITS_PER_TILE = tl.constexpr(2048)
# A tile of logits leaves its maximum, the sums of 2^t, t * 2^t and x, and a count of the logits
# that are not -inf, where t = (x - max) * log2(e). NaN or +inf makes the count NaN.
PARTIALS = tl.constexpr(5)

INF = tl.constexpr(float("inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def nan() -> tl.tensor:
    # Not a global constant: Triton checks those for changes, and NaN never equals itself.
    return tl.full((), float("nan"), tl.float32)


@triton.jit
def _exponent(x: tl.tensor, top: tl.tensor) -> tl.tensor:
    """(x - top) * log2(e), kept finite so that t * 2^t is 0 for a masked logit."""
    t = (x - top) * _LOG2_E
    return tl.where(t > -1000.0, t, -1000.0)


@triton.jit
def load_tile(row: tl.tensor, width: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Float32, with -inf past the end of the row."""
    first = row + tile * LOGITS_PER_TILE
    left = tl.minimum(width - tile * LOGITS_PER_TILE, LOGITS_PER_TILE).to(tl.int32)
    index = tl.arange(0, LOGITS_PER_TILE)
    if (left == LOGITS_PER_TILE) & (first.to(tl.int64) % 16 == 0):
        # The hint goes on a new value. On `first` it would hold for the other branch too.
        aligned = tl.multiple_of((first.to(tl.int64) & -16).to(first.dtype), 16)
        x = tl.load(aligned + index).to(tl.float32)
    else:
        x = tl.load(first + index, mask=index < left, other=-INF).to(tl.float32)
    return x


@triton.jit
def reduce_logits(x: tl.tensor, tile: tl.tensor, tiles: tl.tensor, partials: tl.tensor) -> None:
    """Fills this tile's column of `partials` [PARTIALS, tiles]."""
    counts = x != -INF
    top = tl.max(x, 0)
    t = _exponent(x, top)
    e = tl.exp2(t)
    count = tl.where(x < INF, counts.to(tl.float32), nan())
    tl.store(partials + tile, top)
    tl.store(partials + tiles + tile, tl.sum(e, 0))
    tl.store(partials + 2 * tiles + tile, tl.sum(e * t, 0))
    tl.store(partials + 3 * tiles + tile, tl.sum(tl.where(counts, x, 0.0), 0))
    tl.store(partials + 4 * tiles + tile, tl.sum(count, 0))


@triton.jit
def merge_logits(partials: tl.tensor, tiles: tl.tensor, out: tl.tensor) -> tl.tuple:
    """Fills the first five columns, and returns the count of logits and the largest."""
    top = tl.full((128,), -INF, tl.float32)
    mass = tl.zeros((128,), tl.float32)
    weighted, total, count = mass, mass, mass
    start = 0
    while start < tiles:
        tile = start + tl.arange(0, 128)
        at, inside = partials + tile, tile < tiles
        # ".cg" reads from L2: other multiprocessors wrote these.
        its_top = tl.load(at, inside, -INF, cache_modifier=".cg").to(tl.float32)
        its_mass = tl.load(at + tiles, inside, 0.0, cache_modifier=".cg").to(tl.float32)
        its_weighted = tl.load(at + 2 * tiles, inside, 0.0, cache_modifier=".cg").to(tl.float32)
        total += tl.load(at + 3 * tiles, inside, 0.0, cache_modifier=".cg").to(tl.float32)
        count += tl.load(at + 4 * tiles, inside, 0.0, cache_modifier=".cg").to(tl.float32)
        higher = tl.maximum(top, its_top)
        t, its_t = _exponent(top, higher), _exponent(its_top, higher)
        scale, its_scale = tl.exp2(t), tl.exp2(its_t)
        weighted = (weighted + t * mass) * scale + (its_weighted + its_t * its_mass) * its_scale
        mass = mass * scale + its_mass * its_scale
        top = higher
        start += 128

    row_top = tl.max(top, 0)
    t = _exponent(top, row_top)
    row_weighted = tl.sum((weighted + t * mass) * tl.exp2(t), 0)
    row_mass, row_count = tl.sum(mass * tl.exp2(t), 0), tl.sum(count, 0)
    poison = row_count * 0.0  # NaN for an invalid row
    # With every logit masked there is no distribution, and 0 / 0 makes the entropy NaN.
    tl.store(out, tl.log(row_mass) - LN_2 * row_weighted / row_mass + poison)
    tl.store(out + 1, row_top + tl.log(row_mass) + poison)
    tl.store(out + 2, row_top + poison)
    tl.store(out + 3, tl.sum(total, 0) + poison)
    tl.store(out + 4, row_count)
    return row_count, row_top + poison
