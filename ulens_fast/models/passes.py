"""Running a model's own forward code with some of its modules swapped out.

The swap is made on shallow copies that share every weight. Unlike hooks, it cannot be seen by
another thread, cannot be left behind, and cannot be skipped by code compiled earlier.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .anatomy import Anatomy, UnsupportedModelError

Forward = Callable[..., Any]
Watcher = Callable[[Any, Any], Any]  # (a module's input, its output) -> the output to pass on

_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")

_has_run: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models that `finish_loading` ran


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


def finish_loading(model: Any) -> None:
    """Runs a quantized model once, because its first forward pass may rewrite its weights.

    compressed-tensors decompresses them then, by a hook that fails on a copy of the model, and
    bitsandbytes repacks them on some CPUs. Either would also pass for a change of weights.
    """
    is_quantized = getattr(model, "hf_quantizer", None) is not None
    if hasattr(model, "ct_decompress_hook") or (is_quantized and model not in _has_run):
        # Weights made under inference_mode could not be trained or used in a backward pass.
        with torch.inference_mode(False), torch.no_grad(), _without_dropout(model):
            ids = torch.zeros(1, 1, dtype=torch.long, device=Anatomy.of(model).device)
            model(input_ids=ids, use_cache=False)
        _has_run.add(model)


def rewire(anatomy: Anatomy, forwards: Mapping[nn.Module, Forward]) -> Forward:
    """The model's forward, cacheless by default, with `forwards[module]` for `module.forward`."""
    finish_loading(anatomy.model)
    model = twin_of(anatomy.model, forwards)
    off = {flag: False for flag in _EXTRA_OUTPUTS if getattr(anatomy.config, flag, False)}

    def run(**inputs: Any) -> Any:
        return model(**{"use_cache": False, **inputs}, **off, return_dict=True)

    return run


def up_to(anatomy: Anatomy, last: nn.Module, watchers: Mapping[nn.Module, Watcher]) -> Forward:
    """The model's forward as far as `last`, whose output it returns.

    `last` is a block, the decoder, the head or the whole model. On the way, each of `watchers`
    sees its module's input and output, and may replace the output.
    """

    def watched(module: nn.Module) -> Forward:
        def forward(*args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.get("hidden_states")
            return watchers[module](given, module.forward(*args, **kwargs))

        return forward

    finish_loading(anatomy.model)
    forwards = {module: watched(module) for module in watchers}
    if last is anatomy.model:
        return rewire(anatomy, forwards)
    inner = twin_of(last, forwards)

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _StopForward(inner.forward(*args, **kwargs))

    whole = rewire(anatomy, {**forwards, last: stop})

    def run(**inputs: Any) -> Any:
        try:
            whole(**inputs)
        except _StopForward as stopped:
            return stopped.args[0]
        raise RuntimeError(f"The model's forward pass never reached its {type(last).__name__}.")

    return run


def twin_of(module: Any, forwards: Mapping[nn.Module, Forward]) -> Any:
    """`module` with the swaps made. Only the modules on the way to a swap are copied."""
    if module is None:
        return None
    children = {name: twin_of(child, forwards) for name, child in module._modules.items()}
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


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Readies a model for passes of our own: fully loaded, and with dropout off meanwhile."""
    finish_loading(model)
    with _without_dropout(model):
        yield


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Gives each module its own mode back afterwards."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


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


def _stores(module: nn.Module) -> list[Any]:
    """The dicts that hold a module's own tensors. Writing to them skips `nn.Module`'s checks."""
    # compressed-tensors wraps them in a mapping whose assignment writes into the old tensor.
    return [getattr(s, "offloaded_values", s) for s in (module._parameters, module._buffers)]


def _outside_inference(tensor: torch.Tensor) -> torch.Tensor:
    plain: Any = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    vars(plain).update(vars(tensor))  # bitsandbytes keeps its scales in attributes
    return plain
