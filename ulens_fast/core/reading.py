"""A space's readings, and taking them over text that is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from ..models.anatomy import Anatomy, state_of
from ..models.batches import MAX_TOKENS, checked_ids, like_lengths, require_unpadded
from ..models.passes import evaluating, up_to
from ..models.steering import steered_pass
from ..models.tokenizer import text_tokenizer, token_texts
from ..ops import fused_readout

if TYPE_CHECKING:
    from .space import Space

Floats = NDArray[np.float32]
Text = str | Sequence[int]
Texts = Sequence[Text]

_MOST_CHARACTERS = 16 * MAX_TOKENS


@dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """One space's reading of T states. `reading[name]` is that direction's alignment [T]."""

    names: tuple[str, ...]
    space_id: str
    alignment: Floats  # [T, K]

    @cached_property
    def cone(self) -> Floats:
        return cones_of(self.alignment)

    @cached_property
    def shares(self) -> Floats:
        return shares_of(self.alignment)

    def __getitem__(self, name: str) -> Floats:
        if name not in self.names:
            raise KeyError(f"The space has no {name!r:.60}; it has {list(self.names)}.")
        return self.alignment[:, self.names.index(name)]

    def __len__(self) -> int:
        return len(self.alignment)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(names={self.names}, length={len(self)})"


@dataclass(frozen=True, eq=False, repr=False)
class TextReading(Reading):
    """Row i is of the state that has read token i."""

    token_ids: NDArray[np.int64]
    tokens: list[str] | None


def shares_of(alignment: Floats) -> Floats:
    """Each direction's share for alignments [..., K]. In NumPy, which costs a server far less."""
    parts = _strengths(alignment)
    shares: Floats = (parts / parts.sum(-1, keepdims=True)).astype(np.float32)
    return shares


def cones_of(alignment: Floats) -> Floats:
    cones: Floats = np.linalg.norm(_strengths(alignment), axis=-1).astype(np.float32)
    return cones


def _strengths(alignment: Floats) -> NDArray[np.float64]:
    exact = alignment.astype(np.float64)
    lengths = np.sqrt((exact * exact).sum(-1, keepdims=True) / exact.shape[-1])
    parts: NDArray[np.float64] = np.log1p(np.exp(exact / np.maximum(lengths, 1e-300)))
    return parts


def read_texts(
    space: Space,
    anatomy: Anatomy,
    tokenizer: Any,
    texts: Texts,
    batch_tokens: int,
    backend: str = "auto",
) -> list[TextReading]:
    if isinstance(texts, (str, Mapping)):
        raise TypeError(f"texts must be a list of texts or of id lists, not {texts!r:.60}.")
    space.require_match(anatomy)
    tokenizer = None if tokenizer is None else text_tokenizer(tokenizer)
    ids = [ids_of(text, f"Text {index}", anatomy, tokenizer) for index, text in enumerate(texts)]
    readings = {}
    for index, states in states_of(anatomy, space.block, ids, batch_tokens):
        states = states.float() if states.dtype is torch.float64 else states
        no_logits, basis = states.new_zeros(len(states), 1), space.basis.to(states.device)
        readings[index] = TextReading(
            space.names,
            space.id,
            fused_readout(no_logits, states, basis, backend=backend).alignment.cpu().numpy().copy(),
            np.array(ids[index], dtype=np.int64),
            None if tokenizer is None else token_texts(tokenizer, ids[index]),
        )
    return [readings[index] for index in range(len(ids))]


def ids_of(text: Any, name: str, anatomy: Anatomy, tokenizer: Any) -> list[int]:
    if isinstance(text, str):
        if tokenizer is None:
            raise ValueError(f"{name} needs a tokenizer; pass one, or give token ids.")
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(f"{name} is over the limit of {_MOST_CHARACTERS:,} characters.")
        # A chat template writes the opening token itself, and it must not stand twice.
        opened = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        text = tokenizer(text, add_special_tokens=not opened, verbose=False)["input_ids"]
    ids = checked_ids(text, name, anatomy.vocabulary)
    require_unpadded(ids, name, anatomy, tokenizer)
    if len(ids) > (limit := min(anatomy.max_tokens, MAX_TOKENS)):
        raise ValueError(f"{name} has {len(ids):,} tokens; the limit is {limit:,}.")
    return ids


def states_of(
    anatomy: Anatomy, block: int, texts: Sequence[list[int]], batch_tokens: int
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields (index, states [T, D]) for each text. The blocks above `block` do not run."""
    for batch in like_lengths(list(map(len, texts)), batch_tokens, anatomy.rescales_after):
        # Padded on the right, where a causal model needs no mask.
        rows = [torch.tensor(texts[index], device=anatomy.device) for index in batch]
        ids = pad_sequence(rows, batch_first=True)
        with (
            torch.no_grad(),
            evaluating(anatomy.model),
            steered_pass(anatomy.model, [ids.shape[1]], ids.shape[1]),
        ):
            kept = state_of(up_to(anatomy, anatomy.blocks[block], {})(input_ids=ids))
        for index, states in zip(batch, kept, strict=True):
            yield index, states[: len(texts[index])]
