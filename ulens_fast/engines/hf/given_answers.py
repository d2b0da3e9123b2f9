"""Checking the token ids that a caller gives to `Lens.score`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.finish_reasons import finish_reason_of
from ...core.flags import Padding, id_list
from ...core.rule import Answer
from ...models.anatomy import Anatomy
from ...models.batches import MAX_TOKENS, checked_ids, require_unpadded


def check_answers(
    anatomy: Anatomy,
    padding: Padding,
    prompt_ids: Any,
    response_ids: Any,
    finish_reasons: Sequence[str | None] | None,
) -> list[Answer]:
    """The arguments of `Lens.score`, once they are known to be sound."""
    reasons = [None] * len(response_ids) if finish_reasons is None else finish_reasons
    if isinstance(reasons, str) or not len(prompt_ids) == len(response_ids) == len(reasons):
        raise ValueError(
            f"Each answer needs a prompt, a response and, if any are given, a finish reason; "
            f"got {len(prompt_ids)}, {len(response_ids)} and {finish_reasons!r:.60}."
        )
    answers, ends = [], end_tokens(anatomy)
    for index, given in enumerate(zip(prompt_ids, response_ids, reasons, strict=True)):
        prompt, response, reason = given
        name = f"answer {index}"
        ids = checked_ids(response, f"The response of {name}", anatomy.vocabulary)
        end = next((place for place, token in enumerate(ids, 1) if token in ends), None)
        answers.append(check_answer(anatomy, padding, prompt, ids[:end], reason, name))
    if hasattr(prompt_ids, "shape") and any(
        rows := padding.padded_rows([a.prompt for a in answers])
    ):
        raise ValueError(
            f"The prompt of answer {rows.index(True)} is padded to the length of the others. "
            "Pass each prompt without it: ids[attention_mask.bool()]."
        )
    return answers


def end_tokens(anatomy: Anatomy) -> list[int]:
    """The tokens at which the model's generation stops."""
    return id_list(anatomy.model.generation_config.eos_token_id)


def check_answer(
    anatomy: Anatomy, padding: Padding, prompt: Any, response: Any, reason: str | None, name: str
) -> Answer:
    """One answer, whole but for any padding after it. Errors call it `name`."""
    prompt = checked_ids(prompt, f"The prompt of {name}", anatomy.vocabulary)
    response = checked_ids(response, f"The response of {name}", anatomy.vocabulary)
    require_unpadded(prompt, f"The prompt of {name}", padding)
    pads = {*padding.pads} - {*padding.closers}
    while len(response) > 1 and response[-1] in pads:
        response.pop()  # generate pads a row that a criterion has stopped
    length, limit = len(prompt) + len(response) - 1, min(anatomy.max_tokens, MAX_TOKENS)
    if length > limit:
        raise ValueError(f"Scoring {name} takes {length:,} positions; the limit is {limit:,}.")
    has_end = response[-1] in end_tokens(anatomy)
    reason = finish_reason_of(reason) or ("stop" if has_end else "unknown")
    return Answer(prompt, response, reason, has_end)
