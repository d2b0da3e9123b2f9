"""Reading a space over texts that are given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..core.reading import Text, TextReading
from ..core.space import Space
from ..core.steps import project
from ..core.token_texts import token_texts
from .anatomy import Anatomy
from .batches import MAX_TOKENS, checked_ids, like_lengths, padding_of, require_unpadded
from .chat import prompt_ids
from .given_pass import given_pass
from .steering import steerings_for_a_call
from .tokenizer import text_tokenizer

_MOST_CHARACTERS = 16 * MAX_TOKENS


def read_texts(
    space: Space,
    model: Any,
    tokenizer: Any,
    texts: Sequence[Text],
    batch_tokens: int,
    backend: str = "auto",
) -> list[TextReading]:
    """See `Space.read`."""
    if isinstance(texts, (str, Mapping)):
        raise TypeError(f"texts must be a list of texts or of id lists, not {texts!r:.60}.")
    anatomy = Anatomy.of(model)
    space.require_match(anatomy.shape)
    tokenizer = None if tokenizer is None else text_tokenizer(tokenizer)
    ids = ids_of({f"Text {index}": text for index, text in enumerate(texts)}, anatomy, tokenizer)
    readings = {}
    for index, states in states_of(anatomy, space.block, ids, batch_tokens):
        readings[index] = TextReading(
            space.names,
            space.id,
            project(states, space.basis.to(states.device), backend).alignment.cpu().numpy().copy(),
            np.array(ids[index], dtype=np.int64),
            None if tokenizer is None else token_texts(tokenizer, ids[index]),
        )
    return [readings[index] for index in range(len(ids))]


def ids_of(texts: Mapping[str, Any], anatomy: Anatomy, tokenizer: Any) -> list[list[int]]:
    """The checked ids of each text, which may be ids already. Errors call a text by its key."""
    padding, limit = padding_of(anatomy, tokenizer), min(anatomy.max_tokens, MAX_TOKENS)
    found = []
    for name, text in texts.items():
        if isinstance(text, str):
            if tokenizer is None:
                raise ValueError(f"{name} needs a tokenizer; pass one, or give token ids.")
            if len(text) > _MOST_CHARACTERS:
                raise ValueError(f"{name} is over the limit of {_MOST_CHARACTERS:,} characters.")
            text = prompt_ids(tokenizer, text)
        found.append(ids := checked_ids(text, name, anatomy.vocabulary))
        require_unpadded(ids, name, padding)
        if len(ids) > limit:
            raise ValueError(f"{name} has {len(ids):,} tokens; the limit is {limit:,}.")
    return found


def states_of(
    anatomy: Anatomy, block: int, texts: Sequence[list[int]], batch_tokens: int
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields (index, states [T, D]) for each text. The blocks above `block` do not run."""
    module = anatomy.blocks[block]
    with steerings_for_a_call(anatomy.model) as steerings:
        for batch in like_lengths(list(map(len, texts)), batch_tokens, anatomy.rescales_after):
            rows = [torch.tensor(texts[index], device=anatomy.device) for index in batch]
            ids = pad_sequence(rows, batch_first=True)
            states, _ = given_pass(anatomy, ids, {block: module}, module, steerings, [ids.shape[1]])
            for index, row in zip(batch, states[block], strict=True):
                yield index, row[: len(texts[index])]
