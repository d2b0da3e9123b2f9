"""`fused_readout`."""

from __future__ import annotations

import torch

from .backends import KERNELS, resolve_backend, resolved_to_cpu
from .checks import check_addressable, check_inputs, check_out
from .cpu import readout_if_plain
from .result import ALIGNMENT, Inputs, Readout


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
    # The registered op costs more than the kernel, so it is used only where it is needed.
    if compiling:
        values = readout_op(logits.detach(), hidden.detach(), basis.detach(), backend)
        if out is None:
            return Readout(values)
        out.values.copy_(values)
        return out
    return _run(logits, hidden, basis, backend, out)


@torch.library.custom_op("ulens_fast::fused_readout", mutates_args=())
def readout_op(
    logits: torch.Tensor, hidden: torch.Tensor, basis: torch.Tensor, backend: str
) -> torch.Tensor:
    """`fused_readout` as an op that `torch.compile` can hold. It returns `Readout.values`."""
    check_inputs(logits, hidden, basis)
    # Inductor's CUDA graphs allow no memory to outlive the op except its result.
    out = Readout(_new_values(logits, hidden, basis, backend), owns_scratch=False)
    return _run(logits, hidden, basis, backend, out).values


def _new_values(
    logits: torch.Tensor, hidden: torch.Tensor, basis: torch.Tensor, backend: str
) -> torch.Tensor:
    return basis.new_empty(logits.shape[0], ALIGNMENT + basis.shape[1], dtype=torch.float32)


readout_op.register_fake(_new_values)


def _run(
    logits: torch.Tensor,
    hidden: torch.Tensor,
    basis: torch.Tensor,
    backend: str,
    out: Readout | None,
) -> Readout:
    kernel = KERNELS[resolve_backend(backend, logits.device)]
    if basis.dtype is not torch.float32 or not basis.is_contiguous() or basis.is_neg():
        basis = basis.detach().resolve_neg().float().contiguous()
    batch = logits.shape[0]
    if out is None:
        out = Readout(basis.new_empty(batch, ALIGNMENT + basis.shape[1]))
    if batch:
        check_addressable(logits, hidden, basis, out.values)
        kernel(Inputs(_with_plain_rows(logits), [_with_plain_rows(hidden)], [basis]), out)
    return out


def _with_plain_rows(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.stride()[1] == 1 and not tensor.is_neg():
        return tensor
    return tensor.resolve_neg().contiguous()
