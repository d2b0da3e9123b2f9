"""The calls into the compiled kernels: the "cpu", "cuda" and "triton" back ends."""

from __future__ import annotations

import array
import ctypes
import functools
import importlib.util
import struct
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from ..limits import MAX_DIRECTIONS
from .arguments import (
    ALIGNMENT,
    DTYPE_CODES,
    MAX_SPACES,
    Inputs,
    Readout,
    check_addressable,
    check_out,
)

try:
    import ulens_fast._native as native
except ModuleNotFoundError as error:
    if importlib.util.find_spec("ulens_fast.triton_kernels") is None:  # which an install adds
        raise ImportError(
            f"The ulens_fast in {Path(__file__).parents[1]} has no compiled module. It is a source "
            "checkout, which hides any installed package: start Python in another folder, or "
            "build the module in place with `pip install -e .`."
        ) from error
    from . import no_extension as native  # type: ignore[no-redef]


def _share_threads() -> bool:
    """Puts the CPU kernel on torch's own OpenMP threads, and says whether that could be done.

    The extension links no OpenMP runtime, since a second one would compete with torch's.
    """
    if sys.platform != "linux":
        return False
    for library in (None, torch._C.__file__):  # the order in which torch's own calls are bound
        if start_team := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            native.use_threads(ctypes.cast(start_team, ctypes.c_void_p).value or 0)
            return True
    return False


INSTRUCTION_SETS = tuple(native.cpu_instruction_sets())  # fastest first
HAS_EXTENSION = bool(INSTRUCTION_SETS)
IS_THREADED = HAS_EXTENSION and _share_threads()

# By the number of spaces. Each takes the fields of `ReadoutArgs` in csrc/readout.h.
PACK = [struct.Struct(f"{16 + 6 * count}q").pack for count in range(MAX_SPACES + 1)]


def words_of(inputs: Inputs, values: torch.Tensor) -> bytes:
    """The `ReadoutArgs` that fill `values`."""
    logits, states, bases, tail, tokens, places = inputs
    words = [logits.shape[0], *_rows(logits), *_indices(tokens), *_indices(places)]
    words += states[0].shape[0], values.data_ptr(), values.shape[1], tail, len(bases)
    for state, basis in zip(states, bases, strict=True):
        words += *_rows(state), basis.data_ptr(), basis.shape[1]
    return PACK[len(bases)](*words)


def _rows(matrix: torch.Tensor) -> tuple[int, int, int, int]:
    return matrix.data_ptr(), DTYPE_CODES[matrix.dtype], matrix.shape[1], matrix.stride()[0]


def _indices(vector: torch.Tensor | None) -> tuple[int, int, int]:
    return (0, 0, 0) if vector is None else (vector.data_ptr(), vector.itemsize, vector.stride()[0])


# A burst of AVX-512 lowers an Intel core's clock for about a millisecond. On a short row, that
# costs the code that runs next some 100 us and saves 15. The choice rests on V alone, so that a
# row gives the same bits in any batch.
_SHORT_ROW = 65536
_FOR_SHORT_ROWS = int("avx512" in INSTRUCTION_SETS and native.cpu_is_intel)
_NO_INDICES = (0,) * 6
_TICKETS_PER_SLAB = 2**16


def _instruction_set(vocabulary: int) -> int:
    return _FOR_SHORT_ROWS if vocabulary < _SHORT_ROW else 0


def cpu_readout(inputs: Inputs, out: Readout, instruction_set: int | None = None) -> None:
    """Fills `out`. `instruction_set` indexes `INSTRUCTION_SETS`."""
    if instruction_set is None:
        instruction_set = _instruction_set(inputs.logits.shape[1])
    native.cpu_readout(words_of(inputs, out.values), instruction_set, torch.get_num_threads())


# Reads the last position of logits [B, T, V], the states by block, and the last of ids [B, L] into
# the rows at an address. It returns False, having done nothing, for tensors that need a copy.
LastSteps = Callable[[torch.Tensor, Mapping[int, torch.Tensor], torch.Tensor, int], bool]


class CpuStep:
    """`read_step` for up to `MAX_SPACES` spaces, writing to an address that it trusts.

    After a model's step the caches are cold, and there each view of a tensor, and each layer of
    checks, costs a good part of what the kernel does.
    """

    def __init__(self, bases: Sequence[torch.Tensor], tail: int) -> None:
        self._bases = bases  # kept for their addresses
        self._out = ALIGNMENT + sum(basis.shape[1] for basis in bases) + tail, tail, len(bases)
        self._spaces = [(len(basis), basis.data_ptr(), basis.shape[1]) for basis in bases]

    def read_row(self, logits: int, size: int, states: Sequence[int], token: int, out: int) -> None:
        """Takes the addresses of `size` logits, and of each space's state, all in float32."""
        chosen = array.array("q", [token])
        words = self._words(1, logits, size, chosen.buffer_info()[0], states, out)
        native.cpu_readout(words, _instruction_set(size), 1)

    def of_last_steps(self, batch: int, size: int, blocks: Sequence[int]) -> native.LastStepReader:
        """Makes a reader of steps with `batch` rows of `size` logits, and the states of `blocks`.

        The caller keeps the bases alive.
        """
        words = self._words(batch, 0, size, 0, [0] * len(blocks), 0)
        options = _instruction_set(size), torch.get_num_threads()
        return native.LastStepReader(torch.Tensor, words, tuple(blocks), *options)

    def _words(
        self, batch: int, logits: int, size: int, tokens: int, states: Sequence[int], out: int
    ) -> bytes:
        code = DTYPE_CODES[torch.float32]
        of_logits = logits, code, size, size  # its address, dtype, width and stride
        of_tokens = tokens, 8, 1  # its address, item size and stride
        words = [batch, *of_logits, *of_tokens, *_indices(None), batch, out, *self._out]
        for state, (width, basis, directions) in zip(states, self._spaces, strict=True):
            words += state, code, width, width, basis, directions
        return PACK[len(states)](*words)


def readout_if_plain(
    logits: torch.Tensor, hidden: torch.Tensor, basis: torch.Tensor, out: Readout | None
) -> Readout | None:
    """The whole call for valid CPU tensors that need no copy, or None for anything else.

    At batch 1 the general checks cost a quarter of the call. This asks each tensor for each fact
    once, and leaves it to them to say what is wrong.
    """
    if not type(logits) is type(hidden) is type(basis) is torch.Tensor:
        return None
    try:
        (batch, vocabulary), (logits_stride, logits_step) = logits.shape, logits.stride()
        (states, width), (hidden_stride, hidden_step) = hidden.shape, hidden.stride()
        height, directions = basis.shape
        of_logits = logits.data_ptr(), DTYPE_CODES[logits.dtype], vocabulary, logits_stride
        of_hidden = hidden.data_ptr(), DTYPE_CODES[hidden.dtype], width, hidden_stride
        of_basis = basis.data_ptr()
    except (ValueError, KeyError, RuntimeError):
        return None
    if not (
        batch == states and batch > 0 and vocabulary > 0
        and width == height and width > 0 and 0 < directions <= MAX_DIRECTIONS
        and logits_step == 1 and hidden_step == 1
        and logits.is_cpu and hidden.is_cpu and basis.is_cpu
        # Once its storage is freed, a view's address is only its offset.
        and of_logits[0] > 4 * logits.storage_offset()
        and of_hidden[0] > 4 * hidden.storage_offset()
        and of_basis > 4 * basis.storage_offset()
        and basis.dtype is torch.float32 and basis.is_contiguous()
        and not (logits.is_neg() or hidden.is_neg() or basis.is_neg())
    ):  # fmt: skip
        return None
    if out is None:
        out = Readout(basis.new_empty(batch, ALIGNMENT + directions))
    else:
        check_out(out, logits, basis)
        check_addressable(out.values)
    of_out = out.values.data_ptr(), ALIGNMENT + directions, 0, 1
    words = PACK[1](
        batch, *of_logits, *_NO_INDICES, batch, *of_out, *of_hidden, of_basis, directions
    )
    native.cpu_readout(words, _instruction_set(vocabulary), torch.get_num_threads())
    return out


def cuda_readout(inputs: Inputs, out: Readout) -> None:
    """Queues the CUDA kernel on the current stream, to fill `out`."""
    words, device = words_of(inputs, out.values), inputs.logits.device.index
    with torch.cuda.device(device):
        tickets, partials = _scratch(out, native.cuda_partials_per_row(words))
        stream = torch.cuda.current_stream(device).cuda_stream
        native.cuda_readout(
            words, tickets.data_ptr(), partials.data_ptr(), device, _multiprocessors(device), stream
        )


def triton_readout(inputs: Inputs, out: Readout) -> None:
    """As `cuda_readout`, with the Triton kernel."""
    from ..triton_kernels import readout as kernel

    with torch.cuda.device(inputs.logits.get_device()):  # -1, under the interpreter, does nothing
        kernel.launch(inputs, out.values, *_scratch(out, kernel.partials_per_row(inputs)))


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured on the device's current stream."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@functools.cache
def _multiprocessors(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _scratch(out: Readout, per_row: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Zeroed tickets [B] and room for partial sums [B, per_row], which no other result uses."""
    batch, device = out.values.shape[0], out.values.device
    if out.scratch is not None and (kept := out.scratch.get((batch, per_row))):
        return kept
    partials = torch.empty(batch, per_row, dtype=torch.float64, device=device)
    if out.scratch is None or is_capturing(device):
        # Not kept: a captured fill has not happened yet, and happens only when its graph replays.
        return torch.zeros(batch, dtype=torch.int32, device=device), partials
    # Nothing is ever dropped from here, since a captured graph may still point to it.
    out.scratch[batch, per_row] = kept = _slabs.take(batch, device), partials
    return kept


class _Slabs(threading.local):
    """Tickets zeroed in bulk, so that a call is one launch and not a fill and a launch."""

    def __init__(self) -> None:
        self._unused: dict[object, torch.Tensor] = {}

    def take(self, count: int, device: torch.device) -> torch.Tensor:
        # The fill is ordered before later work on its own stream only.
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else device
        slab = self._unused.get(stream)
        if slab is None or len(slab) < count:
            slab = torch.zeros(max(count, _TICKETS_PER_SLAB), dtype=torch.int32, device=device)
        self._unused[stream] = slab[count:]
        return slab[:count]


_slabs = _Slabs()
