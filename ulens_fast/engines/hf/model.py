"""`TracedModel`: a transformers model with its scorer and reader, and the tap on its blocks."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING

import torch
from torch import nn

from ...core.identity import Identity, why_differ
from ...core.reader import Reader, States
from ...core.reference import Reference
from ...core.scorer import Keywords, Scorer
from ...core.space import Space
from ...core.thinking import Tokenizer, find_marker
from ...core.tracer import Tracer
from ...fitting.references import stored_references, with_digest
from ...models.anatomy import BLOCK_DID_NOT_RUN, Anatomy, finish_loading, state_of
from ...models.identity import digest_of_model, identity_of, revision
from ...models.patch import Method, PerThread
from ...models.tokenizer import own_tokenizer, text_tokenizer
from ...ops import resolve_backend

if TYPE_CHECKING:
    from ...core.grounding import Grounding


class _Slot:
    def __init__(self) -> None:
        self.listening = False
        self.states: dict[int, torch.Tensor] = {}


class Tap:
    """Hands the outputs of `blocks` to the thread that ran them, if that thread is listening."""

    def __init__(self, blocks: Collection[int]) -> None:
        self._count, self._thread = len(blocks), PerThread(_Slot)

    @property
    def slot(self) -> _Slot:
        """This thread's state."""
        return self._thread.slot

    def forward_of(self, block: int) -> Method:
        """The wrapper for that block. In a compiled model its assignment becomes a graph output."""

        def forward(original: Method, *args: object, **kwargs: torch.Tensor) -> object:
            output, slot = original(*args, **kwargs), self._thread.slot
            if slot.listening:
                # Continuous batching packs requests into one row and says where each one ends.
                ends, state = kwargs.get("logits_indices"), state_of(output)
                # A copy lets a long prompt's states be freed, and no later block can change it.
                if torch.compiler.is_dynamo_compiling():
                    # Inductor keeps a 16-bit model's sums in float32 between fused operators. Asked
                    # for them in 16 bits, it would round them for the later blocks too.
                    last = state[:, -1] if ends is None else state[0, ends]
                    slot.states[block] = last.to(torch.float32, copy=True)
                elif ends is None:
                    slot.states[block] = torch.select_copy(state, 1, -1)
                else:
                    slot.states[block] = state[0, ends]
            return output

        return forward

    def take(self) -> States:
        """The states [B, D] that produced the latest logits."""
        slot = self._thread.slot
        states, slot.states = slot.states, {}
        if len(states) < self._count:
            raise RuntimeError(BLOCK_DID_NOT_RUN)
        return states


class TracedModel:
    """The arguments are those of `attach`. The model is not patched.

    Attributes:
        anatomy: The model's parts.
        scorer: How its answers are scored.
        reader: What reads its steps.
        blocks: Index -> module of those whose states the reader needs.
    """

    def __init__(self, model: nn.Module, tokenizer: Tokenizer | None, keywords: Keywords) -> None:
        self.anatomy = anatomy = Anatomy.of(model)
        resolve_backend(keywords.backend, anatomy.device, anatomy.model.dtype)
        finish_loading(anatomy.model)  # before any block is patched
        tokenizer = own_tokenizer(anatomy) if tokenizer is None else text_tokenizer(tokenizer)
        identity, self._revision = identity_of(anatomy), revision(anatomy.model)
        self._chose_space = keywords.space is None and keywords.policy is None

        def tokenizer_for_a_fit() -> Tokenizer:
            if tokenizer is None:
                raise ValueError(
                    f"No tokenizer could be loaded for the model {anatomy.model.name_or_path!r}. "
                    "Pass tokenizer=, or both space= and think_end=, and any grounding as a file."
                )
            find_marker(keywords.think_end, tokenizer, anatomy.vocabulary)  # a bad one shows now
            return tokenizer

        def fit_space() -> Space:
            return Space.fit(model, tokenizer_for_a_fit())

        def fit_grounding() -> Grounding:
            from ...core.grounding import Grounding

            return Grounding.fit(model, tokenizer_for_a_fit(), think_end=keywords.think_end)

        options = keywords.opened(fit_space, fit_grounding, anatomy.shape, identity)
        scorer = Scorer.of(options, tokenizer, anatomy.vocabulary, *anatomy.configs)
        self.scorer = self._attached = scorer.for_model(identity, self._stored_references)
        self.reader = Reader(options.columns, options.backend)
        self.blocks = {block: anatomy.blocks[block] for block in options.blocks}

    @property
    def backend(self) -> str:
        """The back end that reads the model where it is now."""
        reader, anatomy = self.reader, self.anatomy
        return resolve_backend(
            reader.backend, anatomy.device, anatomy.model.dtype, len(reader.blocks)
        )

    def tracer(self) -> Tracer:
        """A new one, for one call or one batch of answers."""
        return Tracer.of(self.scorer, self.reader)

    def follow_weights(self) -> None:
        """Keeps the scorer's identity, and its references, those of the weights that are in use.

        Raises:
            RuntimeError: If they have changed, and the space was one that `attach` chose for them.
        """
        if (now := revision(self.anatomy.model)) == self._revision:
            return
        identity = identity_of(self.anatomy)
        if self._chose_space and why_differ(self.scorer.model, identity):
            raise RuntimeError(
                "The model's weights or active adapters have changed since attach() chose its "
                "space. Detach and attach again to get a space for them, or attach with "
                "space=lens.space to keep this one."
            )
        self.scorer = self._attached.following(identity, self._stored_references)
        self._revision = now

    def _stored_references(self, space: Space, identity: Identity) -> list[Reference]:
        earlier_digest = functools.cache(lambda: digest_of_model(self.anatomy))
        return stored_references(space, identity, with_digest(earlier_digest))
