"""Running a model's own forward code with some of its modules swapped out.

The swap is made on shallow copies that share every weight. Unlike hooks, it cannot be seen by
another thread, cannot be left behind, and cannot be skipped by code compiled earlier.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .anatomy import Anatomy, UnsupportedModelError

Forward = Callable[..., Any]
Watcher = Callable[[Any, Any], Any]  # (a module's input, its output) -> the output to pass on

_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class _StopForward(Exception):  # noqa: N818
    """Skips the rest of the model, and carries the output of the module that raised it."""


def rewire(anatomy: Anatomy, forwards: Mapping[nn.Module, Forward]) -> Forward:
    """The model's forward, cacheless by default, with `forwards[module]` for `module.forward`."""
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
    """Turns dropout off, then gives each module its own mode back."""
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
    """As `differentiable`, and gives `advice` for a model that cannot run them."""
    try:
        with differentiable(model):
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise UnsupportedModelError(
            f"This needs a backward pass, which the model could not run ({error}). {advice}"
        ) from error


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
            for store in (module._parameters, module._buffers)
            for name, tensor in store.items()
            if tensor is not None and tensor.is_inference()
        ]
        try:
            for store, name, tensor in swapped:
                plain: Any = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                store[name] = plain.set_(
                    tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
                )
            yield
        finally:
            for store, name, original in swapped:
                store[name] = original  # type: ignore[assignment]
