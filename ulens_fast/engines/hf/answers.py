"""Checking the token ids that a caller gives to `Lens.score`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...models.anatomy import Anatomy
from ...models.batches import MAX_TOKENS, checked_ids
from ...trace import FINISH_REASONS


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    response: list[int]  # up to and including its first end-of-sequence token
    finish_reason: str


def check_answers(
    anatomy: Anatomy,
    tokenizer: Any,
    prompt_ids: Any,
    response_ids: Any,
    finish_reasons: Sequence[str | None] | None,
) -> list[Answer]:
    reasons = [None] * len(response_ids) if finish_reasons is None else finish_reasons
    if isinstance(reasons, str) or not len(prompt_ids) == len(response_ids) == len(reasons):
        raise ValueError(
            f"Each answer needs a prompt, a response and, if any are given, a finish reason; "
            f"got {len(prompt_ids)}, {len(response_ids)} and {finish_reasons!r:.60}."
        )
    return [
        check_answer(anatomy, tokenizer, *given, f"answer {index}")
        for index, given in enumerate(zip(prompt_ids, response_ids, reasons, strict=True))
    ]


def check_answer(
    anatomy: Anatomy, tokenizer: Any, prompt: Any, response: Any, reason: str | None, name: str
) -> Answer:
    if reason is not None and reason not in FINISH_REASONS:
        raise ValueError(
            f"The finish reason of {name} must be one of {FINISH_REASONS}, not {reason!r:.60}."
        )
    prompt = checked_ids(prompt, f"The prompt of {name}", anatomy.vocabulary)
    response = checked_ids(response, f"The response of {name}", anatomy.vocabulary)
    settings = anatomy.model.generation_config
    sources = (settings, anatomy.config, tokenizer)
    pads = {getattr(source, "pad_token_id", None) for source in sources}
    openers = {getattr(source, "bos_token_id", None) for source in sources}
    closers = end_tokens(settings.eos_token_id)
    for side, edge, natural in (("starts", prompt[:2], openers), ("ends", prompt[:-3:-1], closers)):
        # Where the padding token also opens or closes a text, one of them is no padding.
        if edge[0] in pads and (edge[0] not in natural or edge == [edge[0]] * 2):
            raise ValueError(
                f"The prompt of {name} {side} with padding (id {edge[0]}), which the model would "
                "read as text. Pass each prompt without it: ids[attention_mask.bool()]."
            )
    ends = np.flatnonzero(np.isin(response, closers))
    if len(ends):
        response = response[: ends[0] + 1]
    while not len(ends) and len(response) > 1 and response[-1] in pads:
        response.pop()  # generate pads a row that a criterion has stopped
    length, limit = len(prompt) + len(response) - 1, min(anatomy.max_tokens, MAX_TOKENS)
    if length > limit:
        raise ValueError(f"Scoring {name} takes {length:,} positions; the limit is {limit:,}.")
    return Answer(prompt, response, reason or ("stop" if len(ends) else "unknown"))


def end_tokens(eos_token_id: Any) -> list[int]:
    """`eos_token_id` in any of transformers' forms, as a list."""
    if eos_token_id is None:
        return []
    plain = eos_token_id.tolist() if hasattr(eos_token_id, "tolist") else eos_token_id
    return [plain] if isinstance(plain, int) else list(plain)
