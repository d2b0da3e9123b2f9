"""`ScoredModel`: a transformers model with its rule. Every way of decoding starts from one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from ...core.grounding import Grounding, GroundingLike, grounding_named
from ...core.identity import Identity, why_differ
from ...core.marker import MarkerLike
from ...core.reference import AUTO, Reference, ReferenceLike, references_named
from ...core.rule import Rule
from ...core.space import Space, SpaceLike, further_spaces, space_for
from ...core.steps import StepReader
from ...core.thinking import ThinkingFinder
from ...fitting.earlier import digest_of_model
from ...fitting.references import stored_references, with_digest
from ...models.anatomy import Anatomy
from ...models.batches import padding_of
from ...models.identity import identity_of, revision
from ...models.passes import finish_loading
from ...models.tokenizer import own_tokenizer, text_tokenizer
from ...ops import resolve_backend


class ScoredModel:
    """The arguments are those of `attach`. The model is not patched.

    Attributes:
        anatomy: The model's parts.
        rule: How its answers are scored.
        reader: What reads its steps.
        blocks: Index -> module of those whose states the reader needs.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        space: SpaceLike | None = None,
        think_end: MarkerLike = "auto",
        backend: str = "auto",
        deepconf: bool = False,
        extra: Mapping[str, SpaceLike] | None = None,
        reference: ReferenceLike = AUTO,
        grounding: GroundingLike = False,
    ) -> None:
        self.anatomy = anatomy = Anatomy.of(model)
        resolve_backend(backend, anatomy.device)
        finish_loading(anatomy.model)  # before any block is patched
        if space is not None:
            space = space_for(space, anatomy.shape)
            space.require_scorable()
        further = further_spaces(extra, anatomy.shape)
        given, grounding = references_named(reference), grounding_named(grounding)
        tokenizer = own_tokenizer(anatomy) if tokenizer is None else text_tokenizer(tokenizer)
        if tokenizer is None and (space is None or grounding is True):
            raise ValueError(
                f"No tokenizer could be loaded for the model {anatomy.model.name_or_path!r}. "
                "Pass tokenizer=, or both space= and think_end=, and any grounding as a file."
            )
        thinking = ThinkingFinder(think_end, tokenizer, anatomy.vocabulary)
        identity, self._revision = identity_of(anatomy), revision(anatomy.model)
        if isinstance(grounding, Grounding):
            grounding.require_model(identity)
            grounding.space.require_match(anatomy.shape)
        elif grounding:
            grounding = Grounding.fit(model, tokenizer, think_end=think_end)
        scored = space or Space.fit(model, tokenizer)
        self._given, self._chose_space = given, space is None
        usual = self._stored_references(scored, identity) if isinstance(given, str) else given
        padding = padding_of(anatomy, tokenizer)
        self.rule = Rule(
            scored, thinking, padding, further, bool(deepconf), usual, identity, grounding or None
        )
        self.reader = StepReader(self.rule.columns, backend)
        self.blocks = {block: anatomy.blocks[block] for block in self.reader.blocks}

    def follow_weights(self) -> None:
        """Keeps the rule's identity, and its references, those of the weights that are in use.

        Raises:
            RuntimeError: If they have changed, and the space was one that `attach` chose for them.
        """
        if (now := revision(self.anatomy.model)) == self._revision:
            return
        identity = identity_of(self.anatomy)
        if self._chose_space and why_differ(self.rule.model, identity):
            raise RuntimeError(
                "The model's weights or active adapters have changed since attach() chose its "
                "space. Detach and attach again to get a space for them, or attach with "
                "space=lens.space to keep this one."
            )
        if isinstance(self._given, str):
            usual = self._stored_references(self.rule.space, identity)
        else:
            usual = [one for one in self._given if not why_differ(Identity.of(one), identity)]
        self.rule = dataclasses.replace(self.rule, model=identity, references=usual)
        self._revision = now

    def _stored_references(self, space: Space, identity: Identity) -> list[Reference]:
        earlier_digest = functools.cache(lambda: digest_of_model(self.anatomy))
        return stored_references(space, identity, with_digest(earlier_digest))
