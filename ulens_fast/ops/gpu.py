"""The "cuda" and "triton" back ends, and the scratch memory that they merge rows through."""

from __future__ import annotations

import functools
import threading

import torch

from .native import native, words_of
from .result import Inputs, Readout

_TICKETS_PER_SLAB = 2**16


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
