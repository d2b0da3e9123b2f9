"""What a run keeps of one answer."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..core.steps import project
from ..files.formats import plain_values
from ..files.tensors import pack_floats
from ..fitting.basis import lowdin
from .questions import Question
from .run_folder import Key
from .runners.engine import Outcome, Refusal


def record_of(question: Question, outcome: Outcome | Refusal, whole_trace: bool) -> dict[str, Any]:
    """The answer, graded if it has a key, as plain JSON values.

    A refusal stands as an unfinished answer with no token and no score.
    """
    if isinstance(outcome, Refusal):
        nothing = {"score": None, "finish_reason": "aborted", "baselines": {"length": 0}}
        return {**_heading(question, outcome.key, "", None), **nothing, "refused": outcome.reason}
    trace, of_state = outcome.trace, {}
    if (state := outcome.state) is not None:
        control = project(torch.tensor(state)[None], random_basis(len(state), len(trace.names)))
        of_state = {"random_cone": plain_values(control.cone.item()), "state": pack_floats(state)}
    wrong = question.is_wrong(outcome.response) if trace.finish_reason == "stop" else None
    return {
        **_heading(question, outcome.key, outcome.response, wrong),
        **trace.summary(),
        "token_ids": trace.token_ids.tolist(),
        **of_state,
        "prompt_tokens": outcome.prompt_tokens,
        "seconds": round(outcome.seconds, 4),
        **({"trace": trace.to_dict()} if whole_trace else {}),
    }


def _heading(question: Question, key: Key, response: str, wrong: bool | None) -> dict[str, Any]:
    return {
        "id": question.id,
        "seed": key[1],
        "question": question.text,
        "answer": question.answer,
        "response": response,
        **({} if question.answer is None else {"wrong": wrong}),
    }


@functools.cache
def random_basis(width: int, directions: int, seed: int = 0) -> torch.Tensor:
    """[D, K], uniform over orthonormal bases."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randn(directions, width, generator=generator)
    return lowdin(drawn, ["random"] * directions).contiguous()
