"""What a run keeps of one answer."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ..core.trace import Floats, Rule, Trace
from ..fitting.basis import lowdin
from ..ops import fused_readout
from .questions import Question
from .run_folder import pack_state


def record_of(
    question: Question, seed: int, prompt: list[int], trace: Trace, state: Floats, rule: Rule
) -> dict[str, Any]:
    """`state` [D] is the one that the score read."""
    response = rule.response(prompt, trace.token_ids.tolist())
    basis = random_basis(len(state), len(trace.names))
    control = fused_readout(torch.zeros(1, 1), torch.tensor(state)[None], basis).cone.item()
    return {
        "id": question.id,
        "seed": seed,
        "question": question.text,
        "answer": question.answer,
        "response": response,
        "wrong": question.is_wrong(response) if trace.finish_reason == "stop" else None,
        **trace.summary(),
        "random_cone": None if math.isnan(control) else control,
        "token_ids": trace.token_ids.tolist(),
        "state": pack_state(state),
        "prompt_tokens": len(prompt),
    }


@functools.cache
def random_basis(width: int, directions: int, seed: int = 0) -> torch.Tensor:
    """[D, K], uniform over orthonormal bases."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randn(directions, width, generator=generator)
    return lowdin(drawn, ["random"] * directions).contiguous()
