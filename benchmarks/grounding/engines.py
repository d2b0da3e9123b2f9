"""Answering groups of prompts with the product's own decoder, or with llama.cpp."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ulens_fast import Grounding, Trace, attach
from ulens_fast.core.flags import id_list
from ulens_fast.core.scorer import Keywords
from ulens_fast.engines.hf.decoder import Decoder, Request, Sampling
from ulens_fast.engines.hf.model import TracedModel
from ulens_fast.engines.llama_cpp.loading import identity_of_llama, load_llama
from ulens_fast.models.loading import load_model, load_tokenizer

from ..readings.ragged import pack_weights
from .sets import Set

Prompts = dict[str, list[int]]  # by name

_AT_ONCE, _LONGEST = 12, 2048


class Transformers:
    """The model's own grounding is bundled or cached, or is fitted first."""

    def __init__(self, name: str, dtype: str = "auto") -> None:
        self.tokenizer, model = load_tokenizer(name), load_model(name, dtype=dtype)
        if model.device.type == "cpu" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            pack_weights(model)
        grounding = Grounding.fit(model, self.tokenizer)
        # The paper's score is no part of this study, so a model needs no space of its own.
        keywords = Keywords(
            space=grounding.space, deepconf=True, reference=None, grounding=grounding
        )
        self.traced = TracedModel(model, self.tokenizer, keywords)

    def answer(self, groups: list[Prompts], how: Set) -> Iterator[tuple[str, Trace]]:
        ends = id_list(self.traced.anatomy.model.generation_config.eos_token_id)
        decoder = Decoder(self.traced, Sampling(how.temperature), ends)
        everything = {name: ids for group in groups for name, ids in group.items()}
        shares_little = how.thinking or len(everything) == len(groups)
        with decoder.sharing(list(everything.values())):
            for group in [everything] if shares_little else groups:
                requests = [Request(ids, name, how.budget) for name, ids in group.items()]
                for reply in decoder.answer(requests, _AT_ONCE):
                    yield requests[reply.index].seed, reply.trace


class LlamaCpp:
    """A GGUF file of the model `name`, read with the grounding of the original weights."""

    def __init__(self, name: str, file: str) -> None:
        self.tokenizer, self._llm = load_tokenizer(name), load_llama(file, _LONGEST, None)
        original = Grounding.fit(load_model(name), self.tokenizer)
        grounding = original.for_weights(identity_of_llama(self._llm).weights)
        options: dict[str, Any] = {"deepconf": True, "reference": None, "grounding": grounding}
        self._lens = attach(self._llm, space=grounding.space, **options)

    def answer(self, groups: list[Prompts], how: Set) -> Iterator[tuple[str, Trace]]:
        for name, ids in (pair for group in groups for pair in group.items()):
            self._llm.create_completion(ids, max_tokens=how.budget, temperature=how.temperature)
            yield name, self._lens.last[0]
