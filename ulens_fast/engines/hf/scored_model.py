"""`ScoredModel`: a transformers model with its rule. Every way of decoding starts from one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...core.marker import MarkerLike
from ...core.quantization import quantization_of
from ...core.reference import AUTO, ReferenceLike, references_named
from ...core.rule import Rule
from ...core.space import Space, SpaceLike, further_spaces, space_for
from ...core.steps import StepReader
from ...core.thinking import ThinkingFinder
from ...fitting.references import references_for
from ...models.anatomy import Anatomy
from ...models.batches import padding_of
from ...models.fingerprint import fingerprint, revision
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
    ) -> None:
        self.anatomy = anatomy = Anatomy.of(model)
        resolve_backend(backend, anatomy.device)
        finish_loading(anatomy.model)  # before any block is patched
        if space is not None:
            space = space_for(space, anatomy.shape)
            space.require_scorable()
        further = further_spaces(extra, anatomy.shape)
        given = references_named(reference)
        tokenizer = own_tokenizer(anatomy) if tokenizer is None else text_tokenizer(tokenizer)
        if tokenizer is None and space is None:
            raise ValueError(
                f"No tokenizer could be loaded for the model {anatomy.model.name_or_path!r}. "
                "Pass tokenizer=, or both space= and think_end=."
            )
        thinking = ThinkingFinder(think_end, tokenizer, anatomy.vocabulary)
        scored = space or Space.fit(model, tokenizer)
        usual = references_for(anatomy, scored) if isinstance(given, str) else given
        padding = padding_of(anatomy, tokenizer)
        quantization = quantization_of(anatomy.model.config)
        self.rule = Rule(scored, thinking, padding, further, bool(deepconf), usual, quantization)
        self.reader = StepReader(self.rule.columns, backend)
        self.blocks = {block: anatomy.blocks[block] for block in self.reader.blocks}
        # A space that the caller chose is theirs to keep in step with the weights.
        self._weights = None if space else fingerprint(anatomy)
        self._revision = None if space else revision(anatomy.model)

    def require_fitted_weights(self) -> None:
        """Raises if the space was fitted by `attach` for weights that are no longer in use."""
        if self._weights is None or (now := revision(self.anatomy.model)) == self._revision:
            return
        if fingerprint(self.anatomy) != self._weights:
            raise RuntimeError(
                "The model's weights or active adapters have changed since attach() chose its "
                "space. Detach and attach again to get a space for them, or attach with "
                "space=lens.space to keep this one."
            )
        self._revision = now
