"""`fused_readout`: its reference in plain PyTorch, the choice of a back end, and the op itself."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import logging
import math
from collections.abc import Callable

import torch

from . import kernels
from .arguments import (
    ALIGNMENT,
    DTYPE_CODES,
    MAX_SPACES,
    TOP_LOGITS,
    Inputs,
    Readout,
    check_inputs,
    check_out,
    plain_basis,
    plain_inputs,
)
from .kernels import native, readout_if_plain


def reference_readout(inputs: Inputs, out: Readout) -> None:
    """Fills each row of `out`."""
    logits, states, bases, tail, tokens, places = inputs
    with torch.inference_mode():  # which may write to a result made in either mode
        x = logits.float()
        if places is not None:
            states = [_at(state, 0, places[:, None].expand(-1, state.shape[1])) for state in states]
        # Not a matrix product, which autocast or TF32 would round.
        alignments = [
            (_unit(state.float())[:, :, None] * basis).sum(1)
            for state, basis in zip(states, bases, strict=True)
        ]
        columns = [_of_logits(x), strengths(alignments[0]).norm(dim=1, keepdim=True), *alignments]
        zero = torch.zeros_like(x[:, :1])
        if tail == 3:
            is_sound = columns[0][:, :1].isfinite()  # the entropy shows a NaN or +inf logit
            columns.append(torch.where(is_sound, _top_mean(x), math.nan))
        if tail:
            columns += [zero + math.nan if tokens is None else _at(x, 1, tokens[:, None]), zero]
        out.values.copy_(torch.cat(columns, dim=1))


def strengths(alignment: torch.Tensor) -> torch.Tensor:
    """softplus(sqrt(K) * unit(a)) for [..., K]. The cone is its length."""
    return torch.nn.functional.softplus(math.sqrt(alignment.shape[-1]) * _unit(alignment))


def _of_logits(x: torch.Tensor) -> torch.Tensor:
    counts = x != -math.inf
    top = x.amax(1)
    shifted = torch.where(counts, x - top[:, None], -math.inf)
    weights = shifted.exp()
    mass = weights.sum(1)
    entropy = mass.log() - torch.where(weights > 0, weights * shifted, 0).sum(1) / mass
    total = torch.where(counts, x, 0).sum(1)
    columns = torch.stack([entropy, top + mass.log(), top, total, counts.sum(1).float()], dim=1)
    return torch.where((x < math.inf).all(1, keepdim=True), columns, math.nan)


def _top_mean(x: torch.Tensor) -> torch.Tensor:
    top = x.topk(min(TOP_LOGITS, x.shape[1]), sorted=False).values
    counts = top != -math.inf
    return (torch.where(counts, top, 0) / counts.sum(1, keepdim=True)).sum(1, keepdim=True)


def _at(values: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    inside = index.long().clamp(0, values.shape[dim] - 1)
    return torch.where(inside == index, values.gather(dim, inside), math.nan)


def _unit(x: torch.Tensor) -> torch.Tensor:
    largest = x.abs().amax(-1, keepdim=True)
    x = x / torch.where(largest == 0, 1, largest)  # so that the squares cannot overflow
    return x / x.square().sum(-1, keepdim=True).sqrt().clamp(min=1)


Kernel = Callable[[Inputs, Readout], None]
KERNELS: dict[str, Kernel] = {
    "cpu": kernels.cpu_readout,
    "cuda": kernels.cuda_readout,
    "triton": kernels.triton_readout,
    "torch": reference_readout,
}
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

_log = logging.getLogger("ulens_fast")
_resolved: dict[tuple[str, torch.device], str] = {}
resolved_to_cpu: set[str] = set()  # the names that are known to give "cpu" on the CPU
_faults: dict[tuple[str, torch.device], str | None] = {}


def resolve_backend(backend: str, device: torch.device) -> str:
    """The back end that serves `device`. One asked for by name raises if it cannot."""
    if (known := _resolved.get((backend, device))) is not None:
        return known
    if backend == "auto":
        candidates = _PREFERRED.get(device.type, ())
        chosen = next((name for name in candidates if not _obstacle(name, device)), "torch")
        if candidates and not kernels.HAS_EXTENSION:
            _say_the_extension_is_missing()
    elif backend not in KERNELS:
        raise ValueError(f"backend must be 'auto' or one of {tuple(KERNELS)}, not {backend!r}.")
    elif obstacle := _obstacle(backend, device):
        raise RuntimeError(f"The {backend!r} back end is not available: {obstacle}.")
    else:
        chosen = backend
    if not kernels.is_capturing(device):  # where it could not be checked
        _resolved[backend, device] = chosen
        if chosen == "cpu":
            resolved_to_cpu.add(backend)
    return chosen


@functools.cache  # so that it is said once
def _say_the_extension_is_missing() -> None:
    _log.warning(
        "ulens_fast was installed without its C++ extension, so PyTorch or Triton reads each step. "
        "The scores are the same up to rounding, but the lens takes longer, most of all on a CPU "
        "and in a server. To get the extension, install GCC or Clang and Python's headers (on "
        "Windows, within WSL), and then install ulens_fast again."
    )


def _obstacle(name: str, device: torch.device) -> str | None:
    if name == "torch":
        return None
    if missing := _missing(name, device):
        return missing
    if (name, device) not in _faults and not kernels.is_capturing(device):
        _faults[name, device] = fault = _self_check(KERNELS[name], device)
        if fault:
            _log.warning("The %r back end will not be used on %s: %s.", name, device, fault)
    return _faults.get((name, device))


def _missing(name: str, device: torch.device) -> str | None:
    if name in ("cpu", "cuda") and not kernels.HAS_EXTENSION:
        return "ulens_fast was installed without its C++ extension"
    if name == "cuda" and not native.has_cuda:
        return "ulens_fast was built without nvcc"
    if name == "cuda" and torch.version.hip:
        return "it needs an NVIDIA GPU"
    needed = "cpu" if name == "cpu" else "cuda"
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        from ..triton_kernels.readout import is_interpreted

        if is_interpreted() and device.type == "cpu":
            return None
    return None if device.type == needed else f"it reads {needed} tensors, not {device.type} ones"


def _self_check(kernel: Kernel, device: torch.device) -> str | None:
    """Several tiles, an unaligned row, a masked span and a peak, alone and as a whole step."""
    # Arithmetic instead of random numbers, to leave the caller's random state alone.
    wave = torch.arange(2 * 6151, dtype=torch.float32, device="cpu").square().sin()
    logits = (4 * wave).view(2, -1)
    logits[0, 2000:4200], logits[1, 5000] = -math.inf, 12
    states, basis = wave[:1200].view(2, 2, 300), wave[1200:2400].view(300, 4) / 12
    indices = torch.tensor([[7, 5000], [1, 0]], device="cpu")

    def read(function: Kernel, where: torch.device, dtype: torch.dtype, tail: int) -> torch.Tensor:
        spaces = list(states[: 2 if tail else 1].to(where, dtype))
        given = logits.to(where, dtype), spaces, [basis.to(where)] * len(spaces)
        values = wave.new_empty(2, ALIGNMENT + 4 * len(spaces) + tail, device=where)
        function(Inputs(*given, tail, *indices[:tail].to(where)), Readout(values, False))
        return values.cpu()

    try:
        for dtype, tail in itertools.product(DTYPE_CODES, (0, 3)):
            expected = read(reference_readout, wave.device, dtype, tail)
            if not torch.allclose(read(kernel, device, dtype, tail), expected, 1e-4, 1e-3):
                return f"it disagrees with the reference in {dtype}"
    except Exception as error:  # compilers and drivers raise many kinds
        return f"its check raised {type(error).__name__}: {error}"
    return None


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
        states, bases = [state.detach() for state in states], [basis.detach() for basis in bases]
        values = readout_op(logits.detach(), states, bases, *rest, backend)
    elif len(inputs.bases) > MAX_SPACES:
        values = _in_turns(inputs, backend)
    else:
        kernel = KERNELS[resolve_backend(backend, inputs.logits.device)]
        if out is None:
            out = Readout(_new_values(inputs))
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
    rows, further = _unshared(first, backend), _unshared(rest, backend)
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
    return read_step(inputs, backend, Readout(_new_values(inputs), owns_scratch=False)).values


def _new_values(inputs: Inputs) -> torch.Tensor:
    width = ALIGNMENT + sum(basis.shape[1] for basis in inputs.bases) + inputs.tail
    return inputs.bases[0].new_empty(inputs.logits.shape[0], width)


readout_op.register_fake(lambda *arguments: _new_values(Inputs(*arguments[:-1])))
