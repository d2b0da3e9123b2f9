"""Running a model's own forward code with some of its modules swapped out.

The swap is made on shallow copies that share every weight. Unlike hooks, it cannot be seen by
another thread, cannot be left behind, and cannot be skipped by code compiled earlier.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn

from .anatomy import Anatomy, BlockOutput, UnsupportedModelError, finish_loading, without_dropout

Forward = Callable[..., Any]
# From a module's input and its output to the output to pass on.
Watcher = Callable[[torch.Tensor, BlockOutput], BlockOutput]

_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class WrongGradientError(Exception):
    """A module's gradient disagrees with its outputs. `backward_passes` makes a refusal of it."""

    def __init__(self, name: str, module: nn.Module, error: float) -> None:
        super().__init__(
            f"The gradient of {name} ({type(module).__name__}) is missing or wrong: it is "
            f"{error:.0%} off a finite difference, so a fit through it would be wrong. Quantized "
            "layers and kernels made for inference often have no true backward pass."
        )


class _StopForward(Exception):  # noqa: N818
    """Skips the rest of the model, and carries the output of the module that raised it."""


def rewire(anatomy: Anatomy, forwards: Mapping[nn.Module, Forward]) -> Forward:
    """The model's forward, cacheless by default, with `forwards[module]` for `module.forward`."""
    finish_loading(anatomy.model)
    model = _twin_of(anatomy.model, forwards)
    off = {flag: False for flag in _EXTRA_OUTPUTS if getattr(anatomy.config, flag, False)}
    return functools.partial(model, use_cache=False, return_dict=True, **off)


def up_to(anatomy: Anatomy, last: nn.Module, watchers: Mapping[nn.Module, Watcher]) -> Forward:
    """The model's forward as far as `last`, whose output it returns.

    `last` is a block, the decoder, the head or the whole model. On the way, each of `watchers`
    sees its module's input and output, and may replace the output.
    """

    def watched(module: nn.Module, *args: object, **kwargs: object) -> BlockOutput:
        return watchers[module](first_input(args, kwargs), module.forward(*args, **kwargs))

    finish_loading(anatomy.model)
    forwards: dict[nn.Module, Forward] = {one: functools.partial(watched, one) for one in watchers}
    if last is anatomy.model:
        return rewire(anatomy, forwards)
    inner = _twin_of(last, forwards)

    def stop(*args: object, **kwargs: object) -> None:
        raise _StopForward(inner.forward(*args, **kwargs))

    whole = rewire(anatomy, {**forwards, last: stop})

    def run(**inputs: object) -> object:
        try:
            whole(**inputs)
        except _StopForward as stopped:
            return stopped.args[0]
        raise RuntimeError(f"The model's forward pass never reached its {type(last).__name__}.")

    return run


def _twin_of(module: nn.Module, forwards: Mapping[nn.Module, Forward]) -> nn.Module:
    """`module` with the swaps made. Only the modules on the way to a swap are copied."""
    children = {
        name: None if child is None else _twin_of(child, forwards)
        for name, child in module._modules.items()
    }
    if module not in forwards and children == module._modules:
        return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=children, _compiled_call_impl=None)
    if module in forwards:
        vars(twin)["forward"] = forwards[module]
    else:
        # A compiled or offloading `forward` on the instance is bound to the original.
        vars(twin).pop("forward", None)
    return twin


def first_input(args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """What a module was called on. For a block, a norm or the head, it is a tensor."""
    return args[0] if args else kwargs.get("hidden_states")


@contextlib.contextmanager
def hooked(modules: Iterable[nn.Module], hook: Forward, before: bool = False) -> Iterator[None]:
    """Runs `hook(module, args, output)` after each of this thread's calls of `modules`.

    With `before`, it runs `hook(module, args, kwargs)` ahead of them. Unlike a swap, a hook keeps
    a `forward` that was set on the instance, as offloading does.
    """
    thread = threading.get_ident()

    def ours(module: nn.Module, _twin: nn.Module, *given: object) -> Any:
        return hook(module, *given) if threading.get_ident() == thread else None

    with contextlib.ExitStack() as hooks:
        for module in modules:
            bound = functools.partial(ours, module)
            if before:
                handle = module.register_forward_pre_hook(bound, prepend=True, with_kwargs=True)
            else:
                handle = module.register_forward_hook(bound)
            hooks.enter_context(handle)
        yield


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Readies a model for passes of our own: fully loaded, and with dropout off meanwhile."""
    finish_loading(model)
    with without_dropout(model):
        yield


@contextlib.contextmanager
def backward_passes(model: nn.Module, advice: str) -> Iterator[None]:
    """As `differentiable`, and gives `advice` for a model that cannot run them truly."""
    advice += _how_to_dequantize(model)
    try:
        with differentiable(model):
            yield
    except torch.OutOfMemoryError:
        raise
    except WrongGradientError as error:
        raise UnsupportedModelError(f"{error} {advice}") from None
    except RuntimeError as error:
        raise UnsupportedModelError(
            f"This needs a backward pass, which the model could not run ({error}). {advice}"
        ) from error


def _how_to_dequantize(model: nn.Module) -> str:
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    kind = type(config).__name__
    if kind == "BitsAndBytesConfig":
        return " Or load the model afresh and call model.dequantize() before it first runs."
    if not hasattr(config, "dequantize"):
        return ""
    remedy = f" Or load the model with quantization_config={kind}(dequantize=True)"
    if kind == "CompressedTensorsConfig":  # older transformers go on rounding the activations
        remedy += ", or call model.apply(compressed_tensors.quantization.disable_quantization)"
    return f"{remedy}."


@contextlib.contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Lets autograd run through a model in eval mode, even one loaded under `inference_mode`."""
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.no_grad())
        modes.enter_context(evaluating(model))
        for device in {weight.device.type for weight in model.parameters()} - {"meta"}:
            modes.enter_context(torch.autocast(device, enabled=False))
        # Autograd will not save an inference tensor, but takes a plain one on the same storage.
        swapped = [
            (store, name, tensor)
            for module in model.modules()
            for store in _stores(module)
            for name, tensor in store.items()
            if tensor is not None and tensor.is_inference() and not tensor.is_meta
        ]
        try:
            for store, name, tensor in swapped:
                store[name] = _outside_inference(tensor)
            yield
        finally:
            for store, name, original in swapped:
                store[name] = original


def _stores(module: nn.Module) -> list[MutableMapping[str, torch.Tensor | None]]:
    """The dicts that hold a module's own tensors. Writing to them skips `nn.Module`'s checks."""
    # compressed-tensors wraps them in a mapping whose assignment writes into the old tensor.
    return [getattr(s, "offloaded_values", s) for s in (module._parameters, module._buffers)]


def _outside_inference(tensor: torch.Tensor) -> torch.Tensor:
    plain = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    vars(plain).update(vars(tensor))  # bitsandbytes keeps its scales in attributes
    return plain
