"""`ScoredLlama`: a `Llama` with its rule and its tap."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...core.grounding import Grounding
from ...core.identity import Identity
from ...core.marker import MarkerLike, find_marker
from ...core.serving.scorer import Scorer, ServedModel
from ...core.serving.settings import Settings
from ...core.space import ModelShape, Space
from ...core.steps import StepReader
from ...fitting.gguf import grounding_of_gguf, space_of_gguf
from ...fitting.grounding.stored import groundings_of
from ...fitting.references import stored_references, with_digest
from ...models.anatomy import UnsupportedModelError
from ...models.patch import Method, Patch
from ...ops import resolve_backend
from .identity import earlier_digest_of_llama, identity_of_llama
from .loading import library
from .sampler import WatchedSampler
from .tap import Tap, array_at
from .tokenizer import GgufTokenizer


def default_space(llm: Any, block: int | None = None) -> Space:
    """The one that is fitted from the model's file."""
    if llm.lora_path:
        raise ValueError("No space can be fitted through llama.cpp's adapter; pass space=.")
    weights = str(identity_of_llama(llm).weights)
    return space_of_gguf(Path(llm.model_path), weights, earlier_digest_of_llama(llm), block)


def chosen_grounding(llm: Any, named: Grounding | bool, think_end: MarkerLike) -> Grounding | None:
    """`named` is as `grounding_named` gives it. For True, one is fitted from the model's file."""
    if named is not True:
        return named or None
    if llm.lora_path:
        raise ValueError("No grounding can be fitted through llama.cpp's adapter; pass its file.")
    marker = find_marker(think_end, GgufTokenizer(llm._model), llm.n_vocab())
    weights = str(identity_of_llama(llm).weights)
    return grounding_of_gguf(Path(llm.model_path), weights, think_end, marker)


def require_readable(llm: Any) -> None:
    """Raises for a model that does not generate, or that something else is reading."""
    library()
    if isinstance(patch := vars(llm).get("_init_sampler"), Patch) and patch.active:
        raise RuntimeError("This model is already attached; detach that lens first.")
    if llm.ctx is None or llm.context_params.embeddings or llm.model_params.vocab_only:
        raise UnsupportedModelError(
            "This Llama is closed, or was loaded with embedding=True or vocab_only=True."
        )


class ScoredLlama:
    """Taps the model until `close`. `tokenizer` is by default the file's.

    Attributes:
        llm: The model.
        scorer: How its answers are judged.
        reader: What reads its steps.
        read_row: Writes one, from addresses, as `DirectReader.read_row` does.
        tap: Where a step's logits and states are.
        sampler: That of the latest completion.
    """

    def __init__(self, llm: Any, settings: Settings, tokenizer: Any = None) -> None:
        require_readable(llm)
        _require_match(llm, settings)
        self.llm = llm
        model = ServedModel(
            tokenizer=tokenizer or GgufTokenizer(llm._model), vocabulary=llm.n_vocab()
        )
        identity = identity_of_llama(llm)
        self.scorer = Scorer(_with_own_grounding(settings, identity), model)
        is_its_own = with_digest(functools.cache(lambda: earlier_digest_of_llama(llm)))
        stored = functools.partial(stored_references, is_its_own=is_its_own)
        self.scorer.start(identity, stored)
        self.reader = StepReader(
            settings.columns, resolve_backend(settings.backend, torch.device("cpu"))
        )
        self.vocabulary, self.width = llm.n_vocab(), llm.n_embd()
        direct = self.reader.direct(torch.device("cpu"))
        self.read_row = self._read_as_tensors if direct is None else direct.read_row
        self.sampler: WatchedSampler  # from the first completion on
        self.tap = Tap(llm, settings.blocks)
        self._patch = Patch(llm, "_init_sampler", self._init_sampler)

    def is_end(self, token: int) -> bool:
        """Whether this token ends an answer."""
        return bool(library().llama_vocab_is_eog(self.llm._model.vocab, token))

    def close(self) -> None:
        """Leaves the model to run as before."""
        self._patch.remove()
        self.tap.close()

    def _read_as_tensors(
        self, logits: int, size: int, states: Sequence[int], token: int, out: int
    ) -> None:
        def view(address: int, count: int) -> torch.Tensor:
            return torch.from_numpy(array_at(address, count)[None])

        seen = {b: view(at, self.width) for b, at in zip(self.reader.blocks, states, strict=True)}
        rows = self.reader.read(view(logits, size), seen, torch.tensor([token], device="cpu"))
        view(out, rows.shape[1]).copy_(rows)

    def _init_sampler(self, init_sampler: Method, **options: Any) -> Any:
        sampler = init_sampler(**options)
        self.sampler = WatchedSampler(sampler, options)
        return sampler


def _with_own_grounding(settings: Settings, model: Identity) -> Settings:
    """One that was fitted on the unpacked file is cached for the file's own weights too."""
    if (given := settings.grounding) is None or not given.why_not_for(model):
        return settings
    copies = (one for one in groundings_of(model.weights) if one.id == given.id)
    return dataclasses.replace(settings, grounding=next(copies, given))


def _require_match(llm: Any, settings: Settings) -> None:
    """GGUF names architectures its own way, so only the width and depth can be held to."""
    width, depth = llm.n_embd(), library().llama_model_n_layer(llm.model)
    for space in settings.spaces:
        space.require_match(ModelShape(space.provenance.get("architecture", ""), width, depth))
    settings.require_before_last(depth, "llama.cpp")
