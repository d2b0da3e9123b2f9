"""The readout as one Triton kernel. It has the same plan as csrc/cuda/kernel.cuh.

A row is cut into tiles of logits and tiles of the state. One program reduces one tile to a few
partial sums, and the row's last program to finish merges them.
"""

import torch
import triton
import triton.language as tl

_WARPS = 2
LOGITS_PER_TILE = tl.constexpr(2048)
STATE_PER_TILE = tl.constexpr(128)
# A tile of logits leaves its maximum, the sums of 2^t, t * 2^t and x, and a count of the logits
# that are not -inf, where t = (x - max) * log2(e). NaN or +inf makes the count NaN.
PARTIALS = tl.constexpr(5)

_INF = tl.constexpr(float("inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _nan() -> tl.tensor:
    # Not a global constant: Triton checks those for changes, and NaN never equals itself.
    return tl.full((), float("nan"), tl.float32)


@triton.jit
def _exponent(x: tl.tensor, top: tl.tensor) -> tl.tensor:
    """(x - top) * log2(e), kept finite so that t * 2^t is 0 for a masked logit."""
    t = (x - top) * _LOG2_E
    return tl.where(t > -1000.0, t, -1000.0)


@triton.jit
def _reduce_logits(
    row: tl.tensor, width: tl.tensor, tile: tl.tensor, tiles: tl.tensor, partials: tl.tensor
) -> None:
    first = row + tile * LOGITS_PER_TILE
    left = tl.minimum(width - tile * LOGITS_PER_TILE, LOGITS_PER_TILE).to(tl.int32)
    index = tl.arange(0, LOGITS_PER_TILE)
    if (left == LOGITS_PER_TILE) & (first.to(tl.int64) % 16 == 0):
        # The hint goes on a new value. On `first` it would hold for the other branch too.
        aligned = tl.multiple_of((first.to(tl.int64) & -16).to(first.dtype), 16)
        x = tl.load(aligned + index).to(tl.float32)
    else:
        x = tl.load(first + index, mask=index < left, other=-_INF).to(tl.float32)

    counts = x != -_INF
    top = tl.max(x, 0)
    t = _exponent(x, top)
    e = tl.exp2(t)
    count = tl.where(x < _INF, counts.to(tl.float32), _nan())
    tl.store(partials + tile, top)
    tl.store(partials + tiles + tile, tl.sum(e, 0))
    tl.store(partials + 2 * tiles + tile, tl.sum(e * t, 0))
    tl.store(partials + 3 * tiles + tile, tl.sum(tl.where(counts, x, 0.0), 0))
    tl.store(partials + 4 * tiles + tile, tl.sum(count, 0))


@triton.jit
def _project_state(
    row: tl.tensor,
    basis: tl.tensor,
    width: tl.tensor,
    directions: tl.tensor,
    tile: tl.tensor,
    tiles: tl.tensor,
    partials: tl.tensor,
) -> None:
    """Leaves |h|^2 and U^T h, in float64, where no square of a float overflows or underflows."""
    d = tile * STATE_PER_TILE + tl.arange(0, STATE_PER_TILE)
    h = tl.load(row + d, mask=d < width, other=0.0).to(tl.float32).to(tl.float64)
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
def _merge_logits(partials: tl.tensor, tiles: tl.tensor, out: tl.tensor) -> None:
    top = tl.full((128,), -_INF, tl.float32)
    mass = tl.zeros((128,), tl.float32)
    weighted, total, count = mass, mass, mass
    start = 0
    while start < tiles:
        tile = start + tl.arange(0, 128)
        at, inside = partials + tile, tile < tiles
        # ".cg" reads from L2: other multiprocessors wrote these.
        its_top = tl.load(at, inside, -_INF, cache_modifier=".cg").to(tl.float32)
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
    tl.store(out, tl.log(row_mass) - _LN_2 * row_weighted / row_mass + poison)
    tl.store(out + 1, row_top + tl.log(row_mass) + poison)
    tl.store(out + 2, row_top + poison)
    tl.store(out + 3, tl.sum(total, 0) + poison)
    tl.store(out + 4, row_count)


@triton.jit
def _merge_state(
    partials: tl.tensor, tiles: tl.tensor, directions: tl.tensor, out: tl.tensor
) -> None:
    k = tl.arange(0, 32)
    used = k < directions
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
    alignment = tl.where(squares > 0, dots / tl.sqrt(squares), 0.0) + poison
    length_squared = tl.sum(alignment * alignment, 0)
    scale = tl.where(length_squared == 0, 0.0, tl.sqrt(directions.to(tl.float64) / length_squared))
    softplus = tl.log(1.0 + tl.exp((scale * alignment).to(tl.float32)))
    tl.store(out + 5, tl.sqrt(tl.sum(tl.where(used, softplus * softplus, 0.0), 0)))
    tl.store(out + 6 + k, alignment, mask=used)


# Not specialized on sizes or alignment. One binary serves every call, so the order of each sum,
# and with it a row's result, is the same in any batch.
@triton.jit(
    do_not_specialize=["vocabulary", "logits_stride", "width", "hidden_stride", "directions"],
    do_not_specialize_on_alignment=["logits", "hidden", "basis", "out", "tickets", "partials"],
)
def readout_kernel(
    logits: tl.tensor,
    hidden: tl.tensor,
    basis: tl.tensor,
    out: tl.tensor,
    tickets: tl.tensor,
    partials: tl.tensor,
    vocabulary: tl.int64,
    logits_stride: tl.int64,
    width: tl.int64,
    hidden_stride: tl.int64,
    directions: tl.int32,
) -> None:
    logit_tiles = tl.cdiv(vocabulary, LOGITS_PER_TILE).to(tl.int32)
    state_tiles = tl.cdiv(width, STATE_PER_TILE).to(tl.int32)
    tiles = logit_tiles + state_tiles
    row = (tl.program_id(0) // tiles).to(tl.int64)
    tile = (tl.program_id(0) % tiles).to(tl.int64)

    of_logits = partials + row * (PARTIALS * logit_tiles + (1 + directions) * state_tiles)
    of_state = of_logits + PARTIALS * logit_tiles
    if tile < logit_tiles:
        _reduce_logits(logits + row * logits_stride, vocabulary, tile, logit_tiles, of_logits)
    else:
        state = hidden + row * hidden_stride
        _project_state(state, basis, width, directions, tile - logit_tiles, state_tiles, of_state)

    # The last-block pattern. One thread draws the ticket, so the first barrier puts every thread's
    # stores before it. The draw releases them to the device and acquires those of the programs
    # that drew earlier; the second barrier passes that order on to the other threads.
    tl.debug_barrier()
    ticket = tl.atomic_add(tickets + row, 1, sem="acq_rel", scope="gpu")
    if ticket == tiles - 1:
        tl.debug_barrier()
        tl.store(tickets + row, 0)  # ready for the next launch or graph replay
        _merge_logits(of_logits, logit_tiles, out + row * (6 + directions))
        _merge_state(of_state, state_tiles, directions, out + row * (6 + directions))


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET was set on import, so that the kernel takes CPU tensors."""
    return not isinstance(readout_kernel, triton.JITFunction)


def _tiles(vocabulary: int, width: int) -> tuple[int, int]:
    return -(-vocabulary // LOGITS_PER_TILE.value), -(-width // STATE_PER_TILE.value)


def partials_per_row(vocabulary: int, width: int, directions: int) -> int:
    logit_tiles, state_tiles = _tiles(vocabulary, width)
    return int(PARTIALS.value * logit_tiles + (1 + directions) * state_tiles)


def launch(
    logits: torch.Tensor,
    hidden: torch.Tensor,
    basis: torch.Tensor,
    out: torch.Tensor,
    tickets: torch.Tensor,
    partials: torch.Tensor,
) -> None:
    """Queues the kernel on the current device and stream. `tickets` [B] must be zero."""
    (batch, vocabulary), (width, directions) = logits.shape, basis.shape
    sizes = (vocabulary, logits.stride(0), width, hidden.stride(0), directions)
    readout_kernel[(batch * sum(_tiles(vocabulary, width)),)](
        logits,
        hidden,
        basis,
        out,
        tickets,
        partials,
        *sizes,
        num_warps=_WARPS,
        enable_fp_fusion=True,
    )
