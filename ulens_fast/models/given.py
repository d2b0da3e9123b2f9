"""Running a model over tokens that a caller gives, and reading a space over them."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from ..core.flags import Padding
from ..core.reader import project
from ..core.reading import Text, TextReading
from ..core.space import Space
from ..core.thinking import Tokenizer, token_texts
from .anatomy import BLOCK_DID_NOT_RUN, Anatomy, BlockOutput, UnsupportedModelError, state_of
from .chat import prompt_ids
from .passes import evaluating, up_to
from .steering import Steered
from .tokenizer import text_tokenizer

if TYPE_CHECKING:
    from transformers import Cache

MAX_TOKENS = 2**22  # of one sequence
_MOST_CHARACTERS = 16 * MAX_TOKENS
_CHUNK = 1024  # positions
# A cache's layers that hold only keys and values, which they never change in place, or nothing.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


def like_lengths(lengths: list[int], batch_tokens: int, alone_after: float) -> Iterator[list[int]]:
    """Yields groups of like length, longest first, each within `batch_tokens` once padded."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        longest = lengths[batch[0]] if batch else 0
        full = longest * (len(batch) + 1) > batch_tokens
        if batch and (full or longest > min(2 * lengths[index] + 16, alone_after)):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def checked_ids(given: object, what: str, vocabulary: int) -> list[int]:
    """`given` as a list, once it is known to hold a model's token ids. Errors name it `what`."""
    ids = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    if ids.shape == (0,):
        raise ValueError(f"{what} is empty; it needs at least one token.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise TypeError(f"{what} must be a list of token ids, not {given!r:.60}.")
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(f"{what} holds id {outside[0]}, but the model has {vocabulary} tokens.")
    return list(ids.tolist())


def require_unpadded(ids: list[int], what: str, padding: Padding) -> None:
    """Raises ValueError for a prompt or text that starts or ends with padding."""
    if end := padding.padded_end(ids):
        raise ValueError(
            f"{what} {end} with padding (id {ids[0 if end == 'starts' else -1]}), which the model "
            "would read as text. Pass each prompt without it: ids[attention_mask.bool()]."
        )


def given_pass(
    anatomy: Anatomy,
    inputs: torch.Tensor,
    blocks: Mapping[int, nn.Module],
    last: nn.Module,
    steered: Steered,
    prompt_lengths: Sequence[int],
    cache: Cache | None = None,
) -> tuple[dict[int, torch.Tensor], Any]:
    """Runs the model as far as `last`, which is a block or the decoder.

    Args:
        anatomy: The model.
        inputs: Ids [B, T] or embeddings [B, T, D]. They are padded on the right, where a causal
            model needs no mask and positions stay as they are.
        blocks: Index -> module of those whose states are wanted.
        last: Nothing after it runs.
        steered: The steerings to apply.
        prompt_lengths: Where each row's answer starts, for the steerings.
        cache: What the model has read before `inputs`, in each row. The pass adds to it.

    Returns:
        Each block's states [B, T, D], and the output of `last`.
    """
    parts: dict[int, list[torch.Tensor]] = {block: [] for block in blocks}

    def keep(block: int, _: object, output: BlockOutput) -> BlockOutput:
        parts[block].append(state_of(output).clone())  # later blocks may write in place
        return output

    name = "input_ids" if inputs.ndim == 2 else "inputs_embeds"
    first = 0 if cache is None else cache.get_seq_length()
    positions, outputs = range(first, first + inputs.shape[1]), []
    size = _CHUNK if _goes_in_chunks(anatomy, positions) else len(positions)
    if cache is None and size < len(positions):
        cache = _empty_cache(anatomy)
    with torch.no_grad(), evaluating(anatomy.model):
        run = up_to(anatomy, last, {m: functools.partial(keep, b) for b, m in blocks.items()})
        for start in range(0, len(positions), size):
            chunk, where = inputs[:, start : start + size], positions[start : start + size]
            if start and cache is not None and cache.get_seq_length() < where.start:
                raise UnsupportedModelError(
                    f"{type(anatomy.model).__name__} keeps no standard cache, which a pass over "
                    f"more than {_CHUNK} tokens needs."
                )
            with steered.over(prompt_lengths, where):
                outputs.append(run(**{name: chunk}, **_going_on(anatomy, cache, where, len(chunk))))
    if not all(parts.values()):
        raise RuntimeError(BLOCK_DID_NOT_RUN)
    output = outputs[0]
    if len(outputs) > 1 and last is anatomy.decoder:
        output = type(output)(last_hidden_state=_joined([o.last_hidden_state for o in outputs]))
    return {block: _joined(states) for block, states in parts.items()}, output


def _joined(chunks: list[torch.Tensor]) -> torch.Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, dim=1)


def _going_on(anatomy: Anatomy, cache: Cache | None, where: range, rows: int) -> dict[str, object]:
    """The inputs that put a pass at these positions, after those that are in any `cache`."""
    if cache is None:
        return {}
    inputs: dict[str, object] = {anatomy.cache_name: cache, "use_cache": True}
    # Left to themselves, some multimodal models go by the images of their latest `generate`.
    if "position_ids" in inspect.signature(anatomy.model.forward).parameters:
        positions = torch.arange(where.start, where.stop, device=anatomy.device)
        inputs["position_ids"] = positions.expand(rows, -1)
    return inputs


def _empty_cache(anatomy: Anatomy) -> Cache:
    from transformers import DynamicCache

    return DynamicCache(config=anatomy.config)


def _is_recurrent(anatomy: Anatomy) -> bool:
    """A recurrent state may take only one token at a time. Each kind shows in one of these ways."""
    return (
        any(_empty_cache(anatomy).is_linear)
        or not hasattr(anatomy.config, "num_attention_heads")
        or any(isinstance(module, nn.Conv1d) for module in anatomy.blocks.modules())
    )


def _goes_in_chunks(anatomy: Anatomy, positions: range) -> bool:
    """Whether a whole pass would take a large mask of every position against every other.

    It takes one after a cache, with a window of attention, and with eager attention.
    """
    if len(positions) <= _CHUNK or positions.stop > anatomy.rescales_after:
        return False
    eager = getattr(anatomy.config, "_attn_implementation", None) == "eager"
    masked = positions.start > 0 or eager or any(_empty_cache(anatomy).is_sliding)
    return masked and not _is_recurrent(anatomy)


def cache_after(anatomy: Anatomy, start: list[int], steered: Steered) -> Cache | None:
    """Reads the start of some prompts, unless the model cannot go on from a plain cache."""
    if not anatomy.model._supports_default_dynamic_cache() or _is_recurrent(anatomy):
        return None
    if not _is_plain(cache := _empty_cache(anatomy)):
        return None
    # Some configs name a window that their model does not apply. A full cache is right either way.
    if any(cache.is_sliding) and not getattr(anatomy.config, "layer_types", None):
        cache = type(cache)()
    ids = torch.tensor([start], device=anatomy.device)
    given_pass(anatomy, ids, {}, anatomy.decoder, steered, [len(start)], cache)
    # A model that loops over its blocks adds layers to the cache.
    return cache if _is_plain(cache) and cache.get_seq_length() == len(start) else None


def _is_plain(cache: Cache) -> bool:
    return all(type(layer).__name__ in _PLAIN_LAYERS for layer in cache.layers)


def for_rows(cache: Cache, rows: int) -> Cache:
    """A cache of one row, as each row of a batch. Both share memory, which no pass writes to."""
    batch = copy.copy(cache)
    batch.layers = list(map(copy.copy, cache.layers))
    for layer in batch.layers:
        if getattr(layer, "keys", None) is not None:
            layer.keys = layer.keys.expand(rows, -1, -1, -1)
            layer.values = layer.values.expand(rows, -1, -1, -1)
    return batch


def read_texts(
    space: Space,
    model: nn.Module,
    tokenizer: Tokenizer | None,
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


def ids_of(
    texts: Mapping[str, Text], anatomy: Anatomy, tokenizer: Tokenizer | None
) -> list[list[int]]:
    """The checked ids of each text, which may be ids already. Errors call a text by its key."""
    padding, limit = Padding.of(tokenizer, *anatomy.configs), min(anatomy.max_tokens, MAX_TOKENS)
    found = []
    for name, text in texts.items():
        if isinstance(text, str):
            if tokenizer is None:
                raise ValueError(f"{name} needs a tokenizer; pass one, or give token ids.")
            if len(text) > _MOST_CHARACTERS:
                raise ValueError(f"{name} is over the limit of {_MOST_CHARACTERS:,} characters.")
            text = prompt_ids(tokenizer, text)
        ids = checked_ids(text, name, anatomy.vocabulary)
        require_unpadded(ids, name, padding)
        if len(ids) > limit:
            raise ValueError(f"{name} has {len(ids):,} tokens; the limit is {limit:,}.")
        found.append(ids)
    return found


def states_of(
    anatomy: Anatomy, block: int, texts: Sequence[list[int]], batch_tokens: int
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields (index, states [T, D]) for each text. The blocks above `block` do not run."""
    module = anatomy.blocks[block]
    with Steered.from_now(anatomy.model) as steered:
        for batch in like_lengths(list(map(len, texts)), batch_tokens, anatomy.rescales_after):
            rows = [torch.tensor(texts[index], device=anatomy.device) for index in batch]
            ids = pad_sequence(rows, batch_first=True)
            states, _ = given_pass(anatomy, ids, {block: module}, module, steered, [ids.shape[1]])
            for index, row in zip(batch, states[block], strict=True):
                yield index, row[: len(texts[index])]
