"""Evaluating a transformers model."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...core.flags import id_list
from ...core.space import Space
from ...engines.hf.sampling import Sampling
from ...engines.hf.scored_model import ScoredModel
from ...files.tensors import digest
from ...models.anatomy import Anatomy
from ...models.loading import context_of, default_budget, load_model, load_tokenizer, room_after
from ...models.tokenizer import own_tokenizer, text_tokenizer
from ..prompts import Prompter
from ..run_folder import Key
from ..settings import Settings
from .engine import Chats, Outcome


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
        self._scored = ScoredModel(
            model,
            tokenizer,
            self.space,
            settings.think_end,
            deepconf=True,
            reference=settings.reference,
            grounding=settings.grounding,
        )
        self.grounding = self._scored.rule.grounding
        marker = self._scored.rule.thinking.marker
        self._budget = settings.max_new_tokens or default_budget(marker is not None)
        self._ends = id_list(config.eos_token_id) or id_list(tokenizer.eos_token_id)
        self._batch_size = settings.batch_size
        self.identity = {
            **self._scored.rule.model._asdict(),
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
        from ...engines.hf.decoder import Decoder, Request  # imports transformers, which is slow

        requests = [
            Request(
                self._prompts[name], f"{seed} {name!a}", int(min(self._budget, self._room[name]))
            )
            for name, seed in keys
        ]
        decoder = Decoder(self._scored, self._sampling, self._ends, on_tokens)
        for reply in decoder.answer(requests, self._batch_size):
            prompt, trace = requests[reply.index].prompt, reply.trace
            response = self._scored.rule.thinking.response(prompt, trace.token_ids.tolist())
            yield Outcome(
                keys[reply.index], trace, response, reply.state, len(prompt), reply.seconds
            )
