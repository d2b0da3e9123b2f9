"""Categories of anchor and pole words, their tokens, and the directions that they give."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..core.space import Space, WordsLike
from ..files.text import parse_json, read_text, read_yaml, with_plain_keys
from ..models.anatomy import Anatomy
from ..ops.arguments import MAX_DIRECTIONS
from .corpus import DATA

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Below this ratio of singular values, rounding noise would choose a direction.
_INDEPENDENT_ABOVE = 1e-4

SHIPPED = {"uncertainty": "uncertainty_words.json", "emotions": "emotion_words.yaml"}
MAX_WORDS = 100_000
_SIDES = {"anchors": 1.0, "poles": -1.0}

Words = dict[str, dict[str, list[str]]]


def unit(rows: torch.Tensor) -> torch.Tensor:
    """Each row over its length; a row of zeros stays one."""
    return rows * inverse_norms(rows)[..., None]


def inverse_norms(rows: torch.Tensor) -> torch.Tensor:
    """One over each row's length, or 0 for a row of zeros."""
    norms = rows.norm(dim=-1)
    return torch.where(norms > 0, 1 / norms, 0)


def _require_independent(rows: torch.Tensor, names: Sequence[str]) -> None:
    """Raises if the categories' rows [K, N] are linearly dependent, and names those involved."""
    for name, row in zip(names, rows, strict=True):
        if not row.norm() > 1e-12:
            raise ValueError(
                f"The anchors and poles of category {name!r} cancel, so it has no direction."
            )
    directions = unit(rows)
    values, vectors = torch.linalg.eigh(directions @ directions.T)
    if values[0] < _INDEPENDENT_ABOVE**2 * values[-1]:
        involved = [name for name, w in zip(names, vectors[:, 0], strict=True) if w.abs() > 0.01]
        raise ValueError(
            f"The categories {involved} are linearly dependent; drop one or change its words."
        )


def nearest_orthonormal(directions: torch.Tensor) -> torch.Tensor:
    """B (B^T B)^(-1/2) as [..., D, K], where B's columns are the unit `directions` [..., K, D]."""
    left, _, right = torch.linalg.svd(unit(directions).mT, full_matrices=False)
    basis: torch.Tensor = left @ right
    return basis


def lowdin(directions: torch.Tensor, names: Sequence[str]) -> torch.Tensor:
    """`nearest_orthonormal` for the categories' `directions` [K, D], which must be independent."""
    _require_independent(directions, names)
    return nearest_orthonormal(directions)


def space_along(
    directions: torch.Tensor, names: Sequence[str], block: int, provenance: Mapping[str, object]
) -> Space:
    """The space nearest to the categories' `directions` [K, D], which records their cosines."""
    basis, units = lowdin(directions, names), unit(directions)
    cosines = (units @ units.T).round(decimals=6).tolist()
    return Space(basis, names, block, {**provenance, "cosines": cosines})


@dataclass(frozen=True)
class WordTokens:
    """`contrast` [K, N] takes, for each category, the mean over anchors minus that over poles."""

    names: tuple[str, ...]
    token_ids: list[int]
    contrast: torch.Tensor
    dropped: list[str]

    def provenance(self) -> dict[str, object]:
        """What a space records of its words."""
        return {"word_tokens": len(self.token_ids), "dropped_words": self.dropped}


def words_for(anatomy: Anatomy, words: WordsLike, tokenizer: PreTrainedTokenizerBase) -> WordTokens:
    """As `tokenize_words`, once the tokens are known to be the model's."""
    tokens = tokenize_words(words, tokenizer)
    anatomy.require_tokens([tokens.token_ids])
    return tokens


def tokenize_words(words: WordsLike, tokenizer: PreTrainedTokenizerBase) -> WordTokens:
    """The words that are one token each, and how they make up the categories."""
    categories = read_words(words)
    distinct = sorted({w for sides in categories.values() for side in sides.values() for w in side})
    if len(distinct) > MAX_WORDS:
        raise ValueError(f"{len(distinct):,} words is more than the limit of {MAX_WORDS:,}.")
    token_of = single_tokens(distinct, tokenizer)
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
    tokens = WordTokens(
        names=tuple(categories),
        token_ids=token_ids,
        contrast=torch.tensor(contrast, dtype=torch.float64),
        dropped=[word for word in distinct if word not in token_of],
    )
    _require_independent(tokens.contrast, tokens.names)
    return tokens


def single_tokens(words: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """The token of each word for which " word", or else "word", is one token."""
    token_of = {}
    for prefix in ("", " "):  # the second overwrites the first
        encoded = tokenizer([prefix + word for word in words], add_special_tokens=False)
        for word, ids in zip(words, encoded["input_ids"], strict=True):
            if len(ids) == 1 and ids[0] != tokenizer.unk_token_id:
                token_of[word] = ids[0]
    return token_of


def read_words(words: WordsLike) -> Words:
    """Checked categories from a mapping, a file or a shipped set's name. None gives uncertainty."""
    categories: object = DATA / SHIPPED["uncertainty"] if words is None else words
    if isinstance(categories, (str, os.PathLike)):
        categories = _read_file(categories)
    if not isinstance(categories, Mapping) or not 1 <= len(categories) <= MAX_DIRECTIONS:
        raise ValueError(
            f"words must map from 1 to {MAX_DIRECTIONS} category names to "
            f'{{"anchors": [...], "poles": [...]}}, not {categories!r:.80}.'
        )
    return {name: _read_sides(name, sides) for name, sides in categories.items()}


def _read_file(name: str | os.PathLike[str]) -> object:
    path = Path(name)
    if not path.is_file():
        if name not in SHIPPED:
            raise FileNotFoundError(
                f"There is no word file {str(name)!r:.80}, and the shipped sets are {[*SHIPPED]}."
            )
        path = DATA / SHIPPED[str(name)]
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_yaml(path, only_text=True)
    return parse_json(read_text(path), f"The word file {name} (not named .yaml)")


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
        words = [] if words in (None, "") else words
        odd = [words]
        if isinstance(words, (list, tuple)):
            odd = [word for word in words if not isinstance(word, str)]
        if odd:
            hint = "; put a word such as no or false in quotes" if isinstance(odd[0], bool) else ""
            raise ValueError(
                f"The {side} of category {name!r} must be a list of words, "
                f"not {odd[0]!r:.80}{hint}."
            )
        cleaned[side] = list(dict.fromkeys(word.strip() for word in words if word.strip()))
        if not cleaned[side]:
            raise ValueError(f"Category {name!r} has no {side}; it needs words on both sides.")
    return cleaned
