"""`fused_readout`, and `read_step`, which is the same call with all that a step needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .backends import KERNELS, resolve_backend, resolved_to_cpu
from .checks import check_inputs, check_out, plain_basis, plain_inputs
from .cpu import readout_if_plain
from .result import ALIGNMENT, MAX_SPACES, Inputs, Readout


def fused_readout(
    logits: torch.Tensor,
    hidden: torch.Tensor,
    basis: torch.Tensor,
    *,
    backend: str = "auto",
    out: Readout | None = None,
) -> Readout:
    """Reads entropy from `logits` [B, V] and the cone from `hidden` [B, D] and `basis` [D, K].

    A logit of -inf contributes nothing. NaN or +inf makes that row's logit readings NaN, and a NaN
    or infinite state its cone and alignment. A row of nothing but -inf has NaN entropy. The tensors
    are on one device, with any strides. No gradient is recorded, and it works inside
    `torch.compile(fullgraph=True)`.

    Args:
        logits: [B, V], raw, in float32, bfloat16 or float16.
        hidden: [B, D], the states that produced them.
        basis: [D, K], with K from 1 to 32.
        backend: "auto", "cpu", "cuda", "triton" or "torch".
        out: An earlier result of the same shape, to be overwritten. It owns its scratch memory, so
            use each on one stream at a time, and keep it as long as a CUDA graph that captured it.

    Returns:
        Float32 `entropy`, `logsumexp`, `logit_max` and `cone` [B]; `logit_sum` and `logit_count`
        [B], over the logits that are not -inf; and `alignment` [B, K]. With K = 1 the cone takes
        two values only, so read the signed alignment.

    Example:
        readout = fused_readout(logits, hidden, space.basis)
        doubt = readout.cone * readout.entropy
    """
    compiling = torch.compiler.is_compiling()
    if not compiling and backend in resolved_to_cpu:
        result = readout_if_plain(logits, hidden, basis, out)
        if result is not None:
            return result
    check_inputs(logits, hidden, basis)
    if out is not None:
        check_out(out, logits, basis)
    basis = basis.float() if compiling else plain_basis(basis)
    return read_step(Inputs(logits, [hidden], [basis]), backend, out)


def read_step(inputs: Inputs, backend: str, out: Readout | None = None) -> Readout:
    """Writes a step's rows with one launch for each `MAX_SPACES` spaces.

    The bases, and the width of `out`, are trusted. The other tensors may have any strides, and are
    brought to the logits' device.
    """
    # The registered op costs more than the kernel, so it is used only where it is needed.
    if torch.compiler.is_compiling():
        logits, states, bases, *rest = inputs
        detached = ([tensor.detach() for tensor in group] for group in (states, bases))
        values = readout_op(logits.detach(), *detached, *rest, backend)
    elif len(inputs.bases) > MAX_SPACES:
        values = _in_turns(inputs, backend)
    else:
        kernel = KERNELS[resolve_backend(backend, inputs.logits.device)]
        if out is None:
            out = Readout(_new_values(*inputs))
        if inputs.logits.shape[0]:
            kernel(plain_inputs(inputs, out.values), out)
        return out
    if out is None:
        return Readout(values)
    out.values.copy_(values)
    return out


def _in_turns(inputs: Inputs, backend: str) -> torch.Tensor:
    logits, states, bases, tail, _, places = inputs
    first = inputs._replace(states=states[:MAX_SPACES], bases=bases[:MAX_SPACES])
    rest = Inputs(logits[:, :1], states[MAX_SPACES:], bases[MAX_SPACES:], places=places)
    rows, further = (_unshared(part, backend) for part in (first, rest))
    end = rows.shape[1] - tail
    return torch.cat([rows[:, :end], further[:, ALIGNMENT:], rows[:, end:]], 1)


@torch.library.custom_op("ulens_fast::fused_readout", mutates_args=())
def readout_op(
    logits: torch.Tensor,
    states: list[torch.Tensor],
    bases: list[torch.Tensor],
    tail: int,
    tokens: torch.Tensor | None,
    places: torch.Tensor | None,
    backend: str,
) -> torch.Tensor:
    """`read_step` as an op that `torch.compile` can hold. It returns `Readout.values`."""
    # Anyone can call it by name, so here nothing is trusted.
    for state, basis in zip(states, bases, strict=True):
        check_inputs(logits[:0].float(), state[:0].to(logits.device, torch.float32), basis)
    if tail not in (0, 2, 3):
        raise ValueError(f"tail must be 0, 2 or 3, not {tail}.")
    bases = list(map(plain_basis, bases))  # the compiler may have chosen other strides
    return _unshared(Inputs(logits, states, bases, tail, tokens, places), backend)


def _unshared(inputs: Inputs, backend: str) -> torch.Tensor:
    """Inductor's CUDA graphs allow no memory to outlive an op except its result."""
    return read_step(inputs, backend, Readout(_new_values(*inputs), owns_scratch=False)).values


def _new_values(
    logits: torch.Tensor, states: Any, bases: Sequence[torch.Tensor], tail: int, *_: Any, **__: Any
) -> torch.Tensor:
    width = ALIGNMENT + sum(basis.shape[1] for basis in bases) + tail
    return bases[0].new_empty(logits.shape[0], width)


readout_op.register_fake(_new_values)
