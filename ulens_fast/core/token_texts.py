"""The text of tokens. A tokenizer is anything with transformers' `decode`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_MOST_HELD = 32  # tokens; a longer run of broken bytes is given out as it is


def decode(tokenizer: Any, token_ids: Iterable[int], special: bool = True) -> str:
    """The exact text of some tokens, with or without the special ones."""
    options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(list(token_ids), **options))


def added_tokens(tokenizer: Any) -> dict[str, int]:
    """Text -> id of the tokens that are never split."""
    special = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
    # Mistral's own tokenizers have special tokens only.
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    return {**special, **added}


def token_texts(tokenizer: Any, token_ids: Iterable[int]) -> list[str]:
    """Each token's text, as `TokenTexts` gives it."""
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
        """The text that this token adds. The `last` one gives out any bytes that are left."""
        self._held.append(token_id)
        text = decode(self._tokenizer, self._before + self._held)
        if text.endswith("\ufffd") and not last and len(self._held) < _MOST_HELD:
            return ""
        piece = text[len(decode(self._tokenizer, self._before)) :]
        self._before, self._held = self._held, []
        return piece
