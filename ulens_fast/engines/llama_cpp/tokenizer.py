"""A GGUF file's vocabulary, with those methods of a transformers tokenizer that are used."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

from .loading import library


class GgufTokenizer:
    """Takes llama-cpp-python's `LlamaModel`. Decoding still works once that is closed.

    Attributes:
        metadata: The file's.
        context: How many tokens the model takes.
    """

    def __init__(self, model: Any) -> None:
        llama_cpp, vocabulary = library(), model.vocab
        self._model, self.metadata = model, model.metadata()
        self.vocab_size: int = model.n_vocab()
        architecture = self.metadata.get("general.architecture")
        self.context = float(self.metadata.get(f"{architecture}.context_length", "inf"))
        self.chat_template = self.metadata.get("tokenizer.chat_template")
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            None if token < 0 else token
            for token in (
                model.token_bos(),
                model.token_eos(),
                llama_cpp.llama_vocab_pad(vocabulary),
            )
        )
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

    def __call__(self, text: str, add_special_tokens: bool = True, **_: Any) -> dict[str, Any]:
        """The "input_ids" of `text`."""
        return {"input_ids": self.encode(text, add_special_tokens)}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A control token that is written in `text` stays one."""
        return list(self._model.tokenize(text.encode(), add_special_tokens, True))

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False, **_: Any) -> str:
        """The tokens' text, with U+FFFD for a broken character."""
        skipped = self._special if skip_special_tokens else ()
        known = range(self.vocab_size)  # an image's place in a prompt may hold any number
        pieces = (self._pieces[t] for t in map(int, token_ids) if t in known and t not in skipped)
        return b"".join(pieces).decode(errors="replace")

    def get_added_vocab(self) -> dict[str, int]:
        """Text -> id of the tokens that are never split, and are not special."""
        return self._added

    def get_chat_template(self) -> Any:
        """The file's."""
        return self.chat_template

    def apply_chat_template(
        self,
        messages: Sequence[Any],
        *,
        add_generation_prompt: bool,
        chat_template: str | None = None,
        **options: Any,
    ) -> list[int]:
        """The ids of a chat, as `create_chat_completion` would make them."""
        ends = (
            "" if t is None else self.decode([t]) for t in (self.eos_token_id, self.bos_token_id)
        )
        formatter = library().llama_chat_format.Jinja2ChatFormatter(
            chat_template or self.chat_template, *ends, add_generation_prompt
        )
        return self.encode(formatter(messages=messages, **options).prompt, False)


def _pieces(llama_cpp: Any, vocabulary: Any, count: int) -> list[bytes]:
    pieces, room = [], ctypes.create_string_buffer(0)
    for token in range(count):
        while (
            size := llama_cpp.llama_token_to_piece(vocabulary, token, room, len(room), 0, True)
        ) < 0:
            room = ctypes.create_string_buffer(-size)
        pieces.append(ctypes.string_at(room, size))
    return pieces
