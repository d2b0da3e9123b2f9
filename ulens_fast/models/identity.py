"""The identity of a transformers model: of one in memory, and of a checkpoint's files."""

from __future__ import annotations

import collections
import json
import logging
import pickle
from collections.abc import Iterator
from pathlib import Path

import safetensors
import torch
from torch import nn

from ..core.identity import UNKNOWN_WEIGHTS, Identity
from ..core.quantization import UNQUANTIZED, quantization_of, without_cache
from ..files.tensors import digest
from .adapters import adapter_settings, adapters_in_use
from .anatomy import Anatomy
from .passes import finish_loading
from .weights import name_of

_WATCHED = 64  # values of each weight
# In the order in which engines prefer them. A folder may hold other files, such as a space.
_CHECKPOINTS = (
    "model.safetensors",
    "consolidated.safetensors",  # Mistral's own format
    "pytorch_model.bin",
)

_log = logging.getLogger("ulens_fast")


def identity_of(anatomy: Anatomy) -> Identity:
    """Of the weights and adapters that are in use now."""
    finish_loading(anatomy.model)
    quantization = quantization_of(anatomy.model.config)
    tensors = {name: tensor for name, _, tensor in weights_of(anatomy.model, tied=False)}
    packed_by = None if quantization == UNQUANTIZED else "transformers"
    tensors, adapters = adapters_in_use(anatomy.model, tensors)
    # torch.compile wraps a module in another.
    tensors = {name.replace("._orig_mod", ""): tensor for name, tensor in tensors.items()}
    return Identity(name_of(tensors, anatomy.depth, packed_by, adapters), quantization)


def identity_of_checkpoint(
    name: str, folder: Path | None, depth: int, quantization: str
) -> Identity:
    """For a server, whose front end has only the files. Without them, it goes by the `name`."""
    try:
        tensors = {} if folder is None else _tensors_in(folder)
    except (OSError, ValueError, RuntimeError, pickle.PickleError, safetensors.SafetensorError):
        _log.exception("The weights in %s could not be read.", folder)
        tensors = {}
    if not tensors:
        return Identity(UNKNOWN_WEIGHTS + digest(name, {})[:12], quantization)
    packed_by = None if without_cache(quantization) == UNQUANTIZED else "files"
    return Identity(name_of(tensors, depth, packed_by), quantization)


def checkpoint_folder(name: str, revision: str | None, cache: str | None) -> Path | None:
    """The folder `name`, or that of a Hub model in `cache` or the usual cache, if there is one."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name)
    for place in (cache, None):
        for config in ("config.json", "params.json"):
            try:
                found = try_to_load_from_cache(name, config, cache_dir=place, revision=revision)
            except ValueError:  # no name of the Hub, such as a bucket's URL
                return None
            if isinstance(found, str) and any(_weight_files(Path(found).parent)):
                return Path(found).parent
    return None


def revision(model: nn.Module) -> list[object]:
    """A far cheaper value that changes when weights are trained or replaced, or adapters switch.

    It looks at the first values of each weight, since fused optimizers and writes through `.data`
    leave a tensor's version counter as it was.
    """
    firsts = collections.defaultdict(list)
    with torch.no_grad():
        for weight in model.parameters():
            if type(weight) is nn.Parameter and weight.is_contiguous() and not weight.is_meta:
                count = min(weight.numel(), _WATCHED)
                firsts[weight.device, weight.dtype].append(weight.as_strided((count,), (1,)))
        values = [torch.cat(parts).view(torch.uint8).cpu().numpy() for parts in firsts.values()]
    return [adapter_settings(model), *(part.tobytes() for part in values)]


def weights_of(model: nn.Module, tied: bool) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    """What a checkpoint would hold, with each tensor's name and module.

    With `tied`, a tensor comes again for each further module that shares it.
    """
    seen = set()
    for path, module in model.named_modules():
        for name, tensor in (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ):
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


def _weight_files(folder: Path) -> list[Path]:
    """Those of the first checkpoint that the folder holds whole."""
    for name in _CHECKPOINTS:
        whole, index = folder / name, folder / f"{name}.index.json"
        if whole.exists():
            return [whole]
        files = sorted(folder.glob(f"{whole.stem}*{whole.suffix}"))
        if index.exists():
            shards = set(json.loads(index.read_text("utf-8"))["weight_map"].values())
            files = [folder / shard for shard in sorted(shards)]
        if files and all(file.exists() for file in files):
            return files
    return []


def _tensors_in(folder: Path) -> dict[str, torch.Tensor]:
    """They are mapped, and not read."""
    tensors: dict[str, torch.Tensor] = {}
    for file in _weight_files(folder):
        if file.suffix == ".bin":
            tensors |= torch.load(file, "cpu", weights_only=True, mmap=True)
        else:
            with safetensors.safe_open(file, "pt") as opened:
                tensors |= {name: opened.get_tensor(name) for name in opened.offset_keys()}
    return tensors
