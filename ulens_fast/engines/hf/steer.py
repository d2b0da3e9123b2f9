"""`steer`: the patches that tell a `Steering` which positions each forward pass holds."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ...core.space import Space, SpaceLike, space_for
from ...fitting.words import WordsLike, read_words
from ...models.anatomy import Anatomy
from ...models.steering import ACTIVE, Steering
from ...models.tokenizer import own_tokenizer
from ..patch import Patch, patch_block
from .modes import ids_of, require_standard_generate

MAX_ALPHA = 100.0


@contextlib.contextmanager
def steer(
    model: Any,
    alphas: Mapping[str, float],
    tokenizer: Any = None,
    *,
    blocks: Iterable[int] | None = None,
    window: range | None = None,
    words: WordsLike = None,
    spaces: Iterable[SpaceLike] | None = None,
) -> Iterator[list[Space]]:
    """Adds alpha |h| u to each block's output, for each category's name and alpha in `alphas`.

    It steers the prompt, or with a `window` the generated tokens of those numbers. The directions
    are fitted from `words` at `blocks`, by default from half to five sixths of the way up, unless
    `spaces` gives a space for each block. The context's value is the spaces in use.
    """
    anatomy = Anatomy.of(model)
    require_standard_generate(anatomy.model)
    check_alphas(alphas)
    if window is not None and not (
        isinstance(window, range) and window and window.step == 1 and window.start >= 0
    ):
        raise ValueError(f"window must be like range(0, 50), and not empty; it is {window!r:.60}.")
    if spaces is not None and words is not None:
        raise ValueError("Spaces have their words already; give words or spaces, not both.")
    if spaces is None:
        require_categories(alphas, list(read_words(words)))
        tokenizer = own_tokenizer(anatomy) if tokenizer is None else tokenizer
        if tokenizer is None:
            raise ValueError("No tokenizer could be loaded for the model; pass one, or spaces=.")
        blocks = default_blocks(anatomy.depth) if blocks is None else blocks
        chosen = Space.fit_blocks(model, tokenizer, blocks, words=words)
    else:
        chosen = _chosen(spaces, blocks, anatomy)

    pushes = {space.block: _push(space, alphas, anatomy) for space in chosen}
    steering, inner = Steering(pushes, window), anatomy.model
    with contextlib.ExitStack() as undo:
        # Inside a lens's tap, whichever came first, so that the lens reads what later blocks do.
        for block in pushes:
            for patch in patch_block(anatomy.blocks[block], steering.forward_of(block), True):
                undo.callback(patch.remove)
        for name, wrapper in _Follower(steering, anatomy).wrappers().items():
            undo.callback(Patch(inner, name, wrapper).remove)
        ACTIVE.setdefault(inner, []).append(steering)
        undo.callback(_deactivate, inner, steering)
        yield chosen


def default_blocks(depth: int) -> range:
    """The paper's blocks 32 to 54 of 64, at the same heights."""
    return range(depth // 2, min(round(depth * 54 / 64) + 1, depth))


def check_alphas(alphas: object) -> None:
    if not isinstance(alphas, Mapping) or not alphas:
        raise TypeError(f'alphas must be like {{"ambiguity": 0.1}}, not {alphas!r:.60}.')
    for name, alpha in alphas.items():
        if not isinstance(alpha, numbers.Real) or not math.fabs(alpha) <= MAX_ALPHA:
            raise ValueError(
                f"The alpha of {name!r} must be a number within ±{MAX_ALPHA:g}, not {alpha!r:.60}."
            )


def require_categories(wanted: Iterable[str], known: list[str]) -> None:
    for name in wanted:
        if name not in known:
            raise ValueError(f"There is no category {name!r:.60} to steer; there are {known}.")


def _chosen(spaces: Any, blocks: Iterable[int] | None, anatomy: Anatomy) -> list[Space]:
    by_block: dict[int, Space] = {}
    for given in [spaces] if isinstance(spaces, (Space, str, os.PathLike)) else spaces:
        space = space_for(given, anatomy)
        if by_block.setdefault(space.block, space) is not space:
            raise ValueError(f"Two of the spaces are for block {space.block}.")
    blocks = anatomy.checked_blocks(by_block if blocks is None else blocks)
    if missing := [block for block in blocks if block not in by_block]:
        raise ValueError(f"No space is for block {missing[0]}; they are for {sorted(by_block)}.")
    return [by_block[block] for block in blocks]


def _push(space: Space, alphas: Mapping[str, float], anatomy: Anatomy) -> torch.Tensor:
    require_categories(alphas, list(space.names))
    basis = space.basis
    push = basis @ basis.new_tensor([float(alphas.get(name, 0)) for name in space.names])
    device = next(anatomy.blocks[space.block].parameters()).device
    return push if device.type == "meta" else push.to(device)


def _deactivate(model: Any, steering: Steering) -> None:
    ACTIVE[model].remove(steering)
    if not ACTIVE[model]:
        del ACTIVE[model]


def _refuse_replicas(_: object) -> None:
    raise NotImplementedError("ulens_fast cannot steer a model under DataParallel.")


class _Follower:
    """`generate` prepares the inputs of each of its passes from the whole sequence so far."""

    def __init__(self, steering: Steering, anatomy: Anatomy) -> None:
        self._steering, self._anatomy = steering, anatomy
        self._everywhere = torch.ones(1, 1, 1, dtype=torch.bool, device=anatomy.device)

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        return {
            "generate": self._generate,
            "prepare_inputs_for_generation": self._prepare,
            "_prepare_model_inputs": self._begin,
            "forward": self._forward,
            "init_continuous_batching": self._refuse_continuous_batching,
            "_replicate_for_data_parallel": _refuse_replicas,
        }

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        slot = self._steering.slot
        settings = [
            kwargs.get("generation_config"),
            *args[1:2],
            self._anatomy.model.generation_config,
        ]
        healing = any(getattr(config, "token_healing", None) for config in settings)
        if kwargs.get("custom_generate") is not None or kwargs.get("token_healing", healing):
            raise NotImplementedError("ulens_fast cannot steer custom_generate or token healing.")
        ids = args[0] if args and args[0] is not None else ids_of(kwargs)
        outer = slot.generating, slot.prompt_length
        slot.generating = True
        # With neither ids nor embeddings, the prompt is the opening token.
        slot.prompt_length = (
            int(kwargs.get("inputs_embeds") is None) if ids is None else ids.shape[1]
        )
        try:
            return generate(*args, **kwargs)
        finally:
            slot.where = None
            # The length is kept otherwise, for a lens that goes on to read the last token.
            if outer[0]:
                slot.prompt_length = outer[1]
            slot.generating = outer[0]

    def _begin(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._steering.slot.generating:
            raise RuntimeError("generate was called through a reference taken before steer.")
        return begin(*args, **kwargs)

    def _prepare(
        self, prepare: Callable[..., Any], input_ids: Any, *args: Any, **kwargs: Any
    ) -> Any:
        inputs, steering = prepare(input_ids, *args, **kwargs), self._steering
        fed = inputs["inputs_embeds" if inputs.get("input_ids") is None else "input_ids"]
        end = input_ids.shape[1] - steering.slot.prompt_length
        start, window = end - fed.shape[1], steering.window
        if start < 0 if window is None else start < window.stop and end > window.start:
            generated = torch.arange(start, end, device=fed.device)
            steering.slot.where = steering.covers(generated)[None, :, None]
        return inputs

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        slot = self._steering.slot
        if "logits_indices" in kwargs:
            self._refuse_continuous_batching()
        # A pass outside `generate` reads a prompt. One inside that was not prepared is guidance.
        if slot.where is None and not slot.generating and self._steering.window is None:
            slot.where = self._everywhere
        try:
            return forward(*args, **kwargs)
        finally:
            slot.where = None

    def _refuse_continuous_batching(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("ulens_fast cannot steer continuous batching; use generate.")
