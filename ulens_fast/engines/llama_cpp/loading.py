"""Opening a GGUF file with llama.cpp, and what a loaded one says of its weights and vocabulary."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from packaging.specifiers import SpecifierSet

from ...core.identity import GGUF, UNQUANTIZED, Identity, with_cache
from ...extras import require_extra
from ...fitting.references import digest_of_files
from ...models.identity import name_of

if TYPE_CHECKING:
    from llama_cpp import Llama
    from llama_cpp._internals import LlamaModel

SUPPORTED = SpecifierSet(">=0.3.38,<0.4")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_MOST_DIMENSIONS = 4


@functools.cache
def library() -> ModuleType:
    """The module `llama_cpp`, if it is of a release whose private parts are known."""
    require_extra("llama-cpp", "llama_cpp")
    import llama_cpp

    if llama_cpp.__version__ not in SUPPORTED:
        raise RuntimeError(
            f"ulens_fast reads llama-cpp-python{SUPPORTED}, and this is {llama_cpp.__version__}."
        )
    return llama_cpp


def require_gguf_options(revision: str | None, dtype: str, device: str | None) -> None:
    """Raises for those options of the commands that mean nothing to llama.cpp."""
    if revision is not None or dtype != "auto" or device not in (None, "auto", "cpu"):
        raise ValueError(
            "llama.cpp runs a GGUF file as it is, and finds its own GPU: it takes no revision or "
            'dtype, and no device but "auto" or "cpu".'
        )


def load_llama(path: str, tokens: int, device: str | None) -> Llama:
    """The model with room for `tokens`, on any GPU that llama.cpp was built for, or on "cpu"."""
    threads = torch.get_num_threads()
    return library().Llama(
        path,
        n_ctx=tokens,
        n_gpu_layers=0 if device else -1,
        n_threads=threads,
        n_threads_batch=threads,
        verbose=False,
    )


def identity_of_llama(llm: Llama) -> Identity:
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


def earlier_digest_of_llama(llm: Llama) -> str:
    """What releases up to 0.7 knew it by."""
    weights = digest_of_files(_files_of(llm))
    return f"{weights}*{llm.lora_scale}" if llm.lora_path else weights


def _files_of(llm: Llama) -> Iterator[Path]:
    """The model's file with its further parts, and then any adapter's."""
    for path in map(Path, filter(None, (llm.model_path, llm.lora_path))):
        if (shard := _SHARD.search(path.name)) is None:
            yield path
        else:
            stem, parts = path.name[: shard.start()], range(1, int(shard[1]) + 1)
            yield from (path.with_name(f"{stem}-{n:05}-of-{shard[1]}.gguf") for n in parts)


class _Options(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def _ggml(name: str, result: type | None, *arguments: object) -> Any:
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


class GgufTokenizer:
    """Takes llama-cpp-python's `LlamaModel`. Decoding still works once that is closed.

    Attributes:
        metadata: The file's.
        context: How many tokens the model takes.
    """

    def __init__(self, model: LlamaModel) -> None:
        llama_cpp, vocabulary = library(), model.vocab
        self._model, self.metadata = model, model.metadata()
        self.vocab_size: int = model.n_vocab()
        architecture = self.metadata.get("general.architecture")
        self.context = float(self.metadata.get(f"{architecture}.context_length", "inf"))
        self.chat_template = self.metadata.get("tokenizer.chat_template")
        self.bos_token_id = _token_or_none(model.token_bos())
        self.eos_token_id = _token_or_none(model.token_eos())
        self.pad_token_id = _token_or_none(llama_cpp.llama_vocab_pad(vocabulary))
        self._pieces = _pieces(llama_cpp, vocabulary, self.vocab_size)
        kinds = [model.token_get_attr(token) for token in range(self.vocab_size)]

        def of_kind(wanted: int) -> list[int]:
            return [token for token, kind in enumerate(kinds) if kind & wanted]

        self.unk_token_id = next(iter(of_kind(llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN)), None)
        self.all_special_ids = of_kind(llama_cpp.LLAMA_TOKEN_ATTR_CONTROL)
        self.all_special_tokens = [self.decode([token]) for token in self.all_special_ids]
        self._special = frozenset(self.all_special_ids)
        added = of_kind(llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
        self._added = {self.decode([token]): token for token in added}

    @classmethod
    def load(cls, path: str) -> GgufTokenizer:
        """Without the file's weights."""
        llama_cpp = library()
        llama_cpp._logger.set_verbose(False)
        options = llama_cpp.llama_model_default_params()
        options.vocab_only = True
        return cls(llama_cpp._internals.LlamaModel(path_model=path, params=options, verbose=False))

    def __len__(self) -> int:
        return self.vocab_size

    def __call__(
        self, text: str, add_special_tokens: bool = True, **_: object
    ) -> dict[str, list[int]]:
        """The "input_ids" of `text`."""
        return {"input_ids": self.encode(text, add_special_tokens)}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A control token that is written in `text` stays one."""
        return list(self._model.tokenize(text.encode(), add_special_tokens, True))

    def decode(
        self, token_ids: Iterable[int], skip_special_tokens: bool = False, **_: object
    ) -> str:
        """The tokens' text, with U+FFFD for a broken character."""
        skipped = self._special if skip_special_tokens else ()
        known = range(self.vocab_size)  # an image's place in a prompt may hold any number
        pieces = (self._pieces[t] for t in map(int, token_ids) if t in known and t not in skipped)
        return b"".join(pieces).decode(errors="replace")

    def get_added_vocab(self) -> dict[str, int]:
        """Text -> id of the tokens that are never split, and are not special."""
        return self._added

    def get_chat_template(self) -> str | None:
        """The file's."""
        return self.chat_template

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, object]],
        *,
        add_generation_prompt: bool,
        chat_template: str | None = None,
        **options: object,
    ) -> list[int]:
        """The ids of a chat, as `create_chat_completion` would make them."""
        eos = "" if self.eos_token_id is None else self.decode([self.eos_token_id])
        bos = "" if self.bos_token_id is None else self.decode([self.bos_token_id])
        formatter = library().llama_chat_format.Jinja2ChatFormatter(
            chat_template or self.chat_template, eos, bos, add_generation_prompt
        )
        return self.encode(formatter(messages=messages, **options).prompt, False)


def _token_or_none(token: int) -> int | None:
    return None if token < 0 else token


def _pieces(llama_cpp: ModuleType, vocabulary: int, count: int) -> list[bytes]:
    pieces, room = [], ctypes.create_string_buffer(0)
    piece_of = llama_cpp.llama_token_to_piece
    for token in range(count):
        while (size := piece_of(vocabulary, token, room, len(room), 0, True)) < 0:
            room = ctypes.create_string_buffer(-size)
        pieces.append(ctypes.string_at(room, size))
    return pieces
