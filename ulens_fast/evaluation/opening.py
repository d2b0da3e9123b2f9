"""Opening a model in this process, for every command and for `evaluation.run`.

The tokenizer and the weights are each loaded when they are first used. A caller checks its files
and prompts with the tokenizer alone, so that a mistake shows before any slow load or fit.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Generator
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..core.grounding import Grounding
from ..core.identity import Identity
from ..core.lens import StreamedToken
from ..core.policy import Policy
from ..core.scorer import Keywords, Scorer
from ..core.space import Space
from ..core.thinking import Marker, find_marker
from ..engines import is_llama
from ..engines.hf.model import TracedModel
from ..engines.hf.modes import require_standard_generate
from ..engines.llama_cpp import model as llama_cpp
from ..engines.llama_cpp.loading import (
    GgufTokenizer,
    earlier_digest_of_llama,
    identity_of_llama,
    load_llama,
    require_gguf_options,
)
from ..fitting.references import digest_of_folder
from ..models.anatomy import Anatomy
from ..models.identity import digest_of_model, identity_of
from ..models.loading import (
    checkpoint_folder,
    context_of,
    default_budget,
    is_gguf,
    load_model,
    load_tokenizer,
    room_after,
)
from ..models.tokenizer import own_tokenizer, text_tokenizer
from .settings import Settings

if TYPE_CHECKING:
    from llama_cpp import Llama
    from transformers import PreTrainedTokenizerBase

# An answer's tokens, of which the last has the trace, and the scorer that reads them.
Streamed = tuple[Scorer, Generator[StreamedToken, None, None]]


class _Model(abc.ABC):
    """Its `settings` say how it is loaded and read. A caller that fits a space puts it there."""

    tokenizer: PreTrainedTokenizerBase  # for llama.cpp, a `GgufTokenizer` stands in for one
    policy: Policy | None = None

    def __init__(
        self,
        source: str | nn.Module | Llama,
        settings: Settings,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self.source, self.settings = source, settings
        self._opened = contextlib.ExitStack()
        if tokenizer is not None:
            self.tokenizer = text_tokenizer(tokenizer)

    @cached_property
    def marker(self) -> Marker | None:
        """What ends the model's thinking, if it thinks."""
        return find_marker(self.settings.think_end, self.tokenizer, len(self.tokenizer))

    @property
    def budget(self) -> int:
        """The most tokens that an answer may have."""
        default = default_budget(self.marker is not None)  # a mistyped marker is refused here
        return self.settings.max_new_tokens or default

    def budget_after(self, prompt: list[int], name: str) -> int:
        """The budget, or less if the context ends sooner. Errors call the prompt `name`."""
        return int(min(self.budget, room_after(len(prompt), self._context(), name)))

    def close(self) -> None:
        """Frees what was opened here. A model that was given stays loaded."""
        self._opened.close()

    def _keywords(self, deepconf: bool, space_at: Callable[[int], Space]) -> Keywords:
        settings, space = self.settings, self.settings.space
        if space is None and settings.block is not None:
            space = space_at(settings.block)
        return Keywords(
            space=space,
            reference=settings.reference,
            grounding=settings.grounding or None,
            policy=self.policy,
            think_end=settings.think_end,
            deepconf=deepconf,
        )

    @abc.abstractmethod
    def _context(self) -> float:
        """How many tokens the model takes."""


class TransformersModel(_Model):
    """A model that transformers runs. It unpacks a GGUF file, as a fit needs."""

    to_fit = False  # as in `load_model`

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's own, unless one was given."""
        if isinstance(self.source, str):
            return load_tokenizer(self.source, self.settings.revision)
        if (own := own_tokenizer(self.anatomy)) is None:
            raise ValueError("No tokenizer could be loaded for the model; pass tokenizer=.")
        return own

    @cached_property
    def module(self) -> nn.Module:
        """The loaded model, with any wrappers that it was given in."""
        if not isinstance(self.source, str):
            return self.source
        settings = self.settings
        return load_model(
            self.source, settings.revision, settings.dtype, settings.device, self.to_fit
        )

    @cached_property
    def anatomy(self) -> Anatomy:
        """The loaded model's parts."""
        return Anatomy.of(self.module)

    def traced(self, deepconf: bool = False) -> TracedModel:
        """Loads the model, and fits any space or grounding that the settings leave open."""
        keywords = self._keywords(
            deepconf, lambda block: Space.fit(self.module, self.tokenizer, block=block)
        )
        return TracedModel(self.module, self.tokenizer, keywords)

    def stream(self, prompt: list[int], seed: int | None) -> Streamed:
        """Answers greedily, or with a `seed` under the model's own sampling."""
        from ..engines.hf.lens import TransformersLens  # it imports transformers, which is slow

        budget = self.budget_after(prompt, "The question")
        model = self.anatomy.model
        require_standard_generate(model)
        traced, ids = self.traced(), torch.tensor([prompt], device=model.device)

        def tokens() -> Generator[StreamedToken, None, None]:
            if seed is not None:
                torch.manual_seed(seed)
            with TransformersLens(model, traced, lambda trace: None) as lens:
                yield from lens.stream(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=budget,
                    do_sample=seed is not None,
                    use_cache=True,
                )

        return traced.scorer, tokens()

    def fit_grounding(self) -> Grounding:
        """The model's own, which is fitted only if none is bundled or cached."""
        tokenizer = self.tokenizer  # a missing one shows before the weights load
        return Grounding.fit(self.module, tokenizer, think_end=self.settings.think_end)

    def identities(self) -> tuple[Identity, list[str]]:
        """Which model this is, and the digests by which the runs of earlier releases name it."""
        earlier = [digest_of_model(self.anatomy)]
        if folder := checkpoint_folder(str(self.anatomy.model.name_or_path), None, None):
            earlier.append(digest_of_folder(folder))
        return identity_of(self.anatomy), earlier

    def _context(self) -> float:
        return context_of(self.anatomy.model)


class LlamaModel(_Model):
    """A GGUF file that llama.cpp runs, or a `llama_cpp.Llama`."""

    source: str | Llama

    @cached_property
    def own_tokenizer(self) -> GgufTokenizer:
        """The file's, which also holds its metadata."""
        if isinstance(self.source, str):
            return GgufTokenizer.load(self.source)
        return GgufTokenizer(self.source._model)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The file's, unless one was given."""
        return self.own_tokenizer

    def traced(self, tokens: int, deepconf: bool = False) -> llama_cpp.TracedLlama:
        """As that of `TransformersModel`. A file is loaded with room for `tokens`."""
        device = "cpu" if self.settings.device == "cpu" else None
        llm = self._opened.enter_context(self._loaded(tokens, device))
        keywords = self._keywords(deepconf, lambda block: llama_cpp.default_space(llm, block))
        traced = llama_cpp.TracedLlama(llm, llama_cpp.settings_for(llm, keywords), self.tokenizer)
        return self._opened.enter_context(contextlib.closing(traced))

    def stream(self, prompt: list[int], seed: int | None) -> Streamed:
        """As that of `TransformersModel`."""
        budget = self.budget_after(prompt, "The question")
        traced = self.traced(len(prompt) + budget)
        return traced.reporter.scorer, llama_cpp.streamed_answer(traced, prompt, budget, seed)

    def fit_grounding(self) -> Grounding:
        """As that of `TransformersModel`."""
        with self._loaded(1, "cpu") as llm:
            return llama_cpp.default_grounding(llm, self.settings.think_end)

    def identities(self) -> tuple[Identity, list[str]]:
        """As that of `TransformersModel`."""
        with self._loaded(1, "cpu") as llm:
            return identity_of_llama(llm), [earlier_digest_of_llama(llm)]

    def _context(self) -> float:
        return self.own_tokenizer.context if isinstance(self.source, str) else self.source.n_ctx()

    def _loaded(self, tokens: int, device: str | None) -> contextlib.AbstractContextManager[Llama]:
        if isinstance(self.source, str):
            return contextlib.closing(load_llama(self.source, tokens, device))
        return contextlib.nullcontext(self.source)


LocalModel = TransformersModel | LlamaModel


def open_model(
    source: str | nn.Module | Llama,
    settings: Settings,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> LocalModel:
    """`source` is a Hub name, a folder, a GGUF file or a loaded model. Nothing is loaded yet."""
    if is_gguf(source) or is_llama(source):
        require_gguf_options(settings.revision, settings.dtype, settings.device)
        return LlamaModel(source, settings, tokenizer)
    return TransformersModel(source, settings, tokenizer)
