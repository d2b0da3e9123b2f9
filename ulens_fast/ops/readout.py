"""`fused_readout`, the step that every engine reads, and the op that `torch.compile` holds."""

from __future__ import annotations

import torch

from .arguments import (
    ALIGNMENT,
    MAX_SPACES,
    Inputs,
    Readout,
    at_last_position,
    check_inputs,
    check_out,
    is_plain_matrix,
    plain_basis,
    plain_inputs,
)
from .backends import KERNELS, resolve_backend
from .kernels import native, native_readout
from .reference import finish_rows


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
    if not compiling and (result := _read_as_given(logits, hidden, basis, backend, out)):
        return result
    check_inputs(logits, hidden, basis)
    if out is not None:
        check_out(out, logits, basis)
    if compiling:
        return read_step(Inputs(logits, [hidden], [basis.float()]), backend, out)
    inputs = Inputs(logits, [hidden], [plain_basis(basis)])
    return _read_untrusted(inputs, backend, out or Readout(_new_values(inputs)))


def _read_as_given(
    logits: torch.Tensor, hidden: torch.Tensor, basis: torch.Tensor, backend: str, out: object
) -> Readout | None:
    """The whole call, if the native entry takes it. Its checks cost far less than Python's."""
    if not (is_plain_matrix(logits) and is_plain_matrix(hidden) and is_plain_matrix(basis)):
        return None
    if KERNELS[resolve_backend(backend, logits.device, logits.dtype)] is not native_readout:
        return None
    if out is None:
        out = Readout(basis.new_empty(logits.shape[0], ALIGNMENT + basis.shape[1]))
    elif not (isinstance(out, Readout) and is_plain_matrix(out.values)):
        return None
    fault = native.read(Inputs(logits, (hidden,), (basis,)), out, torch.get_num_threads())
    return None if fault else out


def _read_untrusted(inputs: Inputs, backend: str, out: Readout) -> Readout:
    """As `read_step`, for tensors that may be lazily negated, or views of freed memory."""
    if len(inputs.logits):
        inputs = plain_inputs(inputs, out.values)
    return read_step(inputs, backend, out)


def read_step(inputs: Inputs, backend: str, out: Readout | None = None) -> Readout:
    """Writes a step's rows with one launch for each `MAX_SPACES` spaces.

    The bases, the first choices and the width of `out` are trusted. The other tensors are brought
    to the logits' device.
    """
    logits, spaces = inputs.logits, len(inputs.bases)
    # The registered op costs more than the kernel, so it is used only where it is needed.
    if torch.compiler.is_compiling():
        values = _compiled(at_last_position(inputs), backend)
    elif spaces > MAX_SPACES:
        values = _in_turns(at_last_position(inputs), backend)
    else:
        kernel = KERNELS[resolve_backend(backend, logits.device, logits.dtype, spaces or 1)]
        if out is None:
            out = Readout(_new_values(inputs))
        if logits.shape[0]:
            kernel(inputs, out)
        return out
    if out is None:
        return Readout(values)
    out.values.copy_(values)
    return out


def _compiled(inputs: Inputs, backend: str) -> torch.Tensor:
    """The op writes to nothing but its result, and the compiler fuses whatever else is asked."""
    states = [state.detach() for state in inputs.states]
    bases = [basis.detach() for basis in inputs.bases]
    step = inputs.tail, inputs.tokens, inputs.places
    values: torch.Tensor = readout_op(inputs.logits.detach(), states, bases, *step, backend)
    if inputs.stage is not None or inputs.first_choices is not None:
        finish_rows(inputs, values)
    return values


def _in_turns(inputs: Inputs, backend: str) -> torch.Tensor:
    logits, states, bases = inputs.logits, inputs.states, inputs.bases
    first = inputs._replace(states=states[:MAX_SPACES], bases=bases[:MAX_SPACES])
    rest = Inputs(logits[:, :1], states[MAX_SPACES:], bases[MAX_SPACES:], places=inputs.places)
    rows, further = _unshared(first, backend), _unshared(rest, backend)
    end = rows.shape[1] - inputs.tail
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
    return _read_untrusted(inputs, backend, Readout(_new_values(inputs), owns_scratch=False)).values


def _new_values(inputs: Inputs) -> torch.Tensor:
    width = ALIGNMENT + sum(basis.shape[1] for basis in inputs.bases) + inputs.tail
    return inputs.bases[0].new_empty(inputs.logits.shape[0], width)


readout_op.register_fake(lambda *arguments: _new_values(Inputs(*arguments[:-1])))
