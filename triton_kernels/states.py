"""The alignments of each space, and the cone: what one tile leaves, and the merge."""

import triton
import triton.language as tl

from .logits import nan
from .words import load_floats, numbers_of

# A space's partials are [1 + K, tiles]: |h|^2 and U^T h. Those of the next space follow.
STATE_PER_TILE = tl.constexpr(128)


@triton.jit
def project_state(spaces: tl.tuple, row: tl.tensor, tile: tl.tensor, partials: tl.tensor) -> None:
    """In float64, where no square of a float overflows or underflows.

    `tile` counts through the tiles of all spaces. A negative `row` reads as NaN.
    """
    words, rest, later = spaces[0], tile, partials
    for i in tl.static_range(1, len(spaces)):
        passed_width, passed_directions = numbers_of(spaces[i - 1][:2])
        passed = (passed_width + STATE_PER_TILE - 1) // STATE_PER_TILE
        rest -= passed
        later += (1 + passed_directions) * passed
        if rest >= 0:
            words, tile, partials = spaces[i], rest, later
    width, directions, basis, states, dtype, stride = numbers_of(words)
    tiles = ((width + STATE_PER_TILE - 1) // STATE_PER_TILE).to(tl.int32)
    basis, directions = basis.to(tl.pointer_type(tl.float32)), directions.to(tl.int32)

    d = tile * STATE_PER_TILE + tl.arange(0, STATE_PER_TILE)
    h = tl.full((STATE_PER_TILE,), nan(), tl.float32)
    if row >= 0:
        h = load_floats(states, dtype, row * stride + d, d < width)
    h = h.to(tl.float64)
    tl.store(partials + tile, tl.sum(h * h, 0))
    start = 0
    while start < directions:
        k = start + tl.arange(0, 4)
        inside = (d < width)[:, None] & (k < directions)[None, :]
        u = tl.load(basis + d[:, None] * directions + k[None, :], mask=inside, other=0.0)
        dots = tl.sum(h[:, None] * u.to(tl.float64), 0)
        tl.store(partials + (1 + k) * tiles + tile, dots, mask=k < directions)
        start += 4


@triton.jit
def merge_states(spaces: tl.tuple, partials: tl.tensor, out: tl.tensor) -> None:
    """Fills the cone, at `out`, and the alignments that follow it."""
    k = tl.arange(0, 32)
    alignments = out + 1
    number = 0
    while number < len(spaces):
        words = spaces[0][:2]
        for i in tl.static_range(1, len(spaces)):  # a tuple takes constant indices only
            if number == i:
                words = spaces[i][:2]
        width, directions = numbers_of(words)
        tiles = ((width + STATE_PER_TILE - 1) // STATE_PER_TILE).to(tl.int32)
        used = k < directions.to(tl.int32)
        alignment = _alignment(partials, tiles, k, used)
        tl.store(alignments + k, alignment, mask=used)
        if number == 0:
            tl.store(out, _cone(alignment, directions, used))
        partials += (1 + directions) * tiles
        alignments += directions
        number += 1


@triton.jit
def _alignment(partials: tl.tensor, tiles: tl.tensor, k: tl.tensor, used: tl.tensor) -> tl.tensor:
    squares = tl.zeros((), tl.float64)
    dots = tl.zeros((32,), tl.float64)
    start = 0
    while start < tiles:
        tile = start + tl.arange(0, 16)
        at, inside = partials + tile, tile < tiles
        squares += tl.sum(tl.load(at, inside, 0.0, cache_modifier=".cg"), 0)
        each = at[None, :] + (1 + k[:, None]) * tiles
        dots += tl.sum(tl.load(each, used[:, None] & inside[None, :], 0.0, cache_modifier=".cg"), 1)
        start += 16

    poison = squares * 0.0  # NaN for a state that holds NaN or infinity
    return tl.where(squares > 0, dots / tl.sqrt(squares), 0.0) + poison


@triton.jit
def _cone(alignment: tl.tensor, directions: tl.tensor, used: tl.tensor) -> tl.tensor:
    length_squared = tl.sum(alignment * alignment, 0)
    scale = tl.where(length_squared == 0, 0.0, tl.sqrt(directions.to(tl.float64) / length_squared))
    softplus = tl.log(1.0 + tl.exp((scale * alignment).to(tl.float32)))
    return tl.sqrt(tl.sum(tl.where(used, softplus * softplus, 0.0), 0))
