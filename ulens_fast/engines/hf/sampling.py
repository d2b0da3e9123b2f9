"""Choosing tokens with a random stream for each answer, so that its batch does not matter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...core.overrides import BAN, PENALTY, TEMPERATURE, Stage, bit_of

_TOP_K_OF_GENERATE = 50


@dataclass(frozen=True)
class Sampling:
    """A `temperature` of 0 is greedy, and a `top_k` of 0 is no limit."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()

    @classmethod
    def of(
        cls,
        config: Any,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Sampling:
        """What `generate` takes from a generation config. Any value given turns sampling on."""

        def setting(name: str, given: Any, default: Any) -> Any:
            return next(v for v in (given, getattr(config, name, None), default) if v is not None)

        samples = config.do_sample or (temperature, top_k, top_p) != (None, None, None)
        return cls(
            temperature=setting("temperature", temperature, 1.0) if samples else 0.0,
            top_k=setting("top_k", top_k, _TOP_K_OF_GENERATE),
            top_p=setting("top_p", top_p, 1.0),
            min_p=setting("min_p", None, 0.0),
            repetition_penalty=setting("repetition_penalty", None, 1.0),
            suppress_tokens=tuple(setting("suppress_tokens", None, ())),
        )

    def processed(
        self, logits: torch.Tensor, history: torch.Tensor
    ) -> tuple[torch.Tensor, list[Stage]]:
        """The float32 scores [B, V] for `choose`, and the stages that may override the model.

        Args:
            logits: [B, V], raw.
            history: [B, T], the ids so far.
        """
        import transformers as tf

        scores, stages = logits.float(), []
        if self.repetition_penalty != 1:
            penalty = tf.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))
            scores = penalty(history.to(scores.device), scores)
            stages.append(Stage(bit_of(PENALTY), scores))
        if self.suppress_tokens:
            ban = tf.SuppressTokensLogitsProcessor(self.suppress_tokens, scores.device)
            scores = ban(history, scores)
            stages.append(Stage(bit_of(BAN), scores))
        if self.temperature > 1:
            stages.append(Stage(bit_of(TEMPERATURE), scores))
        return scores, stages

    def choose(self, scores: torch.Tensor, uniforms: Sequence[float]) -> torch.Tensor:
        """A token [B] for `processed` scores [B, V] and a draw from [0, 1) for each row."""
        import transformers as tf

        if not self.temperature:
            return scores.argmax(1)
        # Cutting to the top k first spares top-p a sort of the whole vocabulary.
        scores, ids = scores.topk(min(self.top_k or scores.shape[1], scores.shape[1]))
        scores = scores / self.temperature
        if self.top_p < 1:
            scores = tf.TopPLogitsWarper(self.top_p)(None, scores)
        if self.min_p:
            scores = tf.MinPLogitsWarper(self.min_p)(None, scores)
        below = scores.softmax(1).cumsum(1)
        draws = below.new_tensor(uniforms)[:, None] * below[:, -1:]
        return ids.gather(1, (below < draws).sum(1, keepdim=True))[:, 0]
