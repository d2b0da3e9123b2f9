"""Holding a model's gradient against finite differences, before a fit relies on it.

A layer that runs under `no_grad`, rounds its input or has a wrong backward raises no error: the
residual stream carries a gradient around it, and the fit comes out wrong. One difference across
all the blocks would lose such a layer in bfloat16's rounding, so each module is checked alone, on
the input that it gets in a real forward pass.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import nn

from ..models.anatomy import Anatomy
from ..models.passes import WrongGradientError, first_input, hooked, up_to

CHECKED_TOKENS = 24
# A module's gradient and its finite difference may differ by this share of the larger. Sound
# modules come within 0.05 in bfloat16, and a backward that is off by a quarter gives over 0.2.
TOLERANCE = 0.1
# As shares of a token's length, the likeliest to serve first. Rounding spoils a short step and
# curvature a long one, and which is worse depends on the module and its dtype.
_STEPS = (2**-5, 2**-3, 2**-7, 2**-1, 2**-10)
# The input may sit on a bend too sharp for any step that bfloat16 can take. A wrong gradient is
# wrong everywhere, so a module that fails is tried again at these distances from its input.
_SHIFTS = (0.0, 0.25, 0.5)

_stance_lock = threading.Lock()  # the compiler's stance is one setting for all threads


def require_true_gradient(anatomy: Anatomy, block: int, prompt: list[int]) -> None:
    """Raises unless every module above `block` has the gradient that its outputs imply.

    Call it under `backward_passes`, which adds the remedy to the error.
    """
    # Compiled blocks would be compiled again for each kind of call here, until torch gave up.
    with _stance_lock, torch.compiler.set_stance("force_eager"):
        for call in _record_calls(anatomy, block, prompt[:CHECKED_TOKENS]):
            if (error := _gradient_error(call)) > TOLERANCE:
                raise WrongGradientError(call.name, call.module, error)
            if call.is_block and (cut := _branch_cut_off(call)):
                raise WrongGradientError(f"{call.name}.{cut}", call.module.get_submodule(cut), 1.0)


@dataclass(frozen=True)
class _Call:
    """One call of a module, to be repeated with its first input changed."""

    name: str
    module: nn.Module
    given: torch.Tensor
    args: tuple[object, ...]
    kwargs: dict[str, object]
    is_block: bool

    def __call__(self, x: torch.Tensor) -> torch.Tensor | None:
        """The first output as float32 rows, or None if it is not made of real numbers."""
        args, kwargs = _copied(self.args, self.kwargs)
        if args:
            output = _first(self.module(x.clone(), *args[1:], **kwargs))
        else:
            output = _first(self.module(**{**kwargs, "hidden_states": x.clone()}))
        if not _is_real(output):
            return None
        # The residual stream's own gradient is always right, and would drown the block's.
        return _rows(output) - _rows(x).to(output.device) if self.is_block else _rows(output)


def _record_calls(anatomy: Anatomy, block: int, prompt: list[int]) -> list[_Call]:
    """The first call of each module above `block`, every module before the one that holds it."""
    blocks = list(anatomy.blocks[block + 1 :])
    if not blocks:
        return []
    # With sharded weights a process sees only its share of what happens inside a block.
    modules = (
        blocks if anatomy.is_sharded else [part for whole in blocks for part in whole.modules()]
    )
    names = {module: name for name, module in anatomy.model.named_modules()}
    calls: dict[nn.Module, _Call] = {}

    def record(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if module not in calls and _is_real(given := first_input(args, kwargs)):
            inputs = _copied(args, kwargs)
            calls[module] = _Call(names[module], module, given.clone(), *inputs, module in blocks)

    with hooked(modules, record, before=True):
        up_to(anatomy, blocks[-1], {})(input_ids=torch.tensor([prompt], device=anatomy.device))
    return list(reversed(calls.values()))


def _gradient_error(call: _Call) -> float:
    """The share by which the gradient is off: about 0 if it is true, and 1 if it is missing."""
    generator = torch.Generator().manual_seed(0)  # the caller's random state is left alone
    errors = []
    for shift in _SHIFTS:
        x = _moved(call.given, _noise(call.given, generator), shift)
        errors.append(_error_at(call, x.requires_grad_(), generator))
        if errors[-1] <= TOLERANCE:
            break
    return min(errors)


def _error_at(call: _Call, x: torch.Tensor, generator: torch.Generator) -> float:
    with torch.enable_grad():
        y = call(x)
    if y is None:
        return 0.0

    def pull(v: torch.Tensor) -> torch.Tensor:
        """v^T J, by autograd."""
        if not y.requires_grad:
            return torch.zeros_like(_rows(x))
        [pulled] = torch.autograd.grad(y, x, v, retain_graph=True, materialize_grads=True)
        return _rows(pulled)

    anywhere, v = _noise(x, generator), _noise(y, generator)
    claimed = pull(v)
    if not claimed.any() and not call.is_block:
        # No tolerance is due to a gradient of zero, unless the output really is a constant.
        moved = call(_moved(x, anywhere, 1.0))
        return float(moved is not None and (moved - y).abs().sum() > 0)
    # A random step finds what the gradient leaves out. A step along it finds what it makes up.
    probes = [(anywhere, None), (claimed, v)]
    return max(_judge(_trials(call, x, y, pull, *probe)) for probe in probes)


def _trials(
    call: _Call,
    x: torch.Tensor,
    y: torch.Tensor,
    pull: Callable[[torch.Tensor], torch.Tensor],
    direction: torch.Tensor,
    v: torch.Tensor | None,
) -> Iterator[tuple[float, float]]:
    """For each step along `direction`, the error in v^T J and the roughness of the module there.

    `v` defaults to the change in the output. Roughness is the share of that change, squared, that
    may be a bend or rounding: near 0 where the module is smooth, and 1 or more for a jump.
    """
    rounded = y + _rows(x).to(y.device) if call.is_block else y
    rounding = rounded * torch.finfo(x.dtype).eps / 2
    for step in _STEPS:
        ahead, behind = _moved(x, direction, step), _moved(x, direction, -step)
        y_ahead, y_behind = call(ahead), call(behind)
        if y_ahead is None or y_behind is None or not y_ahead.shape == y_behind.shape == y.shape:
            continue
        change, bend = y_ahead - y_behind, y_ahead + y_behind - 2 * y
        roughness = (bend.square() + rounding.square()).sum(1) / change.square().sum(1)
        # A token that the step sent to another expert has jumped, so only the smoothest count.
        kept = roughness.nan_to_num(math.inf).argsort()[: math.ceil(len(y) / 4)]
        seed = torch.zeros_like(y)
        seed[kept] = (_unit(change) if v is None else v)[kept]
        measured = float((seed[kept] * change[kept]).sum())
        predicted = float((pull(seed) * (_rows(ahead) - _rows(behind))).sum())
        if measured and math.isfinite(measured + predicted):  # the fit itself reports overflow
            error = abs(predicted - measured) / max(abs(predicted), abs(measured))
            yield error, float(roughness[kept].nan_to_num(math.inf).mean())


def _judge(trials: Iterator[tuple[float, float]]) -> float:
    """The error of the first clear pass, or else what roughness leaves of the smoothest trial's."""
    failed = []
    for error, roughness in trials:
        if error + roughness <= TOLERANCE:  # a rough trial can agree by chance
            return error
        failed.append((roughness, error))
    roughness, error = min(failed, default=(0.0, 0.0))
    return max(0.0, error - roughness)


def _branch_cut_off(block: _Call) -> str | None:
    """The name of a child that the block's own code leaves out of the graph, if there is one.

    Such a child is sound alone, and may be too small a share of the block to show there.
    """
    names = {child: name for name, child in block.module.named_children()}

    def run(x: torch.Tensor) -> tuple[torch.Tensor | None, dict[str, torch.Tensor]]:
        """The block's output, and that of each child which gives something like a state."""
        outputs: dict[str, object] = {}

        def keep(child: nn.Module, _args: object, output: object) -> None:
            outputs[names[child]] = _first(output)

        with hooked(names, keep), torch.enable_grad():
            y = block(x)
        return y, {n: one for n, one in outputs.items() if _is_real(one) and one.shape == x.shape}

    x = block.given.clone().requires_grad_()
    y, branches = run(x)
    for name, output in branches.items():
        if y is not None and not (_joined(x, output) and _joined(output, y)):
            # A child that does not read the state, such as an embedding, needs no gradient.
            _, others = run(x.roll(1, dims=-1))
            if (others.get(name, output) - output).abs().sum() > 0:
                return name
    return None


def _joined(earlier: torch.Tensor, later: torch.Tensor) -> bool:
    if not (earlier.requires_grad and later.requires_grad):
        return False
    seed = torch.ones_like(later)
    [pulled] = torch.autograd.grad(later, earlier, seed, retain_graph=True, allow_unused=True)
    return pulled is not None


def _first(output: object) -> object:
    return output[0] if isinstance(output, (tuple, list)) and output else output


def _copied(
    args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """A module may write to its inputs in place."""

    def copy(value: object) -> object:
        return value.clone() if isinstance(value, torch.Tensor) else value

    return tuple(map(copy, args)), {name: copy(value) for name, value in kwargs.items()}


def _is_real(value: object) -> TypeGuard[torch.Tensor]:
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_floating_point() and value.ndim > 0 and value.numel() > 0


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float().reshape(-1, tensor.shape[-1])


def _unit(rows: torch.Tensor) -> torch.Tensor:
    return nn.functional.normalize(rows, eps=1e-30)


def _noise(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """A random unit vector for each row of `like`."""
    return _unit(torch.randn(_rows(like).shape, generator=generator)).to(like.device)


def _moved(x: torch.Tensor, direction: torch.Tensor, share: float) -> torch.Tensor:
    """`x` with each row moved along that row of `direction`, by this share of its length."""
    rows = _rows(x)
    moved = rows + share * rows.norm(dim=1, keepdim=True) * _unit(direction)
    return moved.to(x.dtype).view(x.shape)
