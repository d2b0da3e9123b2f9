"""What an evaluation needs from an engine, and the engines that run in this process."""

from __future__ import annotations

import abc
import dataclasses
import datetime
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..core.flags import id_list
from ..core.grounding import Grounding
from ..core.reading import Floats
from ..core.space import Space
from ..core.trace import Trace
from ..engines.llama_cpp.model import Recording, answer, sampling_of
from ..files.formats import digest
from .opening import LlamaModel, LocalModel, TransformersModel
from .questions import Chat, Prompter
from .run_folder import Key

Chats = Mapping[str, Chat]  # by the question's id
OnTokens = Callable[[int], object]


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


class Engine(abc.ABC):
    """It is made for a set of chats, and refuses there and then any that it knows it cannot ask."""

    space: Space  # the one that it scores through
    grounding: Grounding | None = None  # a server gives only its id
    identity: dict[str, object]  # what else decides its answers; a run resumes only under the same

    @abc.abstractmethod
    def answer(self, keys: Sequence[Key], on_tokens: OnTokens) -> Iterator[Outcome | Refusal]:
        """Yields the outcomes in any order, and tells `on_tokens` how many it has generated."""

    @abc.abstractmethod
    def close(self) -> None:
        """Lets go of the model."""


def seed_of(key: Key) -> int:
    """A seed for an engine that takes a number, so that no two answers share their random draws."""
    return int(digest(key, {})[:7], 16)


def local_engine(model: LocalModel, chats: Chats, today: datetime.date) -> Engine:
    """`today` is the date that the prompts may show."""
    settings = model.settings
    prompter = Prompter(
        model.tokenizer, today, settings.chat_template_kwargs, settings.prompt_format
    )
    prompts = {name: prompter.ids(chat) for name, chat in chats.items()}
    if isinstance(model, LlamaModel):
        return _LlamaEngine(model, prompts)
    return _TransformersEngine(model, prompts)


class _LocalEngine(Engine):
    def __init__(self, model: LocalModel, prompts: Mapping[str, list[int]]) -> None:
        self._model, self._prompts = model, prompts
        self._budgets = {
            name: model.budget_after(ids, f"Question {name}") for name, ids in prompts.items()
        }
        self.identity = {"budget": model.budget, "prompts": digest(prompts, {})}

    def close(self) -> None:
        self._model.close()


class _TransformersEngine(_LocalEngine):
    def __init__(self, model: TransformersModel, prompts: Mapping[str, list[int]]) -> None:
        from ..engines.hf.decoder import Sampling  # it imports transformers, which is slow

        super().__init__(model, prompts)
        settings, config = model.settings, model.anatomy.model.generation_config
        self._sampling = Sampling.of(config, settings.temperature, settings.top_k, settings.top_p)
        settings.require_varied_seeds(self._sampling.temperature)
        self._ends = id_list(config.eos_token_id) or id_list(model.tokenizer.eos_token_id)
        self._traced = model.traced(deepconf=True)
        scorer = self._traced.scorer
        self.space, self.grounding = scorer.space, scorer.grounding
        self.identity |= {
            **scorer.model._asdict(),
            "weights_dtype": str(model.anatomy.model.dtype).removeprefix("torch."),
            "grounding_id": self.grounding.id if self.grounding else None,
            "marker": model.marker.ids if model.marker else None,
            "sampling": dataclasses.asdict(self._sampling),
            "end_tokens": self._ends,
        }

    def answer(self, keys: Sequence[Key], on_tokens: OnTokens) -> Iterator[Outcome]:
        from ..engines.hf.decoder import Decoder, Request

        requests = [
            Request(self._prompts[name], f"{seed} {name!a}", self._budgets[name])
            for name, seed in keys
        ]
        decoder = Decoder(self._traced, self._sampling, self._ends, on_tokens)
        for reply in decoder.answer(requests, self._model.settings.batch_size):
            key, prompt, trace = keys[reply.index], requests[reply.index].prompt, reply.trace
            response = self._traced.scorer.thinking.response(prompt, trace.token_ids.tolist())
            yield Outcome(key, trace, response, reply.state, len(prompt), reply.seconds)


class _LlamaEngine(_LocalEngine):
    def __init__(self, model: LlamaModel, prompts: Mapping[str, list[int]]) -> None:
        super().__init__(model, prompts)
        settings, metadata = model.settings, model.own_tokenizer.metadata
        self._sampling = sampling_of(metadata, settings.temperature, settings.top_k, settings.top_p)
        settings.require_varied_seeds(self._sampling["temp"])
        longest = max(len(ids) + self._budgets[name] for name, ids in prompts.items())
        self._traced = model.traced(longest, deepconf=True)
        reporter = self._traced.reporter
        self.space, self.grounding = reporter.scorer.space, reporter.scorer.grounding
        self.identity |= {**reporter.model(), "sampling": self._sampling}

    def answer(self, keys: Sequence[Key], on_tokens: OnTokens) -> Iterator[Outcome]:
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
