"""Opening a model by name: in memory with its tokenizer, or as a checkpoint's files."""

from __future__ import annotations

import json
import logging
import math
import os
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import safetensors
import torch

from ..core.identity import UNKNOWN_WEIGHTS, UNQUANTIZED, Identity, without_cache
from ..extras import require_extra
from ..files.formats import digest
from .identity import name_of
from .tokenizer import is_whole

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

SPREAD = "auto"  # as a device
# How the types begin of the families that are unstable in float16. vLLM refuses it for them too.
_UNSTABLE_IN_FLOAT16 = ("gemma", "glm4")
# In the order in which engines prefer them. A folder may hold other files, such as a space.
_CHECKPOINTS = (
    "model.safetensors",
    "consolidated.safetensors",  # Mistral's own format
    "pytorch_model.bin",
)

_log = logging.getLogger("ulens_fast")


class Process(NamedTuple):
    """A process among those of a launcher. Without a launcher, it is rank 0 of 1."""

    rank: int
    local_rank: int  # on this machine
    world_size: int


def this_process() -> Process:
    """Reads the launcher's environment variables."""
    defaults = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}
    return Process(*(int(os.environ.get(name, default)) for name, default in defaults.items()))


def load_tokenizer(name: str, revision: str | None = None) -> PreTrainedTokenizerBase:
    """The model's tokenizer. An adapter that has none takes its base model's."""
    from transformers import AutoTokenizer

    _require_loadable(name)
    if is_gguf(name):
        return _from_gguf(AutoTokenizer, name, revision)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        if not is_whole(tokenizer):
            raise ValueError(f"{name} has no tokenizer; save one beside the model.")
        return tokenizer
    except (OSError, ValueError):
        if (base := _base_of(name, revision, "tokenizer")) is None:
            raise
    return load_tokenizer(*base)


def load_model(
    name: str,
    revision: str | None = None,
    dtype: str = "auto",
    device: str | None = None,
    to_fit: bool = True,
) -> PreTrainedModel:
    """Loads the model's weights.

    Args:
        name: A Hub name, a folder or a GGUF file.
        revision: Of a Hub model.
        dtype: The name of a float type, or "auto".
        device: By default the accelerator. With "auto", the model is spread over all of them.
        to_fit: Whether it is loaded for a fit, whose gradients need float32's range.
    """
    from transformers import AutoModelForCausalLM

    _require_loadable(name)
    place = default_device() if device in (None, "", SPREAD) else torch.device(device)
    if place.type not in ("cpu", default_device().type):
        raise ValueError(f"This machine's PyTorch has no {place.type} device.")
    chosen = fast_dtype(place) if dtype == "auto" else getattr(torch, dtype)
    options: dict[str, object] = {"device_map": "auto"} if device == SPREAD else {}
    if is_gguf(name):
        model = _from_gguf(AutoModelForCausalLM, name, revision, dtype=chosen, **options)
        model.name_or_path = name  # and not its folder's
    else:
        config = _config_of(name, revision)
        if dtype == "auto" and not to_fit:
            chosen = decoding_dtype(place, config.get_text_config().model_type)
        options |= {"revision": revision, "dtype": chosen, "trust_remote_code": False}
        model = _auto_class(name, config).from_pretrained(name, **options)
    try:
        return model if device == SPREAD else model.to(place)
    except torch.OutOfMemoryError as error:
        raise RuntimeError(
            f"{name} does not fit on {place}. With --device auto, it is spread over all of this "
            "machine's GPUs, and what they cannot hold stays in the host's memory."
        ) from error


def _config_of(name: str, revision: str | None) -> PreTrainedConfig:
    """The model's config. An adapter has its base model's."""
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError):
        if (base := _base_of(name, revision, "config.json")) is None:
            raise
        return _config_of(*base)


def _auto_class(name: str, config: PreTrainedConfig) -> Any:
    """Many models that also read images, such as Mistral3, have no class for text alone."""
    import transformers

    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    raise ValueError(
        f"{name} is of the type {config.model_type!r}; only decoder-only models that generate "
        "text can be read."
    )


def _base_of(name: str, revision: str | None, lacking: str) -> tuple[str, str | None] | None:
    """The name and revision of an adapter's base model, or None if this is no adapter."""
    from transformers.utils import find_adapter_config_file

    if (adapter := find_adapter_config_file(name, revision=revision)) is None:
        return None
    config = json.loads(Path(adapter).read_text("utf-8"))
    if (base := config.get("base_model_name_or_path")) in (None, "", name):
        raise ValueError(f"The adapter {name} has no {lacking}, and names no base model.")
    return base, config.get("revision")


def is_gguf(model: object) -> bool:
    """Whether this names a GGUF file, as llama.cpp runs."""
    return isinstance(model, str) and model.lower().endswith(".gguf") and os.path.isfile(model)


def _from_gguf(kind: Any, name: str, revision: str | None, **options: object) -> Any:
    if revision is not None:
        raise ValueError("A GGUF file has no revisions.")
    require_extra("llama-cpp", "gguf")
    path = Path(name).absolute()  # a bare name would be looked for in the working folder first
    try:
        return kind.from_pretrained(path.parent, gguf_file=str(path), **options)
    except Exception as error:  # each architecture and type fails in its own way
        raise ValueError(
            f"transformers cannot unpack {name} ({error!r:.200}), so no space can be fitted from "
            "it. Fit one on the original model, with `ulens-fast fit --model NAME -o FILE`, and "
            "give that as the space."
        ) from error


def _require_loadable(name: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    if os.path.isdir(name) or is_gguf(name):
        return
    try:
        validate_repo_id(name)
        if os.path.isfile(name) or name.lower().endswith("gguf"):
            raise ValueError(name)
    except ValueError:
        raise FileNotFoundError(
            f"There is no model {name!r:.120}. A model is a Hugging Face name such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct, a folder that save_pretrained wrote, or a .gguf "
            "file on this machine. Only eval takes a server's URL, and Ollama tags cannot be read."
        ) from None


def context_of(model: PreTrainedModel) -> float:
    """How many tokens a transformers model takes."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf


def room_after(prompt_tokens: int, context: float, name: str) -> float:
    """How many tokens a model's context leaves for an answer. Errors call the prompt `name`."""
    if prompt_tokens >= context:
        raise ValueError(f"{name} has {prompt_tokens} tokens; the model takes {context}.")
    return context - prompt_tokens


def default_budget(thinks: bool) -> int:
    """How many tokens the commands allow an answer."""
    return 4096 if thinks else 512


def default_device() -> torch.device:
    """Under a launcher, each process of a machine takes the next device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    index = this_process().local_rank % torch.accelerator.device_count()
    return torch.device(accelerator.type, index)


def fast_dtype(device: torch.device) -> torch.dtype:
    """Emulated bfloat16 is several times slower than float32."""
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))
    else:
        native = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def decoding_dtype(device: torch.device, model_type: str) -> torch.dtype:
    """As `fast_dtype`, but a GPU with no bfloat16, such as a T4, is far faster in float16."""
    dtype = fast_dtype(device)
    lacks_bfloat16 = device.type == "cuda" and dtype is torch.float32
    is_unstable = model_type.startswith(_UNSTABLE_IN_FLOAT16)
    return torch.float16 if lacks_bfloat16 and not is_unstable else dtype


def identity_of_checkpoint(
    name: str, folder: Path | None, depth: int, quantization: str
) -> Identity:
    """The identity from the files, all that a server's front end has, or else from the `name`."""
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


def _weight_files(folder: Path) -> list[Path]:
    """The files of the first checkpoint that the folder holds whole."""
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
    """The checkpoint's tensors, which are mapped and not read."""
    tensors: dict[str, torch.Tensor] = {}
    for file in _weight_files(folder):
        if file.suffix == ".bin":
            tensors |= torch.load(file, "cpu", weights_only=True, mmap=True)
        else:
            with safetensors.safe_open(file, "pt") as opened:
                tensors |= {name: opened.get_tensor(name) for name in opened.offset_keys()}
    return tensors
