"""Fitting a basis without forming the Jacobian."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from ..models.anatomy import Anatomy, UnsupportedModelError
from ..models.fingerprint import fingerprint
from ..models.rewired import differentiable
from ..models.tokenizer import text_tokenizer
from ..models.unembedding import token_cotangents
from .basis import inverse_norms, lowdin, require_independent, unit
from .corpus import PROMPT_TOKENS, CorpusLike, tokenize_corpus
from .files import digest, read_tensors, write_tensors
from .pullback import Pullback
from .words import WordsLike, WordTokens, tokenize_words

NORM_PROMPTS = 1
_ESTIMATOR_VERSION = 1  # part of every key: raise it when the same inputs give another basis
_CHECKPOINT_SECONDS = 15.0


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a fitted basis, and the key that names it."""

    anatomy: Anatomy
    block: int
    words: WordTokens
    prompts: list[list[int]]
    exact: bool
    weights: str

    @classmethod
    def of(
        cls,
        model: object,
        tokenizer: Any,
        words: WordsLike = None,
        corpus: CorpusLike = None,
        block: int | None = None,
        exact: bool = False,
    ) -> Recipe:
        anatomy = Anatomy.of(model)
        block = anatomy.readout_block(block)
        tokenizer = text_tokenizer(tokenizer)
        tokens = tokenize_words(words, tokenizer)
        require_independent(tokens.contrast, tokens.names)
        prompts = tokenize_corpus(corpus, tokenizer, int(min(PROMPT_TOKENS, anatomy.max_tokens)))
        largest = max(map(max, [tokens.token_ids, *prompts]))
        if largest >= anatomy.vocabulary:
            raise ValueError(
                f"The tokenizer gives id {largest}, but the model has {anatomy.vocabulary} "
                "tokens; pass the model's own tokenizer."
            )
        return cls(anatomy, block, tokens, prompts, exact, fingerprint(anatomy, tokens.token_ids))

    @property
    def key(self) -> str:
        # The tokenizer, words and corpus enter as what the fit sees of them: token ids.
        parts = [
            _ESTIMATOR_VERSION,
            self.weights,
            self.block,
            self.exact,
            self.words.names,
            self.words.token_ids,
            self.prompts,
        ]
        return digest(parts, {"contrast": self.words.contrast})[:32]

    def provenance(self) -> dict[str, Any]:
        return {
            "model": str(self.anatomy.model.name_or_path),
            "architecture": self.anatomy.architecture,
            "depth": self.anatomy.depth,
            "dtype": str(self.anatomy.model.dtype).removeprefix("torch."),
            "weights": self.weights,
            "estimator": "exact" if self.exact else "fast",
            "prompts": len(self.prompts),
            "word_tokens": len(self.words.token_ids),
            "dropped_words": self.words.dropped,
            "key": self.key,
        }


def fit_basis(recipe: Recipe, checkpoint: Path | None = None) -> torch.Tensor:
    """The basis [D, K]. Work is saved to `checkpoint` as it goes, and resumed from there."""
    try:
        with differentiable(recipe.anatomy.model):
            directions = _category_directions(recipe, checkpoint)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise UnsupportedModelError(
            f"Fitting needs a backward pass, which this model could not run ({error}). Fit on an "
            "unquantized copy or take a basis from a released lens, save it, and pass it as "
            "attach(model, space=Space.load(path))."
        ) from error
    return lowdin(directions, recipe.words.names)


def _category_directions(recipe: Recipe, checkpoint: Path | None) -> torch.Tensor:
    contrast, prompts = recipe.words.contrast, recipe.prompts
    cotangents = token_cotangents(recipe.anatomy, recipe.words.token_ids)
    # Every word is pulled back through the first prompts. Once that has given the words' norms,
    # a category is linear in its cotangents, and the other prompts need one pass for each.
    split = len(prompts) if recipe.exact else NORM_PROMPTS
    passes = len(cotangents) * len(prompts[:split]) + len(contrast) * len(prompts[split:])
    with _Sums(Pullback(recipe.anatomy, recipe.block), checkpoint, passes) as sums:
        words = sums.over("words", cotangents, prompts[:split])
        combined = (contrast * inverse_norms(words)) @ cotangents
        return contrast @ unit(words) + sums.over("categories", combined, prompts[split:])


class _Sums:
    """Named sums of v^T J over prompts, with a progress bar and a checkpoint."""

    def __init__(self, pullback: Pullback, checkpoint: Path | None, passes: int) -> None:
        self._pullback, self._checkpoint = pullback, checkpoint
        self._stages: dict[str, tuple[int, torch.Tensor]] = {}
        if checkpoint is not None:
            with contextlib.suppress(OSError, ValueError):
                done, totals = read_tensors(checkpoint, "checkpoint", 1)
                self._stages = {name: (done[name], totals[name]) for name in done}
        self._saved_at = time.monotonic()
        resumed = sum(done for done, _ in self._stages.values())
        self._bar = tqdm(
            desc="Fitting directions", total=passes, initial=resumed, unit="pass", smoothing=0.05
        )

    def over(self, name: str, cotangents: torch.Tensor, prompts: list[list[int]]) -> torch.Tensor:
        before, total = self._stages.get(name, (0, torch.zeros_like(cotangents)))
        for done, part in self._pullback.sweep(cotangents, prompts, before):
            total = total + part
            self._stages[name] = (done, total)  # one assignment, so Ctrl-C cannot split the pair
            self._bar.update(done - before)
            before = done
            if time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
                self._save()
        return total

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if self._checkpoint is not None and self._stages:
            done = {name: stage[0] for name, stage in self._stages.items()}
            totals = {name: stage[1] for name, stage in self._stages.items()}
            with contextlib.suppress(OSError):  # a full disk must not cost the fit itself
                write_tensors(self._checkpoint, "checkpoint", 1, done, totals)

    def __enter__(self) -> _Sums:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._bar.close()
        if error_type is not None:
            self._save()
