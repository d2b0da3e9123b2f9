"""Categories of anchor and pole words, and the tokens that stand for them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..ops.result import MAX_DIRECTIONS
from ..user_files import parse_json, read_text, with_plain_keys
from .files import DATA

WordsLike = Mapping[str, Mapping[str, Sequence[str]]] | str | os.PathLike[str] | None

MAX_WORDS = 100_000
_SIDES = {"anchors": 1.0, "poles": -1.0}


@dataclass(frozen=True)
class WordTokens:
    """`contrast` [K, N] takes, for each category, the mean over anchors minus that over poles."""

    names: tuple[str, ...]
    token_ids: list[int]
    contrast: torch.Tensor
    dropped: list[str]


def tokenize_words(words: WordsLike, tokenizer: Any) -> WordTokens:
    """Keeps each word for which " word", or else "word", is one token."""
    categories = read_words(words)
    distinct = sorted({w for sides in categories.values() for side in sides.values() for w in side})
    if len(distinct) > MAX_WORDS:
        raise ValueError(f"{len(distinct):,} words is more than the limit of {MAX_WORDS:,}.")
    token_of = {}
    for prefix in ("", " "):  # the second overwrites the first
        encoded = tokenizer([prefix + word for word in distinct], add_special_tokens=False)
        for word, ids in zip(distinct, encoded["input_ids"], strict=True):
            if len(ids) == 1 and ids[0] != tokenizer.unk_token_id:
                token_of[word] = ids[0]

    token_ids = sorted(set(token_of.values()))
    column = {token: index for index, token in enumerate(token_ids)}
    contrast = [[0.0] * len(token_ids) for _ in categories]
    for row, (name, sides) in zip(contrast, categories.items(), strict=True):
        for side, sign in _SIDES.items():
            kept = [column[token_of[word]] for word in sides[side] if word in token_of]
            if not kept:
                raise ValueError(
                    f"Category {name!r} has no single-token word among its {side} "
                    f"{sides[side][:5]}; add words that this tokenizer keeps whole."
                )
            for index in kept:
                row[index] += sign / len(kept)
    return WordTokens(
        names=tuple(categories),
        token_ids=token_ids,
        contrast=torch.tensor(contrast, dtype=torch.float64),
        dropped=[word for word in distinct if word not in token_of],
    )


def read_words(words: WordsLike) -> dict[str, dict[str, list[str]]]:
    if words is None:
        words = DATA / "uncertainty_words.json"
    categories: object = words
    if isinstance(words, (str, os.PathLike)):
        categories = parse_json(read_text(Path(words)), f"The word file {words}")
    if not isinstance(categories, Mapping) or not 1 <= len(categories) <= MAX_DIRECTIONS:
        raise ValueError(
            f"words must map from 1 to {MAX_DIRECTIONS} category names to "
            f'{{"anchors": [...], "poles": [...]}}, not {categories!r:.80}.'
        )
    return {name: _read_sides(name, sides) for name, sides in categories.items()}


def _read_sides(name: object, given: object) -> dict[str, list[str]]:
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"A category's name must be text, not {name!r}.")
    sides = with_plain_keys(given, f"Category {name!r}")
    if sides.keys() != _SIDES.keys():
        raise ValueError(
            f'Category {name!r} must have the keys "anchors" and "poles" and no others, '
            f"not {given!r:.80}."
        )
    cleaned = {}
    for side, words in sides.items():
        if not isinstance(words, (list, tuple)) or not all(isinstance(w, str) for w in words):
            raise ValueError(
                f"The {side} of category {name!r} must be a list of words, not {words!r:.80}."
            )
        cleaned[side] = list(dict.fromkeys(word.strip() for word in words if word.strip()))
        if not cleaned[side]:
            raise ValueError(f"Category {name!r} has no {side}; it needs words on both sides.")
    return cleaned
