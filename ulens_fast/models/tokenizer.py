"""A model's own tokenizer, and the text of single tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from .anatomy import Anatomy

_MOST_HELD = 32  # tokens; a longer run of broken bytes is given out as it is


def text_tokenizer(given: Any) -> Any:
    """`given` if it is a tokenizer, or the one inside a multimodal processor."""
    for candidate in (given, getattr(given, "tokenizer", None)):
        if hasattr(candidate, "unk_token_id"):
            return candidate
    raise TypeError(f"Expected a transformers tokenizer, not {type(given).__name__}.")


def own_tokenizer(anatomy: Anatomy) -> Any:
    """The tokenizer saved with the model, or None if there is none."""
    from transformers import AutoTokenizer

    model = anatomy.model
    if not model.name_or_path:
        return None
    revision = getattr(model.config, "_commit_hash", None)
    for local in (True, False):  # even with every file cached, the Hub would be asked for more
        with contextlib.suppress(OSError, ValueError):
            tokenizer = AutoTokenizer.from_pretrained(
                model.name_or_path,
                revision=revision,
                local_files_only=local,
                trust_remote_code=False,
            )
            # With no tokenizer files, the result can be a tokenizer of special tokens only.
            if len(tokenizer) > len(tokenizer.all_special_ids):
                return tokenizer
    return None


def token_texts(tokenizer: Any, token_ids: Iterable[int]) -> list[str]:
    texts, ids = TokenTexts(tokenizer), list(map(int, token_ids))
    return [texts.next(token, place == len(ids)) for place, token in enumerate(ids, 1)]


class TokenTexts:
    """Gives each token its text, so that the pieces join up to the decoded sequence.

    A character split over several tokens goes to the token that completes it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Decoding after the previous piece's tokens keeps a leading space that would be dropped.
        self._before: list[int] = []
        self._held: list[int] = []

    def next(self, token_id: int, last: bool = False) -> str:
        self._held.append(token_id)
        text = self._decode(self._before + self._held)
        if text.endswith("\ufffd") and not last and len(self._held) < _MOST_HELD:
            return ""
        piece = text[len(self._decode(self._before)) :]
        self._before, self._held = self._held, []
        return piece

    def _decode(self, ids: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
            )
        )
