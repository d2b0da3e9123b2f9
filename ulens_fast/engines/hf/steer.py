"""`steer`: the patches that tell a `Steering` which positions each forward pass holds."""

from __future__ import annotations

import contextlib
import inspect
import math
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ...core.space import Space, SpaceLike, WordsLike, space_for
from ...fitting.words import read_words
from ...models.anatomy import Anatomy, finish_loading
from ...models.patch import Patch, patch_block
from ...models.steering import STEERINGS, Steering, exempt_from
from ...models.tokenizer import own_tokenizer
from .modes import ids_of, require_standard_generate

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_registering = threading.Lock()

MAX_ALPHA = 100.0


@contextlib.contextmanager
def steer(
    model: PreTrainedModel,
    alphas: Mapping[str, float],
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    blocks: Iterable[int] | None = None,
    window: range | None = None,
    words: WordsLike = None,
    spaces: Iterable[SpaceLike] | None = None,
) -> Iterator[list[Space]]:
    """Adds alpha |h| u to each block's output, for each category's name and alpha in `alphas`.

    It holds for calls that begin within the context, on any thread. Their traces are flagged
    "steered". It works in padded batches, under beam search and assisted decoding, and in either
    order with `attach`. `Lens.score` steers as `generate` would have. `Lens.read` and a plain
    `model(...)` call count as a prompt, so a decoding loop of your own is steered throughout, or
    with a `window` not at all. Fits, guidance passes, `evaluation.run` and a batching manager that
    is running already are never steered. Continuous batching, token healing, `custom_generate` and
    `DataParallel` are refused.

    Args:
        model: A transformers causal language model.
        alphas: Name -> alpha, of either sign, up to 100. On small models, 0.03 colours an answer.
        tokenizer: By default the model's own.
        blocks: By default those from half to five sixths of the way up.
        window: The generated tokens to steer, counted from 0. By default, the prompt instead. The
            first token that can change is the one after the window's start.
        words: The categories, as in `Space.fit`. The first use fits every block, and is cached.
        spaces: Instead of `words`, a space or its file for each block.

    Yields:
        The spaces in use.

    Example:
        with ulens_fast.steer(model, {"ambiguity": 0.03}):
            model.generate(**inputs)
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

    finish_loading(anatomy.model)  # before any block is patched
    pushes = {space.block: _push(space, alphas, anatomy) for space in chosen}
    steering, inner = Steering(pushes, window), anatomy.model
    with contextlib.closing(steering.patches) as patches:
        _register(inner, steering, True)
        patches.on_removal(lambda: _register(inner, steering, False))
        # Inside a lens's tap, whichever came first, so that the lens reads what later blocks do.
        for block in pushes:
            patches.add(*patch_block(anatomy.blocks[block], steering.forward_of(block), True))
        for name, wrapper in _Follower(steering, anatomy).wrappers().items():
            patches.add(Patch(inner, name, wrapper))
        yield chosen


def default_blocks(depth: int) -> range:
    """The paper's blocks 32 to 54 of 64, at the same heights."""
    return range(depth // 2, min(round(depth * 54 / 64) + 1, depth))


def check_alphas(alphas: object) -> None:
    """Raises unless `alphas` maps names to numbers of a sane size."""
    if not isinstance(alphas, Mapping) or not alphas:
        raise TypeError(f'alphas must be like {{"ambiguity": 0.1}}, not {alphas!r:.60}.')
    for name, alpha in alphas.items():
        if not isinstance(alpha, numbers.Real) or not math.fabs(alpha) <= MAX_ALPHA:
            raise ValueError(
                f"The alpha of {name!r} must be a number within ±{MAX_ALPHA:g}, not {alpha!r:.60}."
            )


def require_categories(wanted: Iterable[str], known: list[str]) -> None:
    """Raises for a name that is not one of the `known` categories."""
    for name in wanted:
        if name not in known:
            raise ValueError(f"There is no category {name!r:.60} to steer; there are {known}.")


def _chosen(
    spaces: SpaceLike | Iterable[SpaceLike], blocks: Iterable[int] | None, anatomy: Anatomy
) -> list[Space]:
    by_block: dict[int, Space] = {}
    for given in [spaces] if isinstance(spaces, (Space, str, os.PathLike)) else spaces:
        space = space_for(given, anatomy.shape)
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


def _register(model: PreTrainedModel, steering: Steering, present: bool) -> None:
    with _registering:
        others = tuple(other for other in STEERINGS.get(model, ()) if other is not steering)
        STEERINGS[model] = (*others, steering) if present else others
        if not STEERINGS[model]:
            del STEERINGS[model]


def _is_inside_generate(model: PreTrainedModel) -> bool:
    """A call that began before `steer` has passed none of its patches. Only the stack shows it."""
    from transformers import GenerationMixin

    code, frame = inspect.unwrap(GenerationMixin.generate).__code__, inspect.currentframe()
    while frame is not None and not (frame.f_code is code and frame.f_locals["self"] is model):
        frame = frame.f_back
    return frame is not None


def _refuse_replicas(_: object) -> None:
    raise NotImplementedError("ulens_fast cannot steer a model under DataParallel.")


class _Follower:
    """`generate` prepares the inputs of each of its passes from the whole sequence so far."""

    def __init__(self, steering: Steering, anatomy: Anatomy) -> None:
        self._steering, self._anatomy = steering, anatomy
        self._thread = threading.get_ident()
        self._everywhere = torch.ones(1, 1, 1, dtype=torch.bool, device=anatomy.device)

    def wrappers(self) -> dict[str, Callable[..., object]]:
        return {
            "generate": self._generate,
            "prepare_inputs_for_generation": self._prepare,
            "_prepare_model_inputs": self._begin,
            "forward": self._forward,
            "init_continuous_batching": self._refuse_continuous_batching,
            "_replicate_for_data_parallel": _refuse_replicas,
        }

    def _generate(self, generate: Callable[..., object], *args: object, **kwargs: object) -> object:
        with self._steering.patches.held():
            if self._applies():
                return self._steered(generate, *args, **kwargs)
            with exempt_from([self._steering]):
                return generate(*args, **kwargs)

    def _applies(self) -> bool:
        """Whether what this thread is doing began within the context."""
        slot = self._steering.slot
        if slot.generating:
            return True
        if slot.exempt or not self._steering.patches.open:
            return False
        return torch.compiler.is_compiling() or not _is_inside_generate(self._anatomy.model)

    def _steered(self, generate: Callable[..., object], *args: Any, **kwargs: object) -> object:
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
        if ids is not None:
            slot.prompt_length = ids.shape[1]
        else:  # with no embeddings either, the prompt is the opening token
            slot.prompt_length = 1 if kwargs.get("inputs_embeds") is None else 0
        try:
            return generate(*args, **kwargs)
        finally:
            slot.where = None
            slot.generating, slot.prompt_length = outer

    def _begin(self, begin: Callable[..., object], *args: object, **kwargs: object) -> object:
        slot = self._steering.slot
        # On another thread, it may be a call that began a moment before `steer` did.
        ours = threading.get_ident() == self._thread and self._steering.patches.open
        if ours and not (slot.generating or slot.exempt):
            raise RuntimeError("generate was called through a reference taken before steer.")
        return begin(*args, **kwargs)

    def _prepare(
        self,
        prepare: Callable[..., dict[str, torch.Tensor]],
        input_ids: torch.Tensor,
        *args: object,
        **kwargs: object,
    ) -> dict[str, torch.Tensor]:
        inputs, steering = prepare(input_ids, *args, **kwargs), self._steering
        if not self._applies():
            return inputs
        fed = inputs["inputs_embeds" if inputs.get("input_ids") is None else "input_ids"]
        end = input_ids.shape[1] - steering.slot.prompt_length
        start, window = end - fed.shape[1], steering.window
        steers_prompt = window is None and start < 0
        if steers_prompt or (window is not None and start < window.stop and end > window.start):
            generated = torch.arange(start, end, device=fed.device)
            steering.slot.where = steering.covers(generated)[None, :, None]
        return inputs

    def _forward(self, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
        slot = self._steering.slot
        if "logits_indices" in kwargs:  # continuous batching, by a manager from before `steer`
            return forward(*args, **kwargs)
        # A pass outside `generate` reads a prompt. One inside that was not prepared is guidance.
        if (
            slot.where is None
            and not slot.generating
            and self._steering.window is None
            and self._applies()
        ):
            slot.where = self._everywhere
        try:
            return forward(*args, **kwargs)
        finally:
            slot.where = None

    def _refuse_continuous_batching(
        self, init: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        if not self._steering.patches.open:
            return init(*args, **kwargs)
        raise NotImplementedError("ulens_fast cannot steer continuous batching; use generate.")
