"""Checking the token ids that a caller gives to `Lens.score`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.trace import FINISH_REASONS
from ...models.anatomy import Anatomy
from ...models.batches import MAX_TOKENS, checked_ids, end_tokens, require_unpadded, special_ids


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
    require_unpadded(prompt, f"The prompt of {name}", anatomy, tokenizer)
    pads = special_ids("pad_token_id", anatomy, tokenizer)
    closers = end_tokens(anatomy.model.generation_config.eos_token_id)
    ends = np.flatnonzero(np.isin(response, closers))
    if len(ends):
        response = response[: ends[0] + 1]
    while not len(ends) and len(response) > 1 and response[-1] in pads:
        response.pop()  # generate pads a row that a criterion has stopped
    length, limit = len(prompt) + len(response) - 1, min(anatomy.max_tokens, MAX_TOKENS)
    if length > limit:
        raise ValueError(f"Scoring {name} takes {length:,} positions; the limit is {limit:,}.")
    return Answer(prompt, response, reason or ("stop" if len(ends) else "unknown"))
