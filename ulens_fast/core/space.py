"""`Space`: an orthonormal basis for one block of one model, and the sketch by which it is known."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..files.formats import (
    Fields,
    Format,
    digest,
    pack_floats,
    read_tensors,
    unpack_floats,
    write_tensors,
)
from ..limits import MAX_DIRECTIONS
from .reading import BATCH_TOKENS, Floats, Text, TextReading
from .thinking import Tokenizer

if TYPE_CHECKING:  # the commands that only read files start far sooner without torch
    import torch
    from torch import nn

WordsLike = Mapping[str, Mapping[str, Sequence[str]]] | str | os.PathLike[str] | None
CorpusLike = Iterable[str] | str | os.PathLike[str] | None

FORMAT = Format("space", 1)
_ORTHONORMAL_WITHIN = 1e-3
_PROJECTIONS = 64
# Distances between two unit directions. Refits of one recipe may stop at different passages, and
# lie within half of the first limit. Without a recipe, only rounding passes: a sampled fit and the
# full one, at a cosine near 0.995, are twice as far apart as the second limit.
_OF_ONE_RECIPE, _OF_ROUNDING = 0.2, 0.05


@dataclass(frozen=True)
class Sketch:
    """A basis seen along fixed random vectors, which keeps distances to within about a fifth.

    Attributes:
        layout: A digest of the space's names, block and width.
        recipe: A digest of the model, words, corpus and estimator of its fit, if known.
        directions: K rows of projections, in hundredths.
    """

    layout: str
    recipe: str | None
    directions: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, space: Space) -> Sketch:
        """The sketch of this space."""
        basis = space._basis
        # A hash, unlike a library's generator, gives the same signs in every release.
        drawn = hashlib.shake_256(b"ulens_fast").digest(len(basis) * _PROJECTIONS // 8)
        signs = 2.0 * np.unpackbits(np.frombuffer(drawn, np.uint8)).reshape(len(basis), -1) - 1
        directions = (100 * basis.T @ signs).round().astype(int).tolist()
        layout = digest([list(space.names), space.block, len(basis)], {})[:16]
        return cls(layout, space.provenance.get("recipe"), tuple(map(tuple, directions)))

    @classmethod
    def from_dict(cls, saved: Fields) -> Sketch:
        """The inverse of `dataclasses.asdict`."""
        directions = np.array(saved["directions"], dtype=np.int16).reshape(-1, _PROJECTIONS)
        rows = tuple(map(tuple, directions.tolist()))
        return cls(str(saved["layout"]), saved.get("recipe"), rows)

    def matches(self, other: Sketch) -> bool:
        """Whether the two spaces are fits of one recipe, or differ by no more than rounding."""
        if self.layout != other.layout or len(self.directions) != len(other.directions):
            return False
        one_recipe = self.recipe is not None and self.recipe == other.recipe
        limit = _OF_ONE_RECIPE if one_recipe else _OF_ROUNDING
        distances = map(math.dist, self.directions, other.directions)
        return max(distances, default=math.inf) <= limit * 100 * math.sqrt(_PROJECTIONS)


class ModelShape(NamedTuple):
    """What a space must agree with in a model."""

    architecture: str
    width: int
    depth: int


class Space:
    """Named directions in the output of one block. It is a value; `fit` makes one for a model.

    Args:
        basis: [D, K] with orthonormal columns, K from 1 to 32. It is copied as float32.
        names: One for each column.
        block: The block whose output is read, counted from zero.
        provenance: How it was made. Its "architecture" and "depth", where present, must match
            any model that the space is used with.

    Example:
        Space.fit(model, tokenizer).save("space.safetensors")
        lens = attach(model, space="space.safetensors")
    """

    def __init__(
        self,
        basis: torch.Tensor | ArrayLike,
        names: Sequence[str],
        block: int,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        self._basis = _checked_basis(basis)
        self._names = tuple(names)
        columns = self._basis.shape[1]
        are_texts = not isinstance(names, str) and all(isinstance(n, str) for n in self._names)
        if not are_texts or len(self._names) != columns or len(set(self._names)) != columns:
            raise ValueError(f"The basis needs {columns} distinct names, not {names!r}.")
        if isinstance(block, bool) or not isinstance(block, int) or block < 0:
            raise ValueError(f"block must be a zero-based integer, not {block!r}.")
        self._block = block
        self._id = digest([self._names, block], {"basis": self._basis})[:16]
        self.provenance = dict(provenance or {})

    @property
    def basis(self) -> torch.Tensor:
        """A copy of the basis [D, K], on the CPU."""
        import torch

        return torch.from_numpy(self._basis.copy())

    @property
    def names(self) -> tuple[str, ...]:
        """The directions' names, in the order of the basis's columns."""
        return self._names

    @property
    def block(self) -> int:
        """The block whose output is read, counted from zero."""
        return self._block

    @property
    def id(self) -> str:
        """A digest of the basis, names and block. Traces carry it as `space_id`."""
        return self._id

    @cached_property
    def sketch(self) -> Sketch:
        """What a policy knows a refit of this space by, though its `id` differs."""
        return Sketch.of(self)

    @classmethod
    def fit(
        cls,
        model: nn.Module,
        tokenizer: Tokenizer,
        *,
        words: WordsLike = None,
        corpus: CorpusLike = None,
        block: int | None = None,
        full: bool = False,
        exact: bool = False,
    ) -> Space:
        """Fits a space, or loads it if these weights, words and corpus were fitted before.

        A fit reads passages in a fixed random order, 16 at least, until two halves of them give
        bases that agree to a cosine of 0.97. `provenance` has the `prompts` that it read, their
        `agreement`, and whether it `converged` or ran out of passages first.

        A fit sizes its batches to free memory, and resumes if it was interrupted. It works under
        `no_grad` and `inference_mode`, and leaves parameters, gradients, modes and the random state
        as they were.

        Args:
            model: A transformers causal language model.
            tokenizer: Its tokenizer.
            words: Name -> {"anchors": [...], "poles": [...]}, a YAML or JSON file of that, or
                "emotions". By default, the four kinds of doubt. Words that are not one token are
                dropped, and listed in `provenance["dropped_words"]`.
            corpus: What to average the Jacobian over: texts, a .txt file with one on each line, or
                a .jsonl file with a "text" field. Those under 18 tokens are skipped.
            block: By default, the one two thirds of the way up.
            full: Read every passage, and measure every word's norm on the longest. The bundled
                spaces are such fits. The default gives one too, if it was cached first.
            exact: Pull every word back through every passage, in 45 times the passes of `full`.

        Raises:
            UnsupportedModelError: If the model's gradient cannot be had, or is not true. Such a
                model needs a space that was fitted on another copy.
        """
        blocks = None if block is None else [block]
        [space] = cls.fit_blocks(
            model, tokenizer, blocks, words=words, corpus=corpus, full=full, exact=exact
        )
        return space

    @classmethod
    def fit_blocks(
        cls,
        model: nn.Module,
        tokenizer: Tokenizer,
        blocks: Iterable[int] | None,
        *,
        words: WordsLike = None,
        corpus: CorpusLike = None,
        full: bool = False,
        exact: bool = False,
    ) -> list[Space]:
        """As `fit`, with a space for each of `blocks` in rising order, from the same passes.

        It goes on until every block has converged.
        """
        import torch

        from ..fitting.fit import Recipe, cached_spaces

        with torch.device("cpu"):  # whatever default device the caller has set
            return cached_spaces(Recipe.of(model, tokenizer, words, corpus, blocks, exact, full))

    @classmethod
    def from_lens(
        cls,
        lens: Any,
        model: nn.Module,
        tokenizer: Tokenizer,
        *,
        words: WordsLike = None,
        block: int | None = None,
        gain: str = "applied",
    ) -> Space:
        """The space that a whole J-lens gives for some words.

        Args:
            lens: A `JacobianLens`, or anything that `JacobianLens.load` takes.
            model: The model that the lens was fitted on.
            tokenizer: Its tokenizer.
            words: As in `fit`.
            block: By default the lens's only block, or else the model's readout block.
            gain: "stored" takes the final norm's weight as it stands, as the paper's code does.
        """
        from ..fitting.jacobian import space_from_lens

        return space_from_lens(lens, model, tokenizer, words, block, gain)

    def read(
        self,
        model: nn.Module,
        tokenizer: Tokenizer | None,
        texts: Sequence[Text],
        *,
        batch_tokens: int = BATCH_TOKENS,
    ) -> list[TextReading]:
        """Reads given texts token by token, without generating.

        Args:
            model: A model that the space suits.
            tokenizer: Its tokenizer, or None if the texts are ids.
            texts: Each is a string or unpadded token ids. No chat template is applied.
            batch_tokens: How many tokens one forward pass may take.
        """
        from ..models.given import read_texts

        return read_texts(self, model, tokenizer, texts, batch_tokens)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file with a checksum, whole or not at all."""
        write_tensors(Path(path), FORMAT, self._header(), {"basis": self._basis})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Space:
        """Opens what `save` wrote. Raises ValueError for a damaged or foreign file."""
        header, tensors = read_tensors(Path(path), FORMAT)
        try:
            return cls(tensors["basis"], header["names"], header["block"], header["provenance"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a valid space: {error}") from None

    def to_dict(self) -> Fields:
        """The whole space as plain JSON values, for a file that carries it."""
        return {**self._header(), "basis": pack_floats(self._basis)}

    @classmethod
    def from_dict(cls, saved: Fields) -> Space:
        """The inverse of `to_dict`."""
        basis = unpack_floats(saved["basis"]).reshape(-1, len(saved["names"]))
        return cls(basis, saved["names"], saved["block"], saved["provenance"])

    def _header(self) -> Fields:
        return {"names": self._names, "block": self._block, "provenance": self.provenance}

    def require_scorable(self) -> None:
        """Raises unless the space has the two directions or more that a cone takes."""
        if len(self._names) < 2:
            raise ValueError("A score needs a space of two directions or more; this one has one.")

    def require_match(self, model: ModelShape) -> None:
        """Raises unless the space suits this architecture, width and depth."""
        known = {**self.provenance, "width": len(self._basis)}
        if found := differences(known, self._block, model):
            raise ValueError(
                f"This space is for another model: it has {found}. "
                "Fit one for this model with Space.fit."
            )

    def __repr__(self) -> str:
        return f"Space(names={self._names}, block={self._block}, width={len(self._basis)})"


SpaceLike = Space | str | os.PathLike[str]


def space_for(given: SpaceLike, model: ModelShape | None) -> Space:
    """`given`, loaded if it is a file, once it is known to suit any `model`."""
    if not isinstance(given, (Space, str, os.PathLike)):
        raise TypeError(f"Expected a Space or its file, not {type(given).__name__}.")
    space = given if isinstance(given, Space) else Space.load(given)
    if model is not None:
        space.require_match(model)
    return space


def differences(known: Mapping[str, object], block: int, model: ModelShape) -> str:
    """How what is `known` of a space or lens at `block` fails to suit a model, if at all."""
    found = [
        f"{quantity} {known[quantity]}, but the model has {getattr(model, quantity)}"
        for quantity in ("architecture", "width", "depth")
        if quantity in known and known[quantity] != getattr(model, quantity)
    ]
    if block >= model.depth:
        found.append(f"block {block}, but the model has {model.depth} blocks")
    return "; ".join(found)


def _checked_basis(given: Any) -> Floats:
    values = given.detach().cpu().float().numpy() if hasattr(given, "detach") else given
    basis = np.array(values, np.float32, order="C")
    if basis.ndim != 2 or not 1 <= basis.shape[1] <= MAX_DIRECTIONS:
        raise ValueError(
            f"basis must have shape [D, K] with K from 1 to {MAX_DIRECTIONS}, "
            f"not {list(basis.shape)}."
        )
    wide = basis.astype(np.float64)
    with np.errstate(invalid="ignore"):  # an infinity is refused below
        error = np.abs(wide.T @ wide - np.eye(basis.shape[1])).max()
    if not error <= _ORTHONORMAL_WITHIN:
        raise ValueError(
            f"The columns of basis must be orthonormal, but U^T U is off the identity by "
            f"{error:.2g}; torch.linalg.qr makes them so."
        )
    return basis
