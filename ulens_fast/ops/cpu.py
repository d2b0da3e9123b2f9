"""The "cpu" back end."""

from __future__ import annotations

import array
from collections.abc import Sequence

import torch

from .checks import check_addressable, check_out
from .native import DTYPE_CODES, PACK, native, words_of
from .result import ALIGNMENT, MAX_DIRECTIONS, Inputs, Readout

INSTRUCTION_SETS = tuple(native.cpu_instruction_sets())  # fastest first

# A burst of AVX-512 lowers an Intel core's clock for about a millisecond. On a short row, that
# costs the code that runs next some 100 us and saves 15. The choice rests on V alone, so that a
# row gives the same bits in any batch.
_SHORT_ROW = 65536
_FOR_SHORT_ROWS = int(INSTRUCTION_SETS[0] == "avx512" and native.cpu_is_intel)
_NO_INDICES = (0,) * 6


def _instruction_set(vocabulary: int) -> int:
    return _FOR_SHORT_ROWS if vocabulary < _SHORT_ROW else 0


def readout(inputs: Inputs, out: Readout, instruction_set: int | None = None) -> None:
    """Fills `out`. `instruction_set` indexes `INSTRUCTION_SETS`."""
    chosen = (
        _instruction_set(inputs.logits.shape[1]) if instruction_set is None else instruction_set
    )
    native.cpu_readout(words_of(inputs, out.values), chosen, torch.get_num_threads())


class DirectReader:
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
        """For `generate`'s steps of `batch` rows of `size` logits, and the states of `blocks`.

        The caller keeps the bases alive.
        """
        words = self._words(batch, 0, size, 0, [0] * len(blocks), 0)
        options = _instruction_set(size), torch.get_num_threads()
        return native.LastStepReader(torch.Tensor, words, tuple(blocks), *options)

    def _words(
        self, batch: int, logits: int, size: int, tokens: int, states: Sequence[int], out: int
    ) -> bytes:
        code = DTYPE_CODES[torch.float32]
        words = [batch, logits, code, size, size, tokens, 8, 1, 0, 0, 0, batch, out, *self._out]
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
        batch == states > 0 < vocabulary
        and width == height > 0 < directions <= MAX_DIRECTIONS
        and logits_step == hidden_step == 1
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
