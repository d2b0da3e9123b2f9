"""The identity of a loaded `Llama`, from its files."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...core.identity import Identity
from ...core.quantization import GGUF, UNQUANTIZED, with_cache
from ...fitting.earlier import digest_of_files
from ...models.weights import name_of
from .loading import library

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_MOST_DIMENSIONS = 4


def identity_of_llama(llm: Any) -> Identity:
    """An unquantized file has the weights of the checkpoint that it was converted from."""
    llama_cpp = library()
    number = llama_cpp.llama_model_ftype(llm.model) & ~llama_cpp.LLAMA_FTYPE_GUESSED
    known = {n: name for name, n in vars(llama_cpp).items() if name.startswith("LLAMA_FTYPE_")}
    kind = known[number].split("_", 3)[-1] if number in known else str(number)
    # The type is only a label, under which files mix their tensors' types in many ways.
    bits = 8 * llm._model.size() / llm._model.n_params()
    quantization = UNQUANTIZED if bits >= 16 else f"{GGUF}{kind}-{bits:.2f}bpw"
    weights = name_of(
        dict(pair for file in _files_of(llm) for pair in _tensors_in(file)),
        llama_cpp.llama_model_n_layer(llm.model),
        packed_by=None if quantization == UNQUANTIZED else "llama.cpp",
        adapters=[llm.lora_scale] if llm.lora_path else None,
    )
    for cache in dict.fromkeys([llm.context_params.type_k, llm.context_params.type_v]):
        quantization = with_cache(quantization, _type_name(cache))
    return Identity(weights, quantization)


def earlier_digest_of_llama(llm: Any) -> str:
    """What releases up to 0.7 knew it by."""
    weights = digest_of_files(_files_of(llm))
    return f"{weights}*{llm.lora_scale}" if llm.lora_path else weights


def _files_of(llm: Any) -> Iterator[Path]:
    """The model's file with its further parts, and then any adapter's."""
    for path in map(Path, filter(None, (llm.model_path, llm.lora_path))):
        if (shard := _SHARD.search(path.name)) is None:
            yield path
        else:
            stem, parts = path.name[: shard.start()], range(1, int(shard[1]) + 1)
            yield from (path.with_name(f"{stem}-{n:05}-of-{shard[1]}.gguf") for n in parts)


class _Options(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def _ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Calls a function of the library that llama-cpp-python has loaded, and does not declare."""
    function = library().llama_cpp._lib[name]
    function.restype = result
    return function(*arguments)


def _type_name(number: int) -> str:
    return str(_ggml("ggml_type_name", ctypes.c_char_p, number).decode())


def _tensors_in(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """They are mapped, and not read. A quantized one is rows of bytes.

    The `gguf` package would take seconds over the vocabulary in the file's header.
    """
    opened = _ggml("gguf_init_from_file", ctypes.c_void_p, os.fsencode(path), _Options(True, None))
    if not opened:
        raise OSError(f"{path} cannot be read, and its weights say which model this is.")
    with contextlib.ExitStack() as stack:
        stack.callback(_ggml, "gguf_free", None, file := ctypes.c_void_p(opened))
        whole = torch.from_file(
            str(path), size=path.stat().st_size, dtype=torch.uint8, device="cpu"
        )
        data = whole[_ggml("gguf_get_data_offset", ctypes.c_size_t, file) :]
        for index in range(_ggml("gguf_get_n_tensors", ctypes.c_int64, file)):
            tensor = file, ctypes.c_int64(index)
            start = _ggml("gguf_get_tensor_offset", ctypes.c_size_t, *tensor)
            size = _ggml("gguf_get_tensor_size", ctypes.c_size_t, *tensor)
            kind = _type_name(_ggml("gguf_get_tensor_type", ctypes.c_int, *tensor))
            sizes = _ggml("gguf_get_tensor_ne", ctypes.POINTER(ctypes.c_int64), *tensor)
            rows = [count for count in reversed(sizes[1:_MOST_DIMENSIONS]) if count > 1]
            values = data[start : start + size].view(_FLOATS.get(kind, torch.uint8))
            name = _ggml("gguf_get_tensor_name", ctypes.c_char_p, *tensor).decode()
            yield name, values.view(*rows, -1)
