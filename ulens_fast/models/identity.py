"""Naming a model's weights from a sample of them, alike in memory and in a checkpoint's files.

Loading renames, fuses and rounds tensors, so no one digest can be both sensitive and the same
everywhere. A name has several, each with the scope within which it can be compared:

1. The signs in the first row of each block's matrices, and in the first rows of the embeddings and
   the head. No float dtype changes a sign, and no layout moves those rows. Engines unpack quantized
   matrices each in their own way, so a quantized model has only a sample of its embeddings here.
2. Values from every tensor, rounded to bfloat16. Its scope is the tensors' names and shapes.
3. The same values as they are. Its scope is also the precision that each tensor's values have.
4. For a quantized model, as the second, but only for those scales that no engine unpacks.
"""

from __future__ import annotations

import collections
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ..core.identity import UNQUANTIZED, Identity, quantization_of
from .anatomy import Anatomy, adapter_settings, adapters_in_use, finish_loading, is_adapted_kind

# A few contiguous runs touch few pages, which matters when weights are memory-mapped.
_RUNS, _RUN_LENGTH = 16, 64
_READ_WHOLE_UP_TO = 16384
_SIGNS, _TOKENS = 1024, 16  # of a row; and the rows of the embeddings and the head
_WATCHED = 64  # values of each weight, for `revision`
_SMALLEST = 2.0**-14  # below this, float16 cannot hold every bfloat16 value

_BLOCK = re.compile(r"(?:^|\.)(?:layers?|h|blk|blocks)\.(\d+)\.")
_EMBEDDINGS = re.compile(
    r"\b(embed_tokens|embed_in|(word_|tok_)?embeddings|token_embd|wte)\.weight$"
)
_HEAD = re.compile(r"\b(lm_head|embed_out|output)\.weight$")
_SCALES = re.compile(r"\.weight_scale(_inv)?$")  # of compressed-tensors and of FP8
# Some engines leave these out, stack them, or give them another shape.
_NOT_EVERYWHERE = re.compile(r"vision|visual|audio|projector|merger|mtp|conv|expert|exps|shexp")
_PLAIN_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class _Sample(NamedTuple):
    """What the digests take from one tensor."""

    layout: str
    precision: str
    rounded: str
    exact: str

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> _Sample:
        values = sample_of(tensor).to("cpu", torch.float32).flatten()
        values = torch.where(values.bfloat16().abs() < _SMALLEST, 0, values)
        coarse = values.bfloat16().float()
        if coarse.equal(values):
            precision = "bf16"
        else:
            precision = "f16" if values.half().float().equal(values) else "f32"
        # Rounding twice, through float16, may not give what rounding once does.
        rounded_twice = tensor.dtype is torch.float16 and precision != "bf16"
        place = repr((_BLOCK.findall(name), name.split(".")[-2:], tuple(tensor.shape)))
        return cls(
            layout=f"{place} {rounded_twice}",
            precision=f"{place} {precision}",
            rounded=_digest([place, coarse.numpy().tobytes()]),
            exact=_digest([place, values.numpy().tobytes()]),
        )


def name_of(
    tensors: Mapping[str, torch.Tensor],
    depth: int,
    packed_by: str | None = None,
    adapters: object = None,
) -> str:
    """The name that `Identity.weights` holds.

    Args:
        tensors: All of the model's, by name. Only a sample of each is read.
        depth: How many blocks it has. A checkpoint may hold further ones, for drafting.
        packed_by: For a quantized model, what laid its tensors out, such as "transformers".
        adapters: Anything whose `repr` tells apart the adapters that are in use, if any are.
    """
    samples = {name: _Sample.of(name, tensor) for name, tensor in tensors.items()}
    layout = [str(packed_by), *(sample.layout for sample in samples.values())]
    rounded = [sample.rounded for sample in samples.values()]
    signs = _signs(tensors, depth, quantized=packed_by is not None)
    if adapters:
        signs += [repr(adapters), *rounded]
    precisions = [sample.precision for sample in samples.values()]
    parts = [
        f"s.{_digest(signs)[:12]}",
        _part(layout, rounded),
        _part([*layout, *precisions], [sample.exact for sample in samples.values()]),
    ]
    if scales := [sample for name, sample in samples.items() if _is_shared_scale(name, depth)]:
        parts.append(_part([one.layout for one in scales], [one.rounded for one in scales]))
    return "-".join(parts)


def in_any_dtype(name: str) -> str:
    """The part of a name that every copy of the weights shares."""
    return name.partition("-")[0]


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """A small tensor whole, and 1,024 values of a large one, or 64 of each expert in a stack."""
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized subclass: sample what it wraps
        inner = [sample_of(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        return torch.cat([part.float().flatten() for part in inner])
    if tensor.numel() <= _READ_WHOLE_UP_TO:
        return tensor
    # Stacked experts can be tuned one at a time, so each gets a sample of its own.
    slices = len(tensor) if tensor.ndim == 3 and tensor[0].numel() >= _RUNS * _RUN_LENGTH else 1
    size = tensor.numel() // slices
    step = (size - _RUN_LENGTH) // (_RUNS - 1)
    runs = _RUNS if slices == 1 else 1
    if tensor.is_contiguous():
        return tensor.view(slices, size).unfold(1, _RUN_LENGTH, step)[:, :runs]
    starts = torch.arange(slices)[:, None] * size + torch.arange(runs) * step
    return tensor[torch.unravel_index(starts[..., None] + torch.arange(_RUN_LENGTH), tensor.shape)]


def _signs(tensors: Mapping[str, torch.Tensor], depth: int, quantized: bool) -> list[str]:
    shared = {n: t for n, t in tensors.items() if t.ndim == 2 and not _NOT_EVERYWHERE.search(n)}
    parts = []
    for name, tensor in shared.items():
        block = _BLOCK.search(name)
        if quantized and not block and _EMBEDDINGS.search(name):
            parts.append(sample_of(tensor))
        elif not quantized and block and int(block[1]) < depth:
            parts.append(_first_rows(tensor, 1))
        elif not quantized and not block and (_EMBEDDINGS.search(name) or _HEAD.search(name)):
            parts.append(_first_rows(tensor, _TOKENS))
    # Under names that are not known here, at least the same layout gives the same signs.
    parts = parts or list(map(sample_of, tensors.values()))
    signs = (part.signbit() if part.dtype in _PLAIN_FLOATS else part.float() for part in parts)
    # As a set, so that a tied head counts once, whether or not a checkpoint holds it.
    return sorted({_digest([part.cpu().numpy().tobytes()]) for part in signs})


def _first_rows(matrix: torch.Tensor, count: int) -> torch.Tensor:
    return sample_of(matrix) if hasattr(matrix, "__tensor_flatten__") else matrix[:count, :_SIGNS]


def _is_shared_scale(name: str, depth: int) -> bool:
    if not _SCALES.search(name) or _NOT_EVERYWHERE.search(name):
        return False
    block = _BLOCK.search(name)
    return block is not None and int(block[1]) < depth


def _part(scope: Iterable[str], values: Iterable[str]) -> str:
    return f"{_digest(scope)[:6]}.{_digest(values)[:8]}"


def _digest(parts: Iterable[str | bytes]) -> str:
    """A digest that does not depend on the order of `parts`."""
    encoded = sorted(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(b"\0".join(encoded)).hexdigest()


def identity_of(anatomy: Anatomy) -> Identity:
    """The identity of the weights and adapters that are in use now."""
    finish_loading(anatomy.model)
    quantization = quantization_of(anatomy.model.config)
    tensors = {name: tensor for name, _, tensor in weights_of(anatomy.model, tied=False)}
    packed_by = None if quantization == UNQUANTIZED else "transformers"
    tensors, adapters = adapters_in_use(anatomy.model, tensors)
    # torch.compile wraps a module in another.
    tensors = {name.replace("._orig_mod", ""): tensor for name, tensor in tensors.items()}
    return Identity(name_of(tensors, anatomy.depth, packed_by, adapters), quantization)


def digest_of_model(anatomy: Anatomy) -> str:
    """The digest by which the references and runs of releases up to 0.7 know a model."""
    digest = hashlib.sha256()
    settings = [anatomy.architecture, anatomy.settings, adapter_settings(anatomy.model)]
    digest.update(json.dumps(settings, sort_keys=True, default=str).encode())
    for _, _, tensor in weights_of(anatomy.model, tied=True):
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(sample_of(tensor).to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()


def revision(model: nn.Module) -> list[object]:
    """A far cheaper value that changes when weights are trained or replaced, or adapters switch.

    It looks at the first values of each weight, since fused optimizers and writes through `.data`
    leave a tensor's version counter as it was.
    """
    modules = [model]
    for module in modules:  # several times as fast as `modules()`, which names each one
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    firsts = collections.defaultdict(list)
    with torch.inference_mode():
        for weight in [weight for module in modules for weight in module._parameters.values()]:
            if type(weight) is nn.Parameter and weight.is_contiguous() and not weight.is_meta:
                count = min(weight.numel(), _WATCHED)
                firsts[weight.device, weight.dtype].append(weight.as_strided((count,), (1,)))
        values = [torch.cat(parts).view(torch.uint8).cpu().numpy() for parts in firsts.values()]
    is_adapted = any(map(is_adapted_kind, set(map(type, modules))))
    return [adapter_settings(model) if is_adapted else [], *(part.tobytes() for part in values)]


def weights_of(model: nn.Module, tied: bool) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    """What a checkpoint would hold, with each tensor's name and module.

    With `tied`, a tensor comes again for each further module that shares it.
    """
    seen = set()
    for path, module in model.named_modules():
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        for name, tensor in (*parameters, *buffers):
            if name not in module._non_persistent_buffers_set and (tied or id(tensor) not in seen):
                seen.add(id(tensor))
                stored = _offloaded(model, path, name) if tensor.is_meta else tensor
                yield f"{path}.{name}", module, stored.detach()


def _offloaded(model: nn.Module, path: str, name: str) -> torch.Tensor:
    """The value that accelerate keeps for a weight, on the hook of its module or of a parent."""
    hook = getattr(model.get_submodule(path), "_hf_hook", None)
    for part in getattr(hook, "hooks", [hook]):
        if getattr(part, "offload", False):
            stored: torch.Tensor = part.weights_map[name]
            return stored
    if not path:
        raise ValueError(f"Weight {name} is on the meta device and has no values; load it first.")
    parent, _, child = path.rpartition(".")
    return _offloaded(model, parent, f"{child}.{name}")
