"""What the kernels take and return, and all that must hold before native code gets a pointer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..limits import MAX_DIRECTIONS

MAX_SPACES = 8  # in one call
TOP_LOGITS = 20
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

# Columns of `Readout.values`, in the order of `Column` in csrc/readout.h.
ENTROPY, LOGSUMEXP, LOGIT_MAX, LOGIT_SUM, LOGIT_COUNT, CONE, ALIGNMENT = range(7)
# A step's row has further spaces' alignments next, and ends with the last two of these, or all.
TOP_MEAN, TOKEN_LOGIT, OVERRIDES = -3, -2, -1

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class Inputs(NamedTuple):
    """The tensors of one call. A kernel gets them checked, on one device, with contiguous rows.

    Attributes:
        logits: [B, V], with B and V above 0.
        states: For each space, [B, D], or with `places` [N, D]. N is the same for all.
        bases: For each space, contiguous float32 [D, K].
        tail: How many columns follow the alignments: 0, 2 or 3.
        tokens: The chosen ids [B], as int32 or int64. Without one in range, its logit is NaN.
        places: Likewise, the row of the states that is behind each row of logits.
    """

    logits: torch.Tensor
    states: Sequence[torch.Tensor]
    bases: Sequence[torch.Tensor]
    tail: int = 0
    tokens: torch.Tensor | None = None
    places: torch.Tensor | None = None


class Readout:
    """The readings of B rows, all float32. Pass it back as `out=` to reuse its memory.

    Each is a view of `values` [B, 6 + K], so that a step is stored or copied in one piece.
    """

    def __init__(self, values: torch.Tensor, owns_scratch: bool = True) -> None:
        self.values = values
        # What the GPU kernels merge through, by (B, size of a row).
        self.scratch: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] | None
        self.scratch = {} if owns_scratch else None

    @property
    def entropy(self) -> torch.Tensor:
        """[B], in nats."""
        return self.values[:, ENTROPY]

    @property
    def logsumexp(self) -> torch.Tensor:
        """[B]."""
        return self.values[:, LOGSUMEXP]

    @property
    def logit_max(self) -> torch.Tensor:
        """[B]."""
        return self.values[:, LOGIT_MAX]

    @property
    def logit_sum(self) -> torch.Tensor:
        """[B], over the logits that are not -inf."""
        return self.values[:, LOGIT_SUM]

    @property
    def logit_count(self) -> torch.Tensor:
        """[B], how many logits are not -inf."""
        return self.values[:, LOGIT_COUNT]

    @property
    def cone(self) -> torch.Tensor:
        """[B]."""
        return self.values[:, CONE]

    @property
    def alignment(self) -> torch.Tensor:
        """[B, K]."""
        return self.values[:, ALIGNMENT:]

    def __repr__(self) -> str:
        return f"Readout(entropy={self.entropy}, cone={self.cone})"


def check_inputs(logits: torch.Tensor, hidden: torch.Tensor, basis: torch.Tensor) -> None:
    """Raises unless the three tensors are [B, V], [B, D] and [D, K] on one device."""
    _check_matrix("logits", logits, "[B, V]")
    _check_matrix("hidden", hidden, "[B, D]")
    _check_matrix("basis", basis, "[D, K]")
    batch, vocabulary = logits.shape
    states, width = hidden.shape
    height, directions = basis.shape
    if states != batch:
        raise ValueError(f"logits has {batch} rows but hidden has {states}; they must pair up.")
    if height != width:
        raise ValueError(
            f"hidden has width {width}, so basis must have shape [{width}, K], "
            f"not {list(basis.shape)}."
        )
    if not 1 <= directions <= MAX_DIRECTIONS:
        raise ValueError(f"basis must have from 1 to {MAX_DIRECTIONS} columns, not {directions}.")
    if vocabulary == 0 or width == 0:
        raise ValueError(f"Rows must not be empty, but V = {vocabulary} and D = {width}.")
    if not logits.device == hidden.device == basis.device:
        raise ValueError(
            f"logits, hidden and basis must be on one device, not on {logits.device}, "
            f"{hidden.device} and {basis.device}."
        )


def check_out(out: Readout, logits: torch.Tensor, basis: torch.Tensor) -> None:
    """Raises unless `out` has room for exactly this call's result."""
    if not isinstance(out, Readout):
        raise TypeError(
            f"out must be an earlier result of fused_readout, not {type(out).__name__}."
        )
    values, shape = out.values, (logits.shape[0], ALIGNMENT + basis.shape[1])
    if values.shape != shape or values.device != logits.device:
        raise ValueError(
            f"out holds {values.shape[0]} rows with K = {values.shape[-1] - ALIGNMENT} on "
            f"{values.device}, but this call has {shape[0]} rows with K = {basis.shape[1]} on "
            f"{logits.device}."
        )
    if values.dtype != torch.float32 or not values.is_contiguous():
        raise ValueError("out.values must be contiguous float32.")


def plain_inputs(inputs: Inputs, values: torch.Tensor) -> Inputs:
    """`inputs` as the kernels take them, once they are known to fit each other and `values`."""
    logits, states, bases, tail, tokens, places = inputs
    device, (batch, _) = logits.device, logits.shape
    rows = batch if places is None else states[0].shape[0]
    for state, basis in zip(states, bases, strict=True):
        if state.shape != (rows, basis.shape[0]):
            raise ValueError(f"A state must be {[rows, basis.shape[0]]}, not {list(state.shape)}.")
    if values.shape[0] != batch or values.device != device:
        raise ValueError(f"There is no room for {batch} rows on {device}.")
    check_addressable(values)
    return Inputs(
        _plain_rows(logits, device),
        [_plain_rows(state, device) for state in states],
        bases,
        tail,
        tokens if tokens is None else _plain_indices(tokens, batch, device),
        places if places is None else _plain_indices(places, batch, device),
    )


def plain_basis(basis: torch.Tensor) -> torch.Tensor:
    """As the kernels take it."""
    check_addressable(basis)
    if basis.dtype is torch.float32 and basis.is_contiguous() and not basis.is_neg():
        return basis
    return basis.detach().resolve_neg().float().contiguous()


def _plain_rows(matrix: torch.Tensor, device: torch.device) -> torch.Tensor:
    check_addressable(matrix)
    if matrix.dtype not in DTYPE_CODES:
        matrix = matrix.float()
    if matrix.device != device:
        matrix = matrix.to(device)
    if matrix.stride()[1] == 1 and not matrix.is_neg():
        return matrix
    return matrix.resolve_neg().contiguous()


def _plain_indices(vector: torch.Tensor, batch: int, device: torch.device) -> torch.Tensor:
    check_addressable(vector)
    if vector.shape != (batch,) or vector.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"Expected {batch} integers, not {list(vector.shape)} of {vector.dtype}.")
    return vector if vector.device == device else vector.to(device, non_blocking=vector.is_cpu)


def check_addressable(*tensors: torch.Tensor) -> None:
    """Refuses tensors whose `data_ptr` is not their data: sharded, fake and freed ones."""
    for tensor in tensors:
        plain = type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
        if not plain or tensor.data_ptr() in (0, tensor.storage_offset() * tensor.itemsize):
            raise TypeError(
                f"The kernels need tensors with memory of their own, not a "
                f"{type(tensor).__name__} on {tensor.device} without any; gather it first."
            )


def _check_matrix(name: str, tensor: torch.Tensor, shape: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be dense, not {tensor.layout}.")
    if tensor.ndim != 2:
        raise ValueError(f"{name} must have shape {shape}, not {list(tensor.shape)}.")
    if tensor.dtype not in DTYPE_CODES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}.")
