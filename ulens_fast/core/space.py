"""`Space`: an orthonormal basis for one block of one model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from ..files.tensors import digest, read_tensors, write_tensors
from ..fitting.basis import lowdin, unit
from ..fitting.corpus import CorpusLike
from ..fitting.words import WordsLike, words_for
from ..models.anatomy import Anatomy, differences
from ..models.batches import BATCH_TOKENS
from ..models.passes import backward_passes
from ..models.tokenizer import text_tokenizer
from ..models.unembedding import token_cotangents
from ..ops.result import MAX_DIRECTIONS

if TYPE_CHECKING:
    from ..fitting.jacobian.lens import LensLike
    from .reading import TextReading, Texts

FORMAT_VERSION = 1
_ORTHONORMAL_WITHIN = 1e-3


class Space:
    """A float32 `basis` [D, K] with one name for each column, read at the output of `block`.

    `provenance` records how it was made. Its "architecture" and "depth", where present, must
    match any model that the space is used with.
    """

    def __init__(
        self,
        basis: Any,
        names: Sequence[str],
        block: int,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        self._basis = _checked_basis(basis)
        self._names = tuple(names)
        columns = self._basis.shape[1]
        if (
            isinstance(names, str)
            or not all(isinstance(name, str) for name in self._names)
            or not len(self._names) == len(set(self._names)) == columns
        ):
            raise ValueError(f"The basis needs {columns} distinct names, not {names!r}.")
        if isinstance(block, bool) or not isinstance(block, int) or block < 0:
            raise ValueError(f"block must be a zero-based integer, not {block!r}.")
        self._block = block
        self._id = digest([self._names, block], {"basis": self._basis})[:16]
        self.provenance = dict(provenance or {})

    @property
    def basis(self) -> torch.Tensor:
        """A copy of the basis [D, K], on the CPU."""
        return self._basis.clone()

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    @property
    def block(self) -> int:
        return self._block

    @property
    def id(self) -> str:
        """A digest of the basis, names and block. Traces carry it as `space_id`."""
        return self._id

    @classmethod
    def fit(
        cls,
        model: Any,
        tokenizer: Any,
        *,
        words: WordsLike = None,
        corpus: CorpusLike = None,
        block: int | None = None,
        exact: bool = False,
    ) -> Space:
        """Fits a space, or loads it if these weights, words and corpus were fitted before.

        `words` maps each name to {"anchors": [...], "poles": [...]}, or is a YAML or JSON file of
        that, or "emotions". `corpus` is a list of texts, or a .txt or .jsonl file. `exact` pulls
        every word back through every passage, which takes 45 times as many passes by default.
        """
        blocks = [Anatomy.of(model).readout_block(block)]
        return cls.fit_blocks(model, tokenizer, blocks, words=words, corpus=corpus, exact=exact)[0]

    @classmethod
    def fit_blocks(
        cls,
        model: Any,
        tokenizer: Any,
        blocks: Iterable[int],
        *,
        words: WordsLike = None,
        corpus: CorpusLike = None,
        exact: bool = False,
    ) -> list[Space]:
        """As `fit`, with a space for each block in rising order, from the same backward passes."""
        from ..fitting.cache import cached_spaces
        from ..fitting.fit import Recipe

        with torch.device("cpu"):  # whatever default device the caller has set
            return cached_spaces(Recipe.of(model, tokenizer, words, corpus, blocks, exact))

    @classmethod
    def from_lens(
        cls,
        lens: LensLike,
        model: Any,
        tokenizer: Any,
        *,
        words: WordsLike = None,
        block: int | None = None,
        gain: str = "applied",
    ) -> Space:
        """The space that a `JacobianLens` gives, or anything that `JacobianLens.load` takes.

        `block` defaults to the lens's only block, or else to the model's readout block.
        `gain="stored"` takes the final norm's weight as it stands, as the paper's code does.
        """
        from ..fitting.jacobian.lens import one_block

        if gain not in ("applied", "stored"):
            raise ValueError(f'gain must be "applied" or "stored", not {gain!r:.60}.')
        anatomy = Anatomy.of(model)
        with torch.device("cpu"):
            tokens = words_for(anatomy, words, text_tokenizer(tokenizer))
            lens = one_block(lens, anatomy, block)
            with backward_passes(anatomy.model, "Load its head unquantized."):
                cotangents = token_cotangents(anatomy, tokens.token_ids, gain == "stored")
            [block] = lens.blocks
            provenance = {
                **anatomy.provenance(),
                "estimator": "r-lens" if lens.provenance.get("r_lens") else "lens",
                "gain": gain,
                "prompts": lens.n_prompts,
                **tokens.provenance(),
            }
            directions = tokens.contrast @ unit(cotangents @ lens[block].double())
            return space_along(directions, tokens.names, block, provenance)

    def read(
        self, model: Any, tokenizer: Any, texts: Texts, *, batch_tokens: int = BATCH_TOKENS
    ) -> list[TextReading]:
        """Each text's readings by token read, without generating. A text may be token ids."""
        from .reading import read_texts

        return read_texts(self, Anatomy.of(model), tokenizer, texts, batch_tokens)

    def save(self, path: str | os.PathLike[str]) -> None:
        header = {"names": self._names, "block": self._block, "provenance": self.provenance}
        write_tensors(Path(path), "space", FORMAT_VERSION, header, {"basis": self._basis})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Space:
        header, tensors = read_tensors(Path(path), "space", FORMAT_VERSION)
        try:
            return cls(tensors["basis"], header["names"], header["block"], header["provenance"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a valid space: {error}") from None

    def require_scorable(self) -> None:
        if len(self._names) < 2:
            raise ValueError("A score needs a space of two directions or more; this one has one.")

    def require_match(self, anatomy: Anatomy | SimpleNamespace) -> None:
        """Raises unless the space suits this architecture, width and depth."""
        known = {**self.provenance, "width": len(self._basis)}
        if found := differences(known, self._block, anatomy):
            raise ValueError(
                f"This space is for another model: it has {found}. "
                "Fit one for this model with Space.fit."
            )

    def __repr__(self) -> str:
        return f"Space(names={self._names}, block={self._block}, width={len(self._basis)})"


SpaceLike = Space | str | os.PathLike[str]


def space_for(given: SpaceLike, anatomy: Anatomy) -> Space:
    """`given`, loaded if it is a file, once it is known to suit the model."""
    if not isinstance(given, (Space, str, os.PathLike)):
        raise TypeError(f"Expected a Space or its file, not {type(given).__name__}.")
    space = given if isinstance(given, Space) else Space.load(given)
    space.require_match(anatomy)
    return space


def space_along(
    directions: torch.Tensor, names: Sequence[str], block: int, provenance: Mapping[str, Any]
) -> Space:
    """The space nearest to the categories' `directions` [K, D], which records their cosines."""
    basis, units = lowdin(directions, names), unit(directions)
    cosines = (units @ units.T).round(decimals=6).tolist()
    return Space(basis, names, block, {**provenance, "cosines": cosines})


def _checked_basis(given: Any) -> torch.Tensor:
    basis = torch.as_tensor(given).detach().to("cpu", torch.float32, copy=True).contiguous()
    if basis.ndim != 2 or not 1 <= basis.shape[1] <= MAX_DIRECTIONS:
        raise ValueError(
            f"basis must have shape [D, K] with K from 1 to {MAX_DIRECTIONS}, "
            f"not {list(basis.shape)}."
        )
    gram = basis.double().T @ basis.double()
    error = (gram - torch.eye(len(gram), device="cpu")).abs().max()
    if not error <= _ORTHONORMAL_WITHIN:
        raise ValueError(
            f"The columns of basis must be orthonormal, but U^T U is off the identity by "
            f"{error:.2g}; torch.linalg.qr makes them so."
        )
    return basis
