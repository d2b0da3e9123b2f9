"""One forward pass over tokens that are given, in memory that grows only with their number."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .anatomy import Anatomy, UnsupportedModelError, state_of
from .passes import evaluating, up_to
from .steering import Steering, steered_pass

BLOCK_DID_NOT_RUN = "The readout block did not run. If it was replaced, attach again."

_CHUNK = 1024  # positions


def given_pass(
    anatomy: Anatomy,
    inputs: torch.Tensor,
    blocks: Mapping[int, nn.Module],
    last: nn.Module,
    steerings: Sequence[Steering],
    prompt_lengths: Sequence[int],
) -> tuple[dict[int, torch.Tensor], Any]:
    """Runs the model as far as `last`, which is a block or the decoder.

    Args:
        anatomy: The model.
        inputs: Ids [B, T] or embeddings [B, T, D]. They are padded on the right, where a causal
            model needs no mask and positions stay as they are.
        blocks: Index -> module of those whose states are wanted.
        last: Nothing after it runs.
        steerings: Those to apply.
        prompt_lengths: Where each row's answer starts, for the steerings.

    Returns:
        Each block's states [B, T, D], and the output of `last`.
    """
    parts: dict[int, list[torch.Tensor]] = {block: [] for block in blocks}

    def keep(block: int, _: Any, output: Any) -> Any:
        parts[block].append(state_of(output).clone())  # later blocks may write in place
        return output

    name, length = "input_ids" if inputs.ndim == 2 else "inputs_embeds", inputs.shape[1]
    cached = _cache_for_chunks(anatomy, length)
    size, outputs = _CHUNK if cached else length, []
    with torch.no_grad(), evaluating(anatomy.model):
        run = up_to(anatomy, last, {m: functools.partial(keep, b) for b, m in blocks.items()})
        for start in range(0, length, size):
            with steered_pass(steerings, prompt_lengths, range(length)[start : start + size]):
                outputs.append(run(**{name: inputs[:, start : start + size]}, **cached))
            if cached and cached[anatomy.cache_name].get_seq_length() <= start:
                raise UnsupportedModelError(
                    f"{type(anatomy.model).__name__} keeps no standard cache, which a pass over "
                    f"more than {_CHUNK} tokens needs."
                )
    if not all(parts.values()):
        raise RuntimeError(BLOCK_DID_NOT_RUN)
    output = outputs[0]
    if cached and last is anatomy.decoder:
        output = type(output)(last_hidden_state=_joined([o.last_hidden_state for o in outputs]))
    return {block: _joined(states) for block, states in parts.items()}, output


def _joined(chunks: list[torch.Tensor]) -> torch.Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, dim=1)


def _cache_for_chunks(anatomy: Anatomy, length: int) -> dict[str, Any]:
    """The inputs that let the pass go a chunk at a time, or none if it is better done whole.

    A window of attention, or eager attention, takes a mask of every position against every other.
    """
    from transformers import DynamicCache

    if not _CHUNK < length <= anatomy.rescales_after:
        return {}
    cache = DynamicCache(config=anatomy.config)
    eager = getattr(anatomy.config, "_attn_implementation", None) == "eager"
    # A recurrent state may take only one token at a time. Each kind shows in one of these ways.
    recurrent = (
        any(cache.is_linear)
        or not hasattr(anatomy.config, "num_attention_heads")
        or any(isinstance(module, nn.Conv1d) for module in anatomy.blocks.modules())
    )
    masked = not recurrent and (eager or any(cache.is_sliding))
    return {anatomy.cache_name: cache, "use_cache": True} if masked else {}
