"""The readout as one Triton kernel. It has the same plan as csrc/cuda/kernel.cuh.

A row is cut into tiles of logits and tiles of each space's state. One program reduces one tile to
a few partial sums, and the row's last program to finish merges them.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl

from .logits import LOGITS_PER_TILE, PARTIALS, load_tile, merge_logits, nan, reduce_logits
from .states import STATE_PER_TILE, merge_states, project_state
from .tail import first_choice, write_tail
from .top import leave_group_maxima, partials_for_top, top_mean
from .words import index_words, load_index, numbers_of, row_words, space_words, words_of

if TYPE_CHECKING:
    from ulens_fast.ops import Inputs

_OPTIONS: dict[str, object] = {"num_warps": 2, "enable_fp_fusion": True}
if not torch.version.hip:  # left to itself, NVIDIA's assembler spills to get below this
    _OPTIONS["maxnreg"] = 128
_TAIL_WITH_TOP, _LOGIT_MAX = tl.constexpr(3), tl.constexpr(2)
_SIZES = ["vocabulary", "stride", "state_rows", "out_width", "tail", "tiles", "top_at", "per_row"]


# Not specialized on sizes or alignment. For a dtype of logits and a number of spaces, one binary
# serves every call, so the order of each sum, and with it a row's result, is the same in any batch.
@triton.jit(
    do_not_specialize=_SIZES,
    do_not_specialize_on_alignment=["logits", "out", "tickets", "partials"],
)
def readout_kernel(
    logits: tl.tensor,
    out: tl.tensor,
    tickets: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tuple,
    places: tl.tuple,
    firsts: tl.tuple,
    judged: tl.tuple,
    spaces: tl.tuple,
    vocabulary: tl.int64,
    stride: tl.int64,
    state_rows: tl.int64,
    out_width: tl.int32,
    tail: tl.int32,
    tiles: tl.int32,
    top_at: tl.int64,
    per_row: tl.int64,
    most_tiles: tl.constexpr,
) -> None:
    logit_tiles = tl.cdiv(vocabulary, LOGITS_PER_TILE).to(tl.int32)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    tile = (tl.program_id(0) % tiles).to(tl.int64)

    logits += row * stride
    of_logits = partials + row * per_row
    of_states = of_logits + PARTIALS * logit_tiles
    of_top = (of_logits + top_at).to(tl.pointer_type(tl.float32))
    if tile < logit_tiles:
        x = load_tile(logits, vocabulary, tile)
        if tail == _TAIL_WITH_TOP:
            leave_group_maxima(x, tile, of_top)
        reduce_logits(x, tile, logit_tiles, of_logits)
    else:
        place = load_index(places, row, row)
        place = tl.where(place < state_rows, place, -1)
        project_state(spaces, place, tile - logit_tiles, of_states)

    # The last-block pattern. One thread draws the ticket, so the first barrier puts every thread's
    # stores before it. The draw releases them to the device and acquires those of the programs
    # that drew earlier; the second barrier passes that order on to the other threads.
    tl.debug_barrier()
    ticket = tl.atomic_add(tickets + row, 1, sem="acq_rel", scope="gpu")
    end = out + (row + 1) * out_width
    to_firsts, judges = numbers_of(firsts)[0], numbers_of(judged[0])[0] != 0
    if ticket == tiles - 1:
        tl.debug_barrier()
        tl.store(tickets + row, 0)  # ready for the next launch or graph replay
        count, largest = merge_logits(of_logits, logit_tiles, end - out_width)
        first = tl.zeros((), tl.int64)
        if ((to_firsts != 0) | judges) & (count > 0):
            first = first_choice(logits, vocabulary, of_logits, logit_tiles, largest)
        if to_firsts != 0:
            tl.store(to_firsts.to(tl.pointer_type(tl.int64)) + row, first)
        if judges & (tail > 0):
            write_tail(end, row, logits, vocabulary, tokens, judged, first, largest)
        merge_states(spaces, of_states, end - out_width + 5)
        if tail == _TAIL_WITH_TOP:  # last, since it needs the most registers
            mean = nan()
            if count > 0:
                mean = top_mean(logits, vocabulary, of_logits, logit_tiles, of_top, most_tiles)
            tl.store(end - 3, mean)
    elif (ticket == 0) & (tail > 0) & ~judges:  # beside the merge, which need not wait
        tl.store(end - 1, 0.0)
        write_tail(end, row, logits, vocabulary, tokens, judged, tl.zeros((), tl.int64), nan())


@triton.jit(
    do_not_specialize=["vocabulary", "stride", "out_width"],
    do_not_specialize_on_alignment=["logits", "out"],
)
def tail_kernel(
    logits: tl.tensor,
    out: tl.tensor,
    tokens: tl.tuple,
    firsts: tl.tuple,
    judged: tl.tuple,
    vocabulary: tl.int64,
    stride: tl.int64,
    out_width: tl.int32,
) -> None:
    """For `only_tail`. Each program takes a row."""
    row = tl.program_id(0).to(tl.int64)
    out += row * out_width
    first, largest = load_index(firsts, row, tl.zeros((), tl.int64)), tl.load(out + _LOGIT_MAX)
    logits += row * stride
    write_tail(out + out_width, row, logits, vocabulary, tokens, judged, first, largest)


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET was set on import, so that the kernel takes CPU tensors."""
    return not isinstance(readout_kernel, triton.JITFunction)


def _tiling(inputs: "Inputs") -> tuple[int, int, int, int]:
    """A row's tiles of logits, all its tiles, where its scratch for the top begins, and the end."""
    logits, bases, tail = inputs.logits, inputs.bases, inputs.tail
    tiles = logit_tiles = -(-logits.shape[1] // LOGITS_PER_TILE.value)
    top_at = PARTIALS.value * logit_tiles
    for basis in bases:
        width, directions = basis.shape
        its_tiles = -(-width // STATE_PER_TILE.value)
        tiles, top_at = tiles + its_tiles, top_at + (1 + directions) * its_tiles
    for_top = partials_for_top(logit_tiles) if tail == _TAIL_WITH_TOP.value else 0
    return logit_tiles, tiles, top_at, top_at + for_top


def partials_per_row(inputs: "Inputs") -> int:
    return _tiling(inputs)[-1]


def launch(
    inputs: "Inputs", values: torch.Tensor, tickets: torch.Tensor, partials: torch.Tensor
) -> None:
    """Queues the kernel on the current device and stream. `tickets` [B] must be zero."""
    logits, states, tail = inputs.logits, inputs.states, inputs.tail
    (batch, vocabulary), (logit_tiles, *tiling) = logits.shape, _tiling(inputs)
    tokens, firsts, judged = _words_of_the_tail(inputs)
    spaces = tuple(map(space_words, states, inputs.bases))
    words = tokens, index_words(inputs.places), firsts, judged, spaces
    sizes = vocabulary, logits.stride(0), states[0].shape[0], values.shape[1], tail, *tiling
    # Only the top of a vocabulary above 524,288 needs a binary of its own.
    most_tiles = max(
        256, 1 << (logit_tiles - 1).bit_length() if tail == _TAIL_WITH_TOP.value else 0
    )
    arguments = logits, values, tickets, partials, *words, *sizes, most_tiles
    readout_kernel[(batch * tiling[0],)](*arguments, **_OPTIONS)


def launch_tail(inputs: "Inputs", values: torch.Tensor) -> None:
    """As `launch`, for `only_tail`."""
    logits, (batch, vocabulary) = inputs.logits, inputs.logits.shape
    sizes = vocabulary, logits.stride(0), values.shape[1]
    tail_kernel[(batch,)](logits, values, *_words_of_the_tail(inputs), *sizes, num_warps=1)


def _words_of_the_tail(inputs: "Inputs") -> tuple[object, object, object]:
    """Those of the tokens, of the first choices, and of what is judged."""
    if is_interpreted() and not inputs.logits.is_cpu:  # it would follow a GPU's addresses here
        raise ValueError(
            f"With TRITON_INTERPRET set, it cannot read {inputs.logits.device}. Unset it."
        )
    bits, scores = inputs.stage or (0, None)
    judged = row_words(scores), row_words(inputs.temperatures), words_of(bits)
    return index_words(inputs.tokens), index_words(inputs.first_choices), judged
