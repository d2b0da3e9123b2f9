"""What the kernels take and return, and the checks and copies that make a call fit them."""

from __future__ import annotations

import threading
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
_TICKETS_PER_SLAB = 2**16

Scratch = tuple[torch.Tensor, torch.Tensor]  # zeroed tickets [B], and partial sums [B, per_row]


class Stage(NamedTuple):
    """One part of a step's processing."""

    bits: int  # of its cause, from `bit_of`
    scores: torch.Tensor  # [B, V], as it left them


class Inputs(NamedTuple):
    """The arguments of one call, with any strides. csrc/entry.h reads them by these names.

    Attributes:
        logits: [B, V], or [B, T, V] of which the last position counts. B and V are above 0.
        states: For each space, [B, D], or with `places` [N, D]. N is the same for all.
        bases: For each space, contiguous float32 [D, K] on the logits' device.
        tail: How many columns follow the alignments: 0, 2 or 3.
        tokens: The chosen ids [B], or [B, L] of which the last counts, as int32 or int64. Without
            one in range, its logit is NaN.
        places: Likewise, the row of the states that is behind each row of logits.
        first_choices: Contiguous int64 [B], which gets the lowest id of each largest logit. A row
            with a NaN or +inf gets 0.
        stage: The scores that the tokens were chosen from. Where they overrode the model, a row's
            last column gets the stage's bits.
        temperatures: [B, 1], if those scores were still to be divided by them.
        only_tail: The rows and `first_choices` are those of an earlier call, and there are no
            spaces. Only the tokens' logits are written, and with a `stage` the overrides.
    """

    logits: torch.Tensor
    states: Sequence[torch.Tensor]
    bases: Sequence[torch.Tensor]
    tail: int = 0
    tokens: torch.Tensor | None = None
    places: torch.Tensor | None = None
    first_choices: torch.Tensor | None = None
    stage: Stage | None = None
    temperatures: torch.Tensor | None = None
    only_tail: bool = False


class Readout:
    """The readings of B rows, all float32. Pass it back as `out=` to reuse its memory.

    Each is a view of `values` [B, 6 + K], so that a step is stored or copied in one piece.
    """

    def __init__(self, values: torch.Tensor, owns_scratch: bool = True) -> None:
        self.values = values
        self._kept: dict[tuple[int, int], Scratch] | None = {} if owns_scratch else None

    def scratch(self, per_row: int) -> Scratch:
        """What the GPU kernels merge through, which no other result uses."""
        batch, device = self.values.shape[0], self.values.device
        if self._kept is not None and (kept := self._kept.get((batch, per_row))):
            return kept
        partials = torch.empty(batch, per_row, dtype=torch.float64, device=device)
        if self._kept is None or is_capturing(device):
            # Not kept: a captured fill happens only when its graph replays.
            return torch.zeros(batch, dtype=torch.int32, device=device), partials
        # Nothing is ever dropped from here, since a captured graph may still point to it.
        self._kept[batch, per_row] = kept = _slabs.take(batch, device), partials
        return kept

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


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured on the device's current stream."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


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


def at_last_position(inputs: Inputs) -> Inputs:
    """With logits [B, V] and tokens [B]."""
    logits, tokens = inputs.logits, inputs.tokens
    return inputs._replace(
        logits=logits[:, -1] if logits.ndim == 3 else logits,
        tokens=tokens[:, -1] if tokens is not None and tokens.ndim == 2 else tokens,
    )


def plain_inputs(inputs: Inputs, values: torch.Tensor) -> Inputs:
    """`inputs` on one device, with contiguous rows, once they fit each other and `values`."""
    logits, states, bases, tail, tokens, places, *_ = inputs = at_last_position(inputs)
    device, (batch, vocabulary) = logits.device, logits.shape
    if values.shape[0] != batch or values.device != device:
        raise ValueError(f"There is no room for {batch} rows on {device}.")
    check_addressable(values)

    def rows_of(name: str, matrix: torch.Tensor, *shape: int) -> torch.Tensor:
        if matrix.shape != shape:
            raise ValueError(f"{name} must be {list(shape)}, not {list(matrix.shape)}.")
        return _plain_rows(matrix, device)

    rows = batch if places is None else states[0].shape[0]
    spaces = zip(states, bases, strict=True)
    stage, temperatures = inputs.stage, inputs.temperatures
    if stage is not None:
        stage = Stage(stage.bits, rows_of("A stage's scores", stage.scores, batch, vocabulary))
    if temperatures is not None:
        temperatures = rows_of("The temperatures", temperatures, batch, 1)
    return Inputs(
        logits=_plain_rows(logits, device),
        states=[rows_of("A state", state, rows, len(basis)) for state, basis in spaces],
        bases=bases,
        tail=tail,
        tokens=tokens if tokens is None else _plain_indices(tokens, batch, device),
        places=places if places is None else _plain_indices(places, batch, device),
        first_choices=inputs.first_choices,
        stage=stage,
        temperatures=temperatures,
        only_tail=inputs.only_tail,
    )


def plain_basis(basis: torch.Tensor) -> torch.Tensor:
    """As the kernels take it."""
    basis = _plain_tensor(basis)
    if basis.dtype is torch.float32 and basis.is_contiguous():
        return basis
    return basis.detach().float().contiguous()


def _plain_rows(matrix: torch.Tensor, device: torch.device) -> torch.Tensor:
    matrix = _plain_tensor(matrix)
    if matrix.dtype not in DTYPE_CODES:
        matrix = matrix.float()
    if matrix.device != device:
        matrix = matrix.to(device)
    return matrix if matrix.stride()[1] == 1 else matrix.contiguous()


def _plain_indices(vector: torch.Tensor, batch: int, device: torch.device) -> torch.Tensor:
    vector = _plain_tensor(vector)
    if vector.shape != (batch,) or vector.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"Expected {batch} integers, not {list(vector.shape)} of {vector.dtype}.")
    return vector if vector.device == device else vector.to(device, non_blocking=vector.is_cpu)


def _plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Of no subclass, and with its values as they stand in its memory."""
    check_addressable(tensor)
    if type(tensor) is not torch.Tensor:
        tensor = tensor.as_subclass(torch.Tensor)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def is_plain_matrix(given: object) -> bool:
    """Whether it has none of the faults that the native entry cannot see, or takes for a step."""
    return (
        type(given) is torch.Tensor
        and given.layout is torch.strided
        and given.ndim == 2
        and not given.is_neg()
        and given.data_ptr() > 4 * given.storage_offset()  # a freed view has only its offset
    )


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
