"""What an evaluation needs from an engine, and the engines that run in this process."""

from __future__ import annotations

import dataclasses
import datetime
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..core.flags import id_list
from ..core.grounding import Grounding
from ..core.reading import Floats
from ..core.space import Space
from ..core.thinking import find_marker
from ..core.trace import Trace
from ..engines.hf.decoder import Sampling
from ..engines.hf.model import TracedModel
from ..engines.llama_cpp.loading import GgufTokenizer, load_llama, require_gguf_options
from ..engines.llama_cpp.model import (
    Recording,
    TracedLlama,
    answer,
    default_space,
    sampling_of,
    settings_for,
)
from ..files.formats import digest
from ..models.anatomy import Anatomy
from ..models.chat import Message
from ..models.loading import context_of, default_budget, load_model, load_tokenizer, room_after
from ..models.tokenizer import own_tokenizer, text_tokenizer
from .prompts import Prompter
from .run_folder import Key
from .settings import Settings

Chats = Mapping[str, Sequence[Message]]  # by the question's id


@dataclass(frozen=True)
class Outcome:
    """What came of asking one question with one seed."""

    key: Key
    trace: Trace
    response: str  # the text after any thinking
    state: Floats | None  # [D], the one that the score read; a server does not give it
    prompt_tokens: int | None  # None if a server does not say
    seconds: float


@dataclass(frozen=True)
class Refusal:
    """A question that a server would not take, though it takes others."""

    key: Key
    reason: str


class Engine(Protocol):
    """It is made for a set of chats, and refuses there and then any that it knows it cannot ask."""

    @property
    def space(self) -> Space:
        """The space that it scores through."""

    @property
    def grounding(self) -> Grounding | None:
        """The one that it reads, if that is at hand."""

    @property
    def identity(self) -> dict[str, Any]:
        """Whatever else decides its answers, as JSON values. A run resumes only under the same."""

    def answer(
        self, keys: Sequence[Key], on_tokens: Callable[[int], object]
    ) -> Iterator[Outcome | Refusal]:
        """Yields the outcomes in any order, and tells `on_tokens` how many it has generated."""

    def close(self) -> None:
        """Lets go of the model."""


def seed_of(key: Key) -> int:
    """For an engine that takes a number, so that no two answers share their random draws."""
    return int(digest(key, {})[:7], 16)


class TransformersEngine:
    """An `Engine` for a model in this process, given by name or already loaded."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        settings: Settings,
        chats: Chats,
        space: Space | None,
        today: datetime.date,
    ) -> None:
        named = isinstance(model, str)
        if tokenizer is None and named:
            tokenizer = load_tokenizer(model, settings.revision)
        elif tokenizer is None and (tokenizer := own_tokenizer(Anatomy.of(model))) is None:
            raise ValueError("No tokenizer could be loaded for the model; pass tokenizer=.")
        tokenizer = text_tokenizer(tokenizer)
        prompter = Prompter(tokenizer, today, settings.chat_template_kwargs, settings.prompt_format)
        self._prompts = {name: prompter.ids(chat) for name, chat in chats.items()}
        if named:
            model = load_model(model, settings.revision, settings.dtype, settings.device)
        inner = Anatomy.of(model).model
        config = inner.generation_config
        self._sampling = Sampling.of(config, settings.temperature, settings.top_k, settings.top_p)
        settings.require_varied_seeds(self._sampling.temperature)
        self._room = {
            name: room_after(len(ids), context_of(inner), f"Question {name}")
            for name, ids in self._prompts.items()
        }
        self.space = space or Space.fit(model, tokenizer, block=settings.block)
        self._traced = TracedModel(
            model,
            tokenizer,
            self.space,
            settings.think_end,
            deepconf=True,
            reference=settings.reference,
            grounding=settings.grounding,
        )
        self.grounding = self._traced.scorer.grounding
        marker = self._traced.scorer.thinking.marker
        self._budget = settings.max_new_tokens or default_budget(marker is not None)
        self._ends = id_list(config.eos_token_id) or id_list(tokenizer.eos_token_id)
        self._batch_size = settings.batch_size
        self.identity = {
            **self._traced.scorer.model._asdict(),
            "weights_dtype": str(inner.dtype).removeprefix("torch."),
            "grounding_id": self.grounding and self.grounding.id,
            "marker": marker and marker.ids,
            "sampling": dataclasses.asdict(self._sampling),
            "budget": self._budget,
            "end_tokens": self._ends,
            "prompts": digest(self._prompts, {}),
        }

    def close(self) -> None:
        """The model was never patched."""

    def answer(self, keys: Sequence[Key], on_tokens: Callable[[int], object]) -> Iterator[Outcome]:
        """See `Engine`."""
        from ..engines.hf.decoder import Decoder, Request  # imports transformers, which is slow

        requests = [
            Request(
                self._prompts[name], f"{seed} {name!a}", int(min(self._budget, self._room[name]))
            )
            for name, seed in keys
        ]
        decoder = Decoder(self._traced, self._sampling, self._ends, on_tokens)
        for reply in decoder.answer(requests, self._batch_size):
            prompt, trace = requests[reply.index].prompt, reply.trace
            response = self._traced.scorer.thinking.response(prompt, trace.token_ids.tolist())
            yield Outcome(
                keys[reply.index], trace, response, reply.state, len(prompt), reply.seconds
            )


class LlamaEngine:
    """An `Engine` for a GGUF file's name, or a `llama_cpp.Llama`."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        settings: Settings,
        chats: Chats,
        space: Space | None,
        today: datetime.date,
    ) -> None:
        require_gguf_options(settings.revision, settings.dtype, settings.device)
        self._owned = isinstance(model, str)
        own = GgufTokenizer.load(model) if self._owned else GgufTokenizer(model._model)
        tokenizer = own if tokenizer is None else text_tokenizer(tokenizer)
        prompter = Prompter(tokenizer, today, settings.chat_template_kwargs, settings.prompt_format)
        self._prompts = {name: prompter.ids(chat) for name, chat in chats.items()}
        given = settings.temperature, settings.top_k, settings.top_p
        self._sampling = sampling_of(own.metadata, *given)
        settings.require_varied_seeds(self._sampling["temp"])
        marker = find_marker(settings.think_end, tokenizer, len(own))
        budget = settings.max_new_tokens or default_budget(marker is not None)
        context = own.context if self._owned else model.n_ctx()
        self._budgets = {
            name: int(min(budget, room_after(len(ids), context, f"Question {name}")))
            for name, ids in self._prompts.items()
        }
        if self._owned:
            longest = max(len(ids) + self._budgets[name] for name, ids in self._prompts.items())
            model = load_llama(model, longest, settings.device)
        self.space = space or default_space(model, settings.block)
        lens = settings_for(
            model,
            self.space,
            settings.think_end,
            deepconf=True,
            reference=settings.reference,
            grounding=settings.grounding,
        )
        self.grounding = lens.grounding
        self._traced = TracedLlama(model, lens, tokenizer)
        self.identity = {
            **self._traced.reporter.model(),
            "sampling": self._sampling,
            "budget": budget,
            "prompts": digest(self._prompts, {}),
        }

    def answer(self, keys: Sequence[Key], on_tokens: Callable[[int], object]) -> Iterator[Outcome]:
        """See `Engine`."""
        traced = self._traced
        for key in keys:
            start, prompt, budget = time.monotonic(), self._prompts[key[0]], self._budgets[key[0]]
            recording = Recording(traced, prompt, keeps_states=True)
            for reason in answer(traced, recording, budget, seed_of(key), self._sampling):
                on_tokens(1)
                if reason is not None:
                    trace = recording.trace(reason, budget)
            response = traced.reporter.scorer.thinking.response(prompt, recording.token_ids)
            state = next(iter(recording.states[trace.thinking_steps :]), None)
            yield Outcome(key, trace, response, state, len(prompt), time.monotonic() - start)

    def close(self) -> None:
        """A model that was given stays loaded."""
        self._traced.close()
        if self._owned:
            self._traced.llm.close()
