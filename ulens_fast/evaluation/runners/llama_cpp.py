"""Evaluating a GGUF file with llama.cpp, one answer at a time."""

from __future__ import annotations

import datetime
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...core.marker import find_marker
from ...core.reference import references_named
from ...core.serving.settings import Settings as LensSettings
from ...core.space import Space
from ...engines.llama_cpp.asking import answer, sampling_of
from ...engines.llama_cpp.loading import load_llama, require_gguf_options
from ...engines.llama_cpp.recording import Recording
from ...engines.llama_cpp.scored_llama import ScoredLlama, chosen_grounding, default_space
from ...engines.llama_cpp.tokenizer import GgufTokenizer
from ...files.tensors import digest
from ...models.loading import default_budget, room_after
from ...models.tokenizer import text_tokenizer
from ..prompts import Prompter
from ..run_folder import Key
from ..settings import Settings
from .engine import Chats, Outcome, seed_of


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
        self.grounding = chosen_grounding(model, settings.grounding, settings.think_end)
        usual = references_named(settings.reference)
        lens = LensSettings(
            self.space,
            None,
            settings.think_end,
            references=usual,
            deepconf=True,
            grounding=self.grounding,
        )
        self._scored = ScoredLlama(model, lens, tokenizer)
        self.identity = {
            **self._scored.scorer.model(),
            "sampling": self._sampling,
            "budget": budget,
            "prompts": digest(self._prompts, {}),
        }

    def answer(self, keys: Sequence[Key], on_tokens: Callable[[int], object]) -> Iterator[Outcome]:
        """See `Engine`."""
        scored = self._scored
        for key in keys:
            start, prompt, budget = time.monotonic(), self._prompts[key[0]], self._budgets[key[0]]
            recording = Recording(scored, prompt, keeps_states=True)
            for reason in answer(scored, recording, budget, seed_of(key), self._sampling):
                on_tokens(1)
                if reason is not None:
                    trace = recording.trace(reason, budget)
            response = scored.scorer.rule.thinking.response(prompt, recording.token_ids)
            state = next(iter(recording.states[trace.thinking_steps :]), None)
            yield Outcome(key, trace, response, state, len(prompt), time.monotonic() - start)

    def close(self) -> None:
        """A model that was given stays loaded."""
        self._scored.close()
        if self._owned:
            self._scored.llm.close()
