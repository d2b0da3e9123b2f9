"""Answering a prompt of token ids, for the commands."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from ...core.streamed import StreamedToken, StreamedTokens
from .recording import Recording
from .scored_llama import ScoredLlama


def sampling_of(
    metadata: Mapping[str, str],
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    samples: bool = False,
) -> dict[str, float]:
    """The options of `Llama.generate`: those given, or else the file's, or else none that act.

    It is greedy unless it `samples`, an option is given, or the file names a temperature.
    """
    given = {"temp": temperature, "top_k": top_k, "top_p": top_p, "min_p": None}
    samples = samples or any(value is not None for value in given.values())
    options = {}
    for name, idle in {"temp": float(samples), "top_k": 0, "top_p": 1.0, "min_p": 0.0}.items():
        own = type(idle)(metadata.get(f"general.sampling.{name}", idle))
        options[name] = own if (value := given[name]) is None else value
    return options


def answer(
    scored: ScoredLlama, recording: Recording, budget: int, seed: int, sampling: Mapping[str, Any]
) -> Iterator[str | None]:
    """Fills `recording`. After each token it yields None, or for the last the finish reason."""
    scored.llm.set_seed(seed % (2**32 - 1))  # the largest asks for a random one
    for token in recording.follow(scored.llm.generate(recording.prompt, **sampling)):
        full = len(recording.token_ids) == budget
        yield (reason := "stop" if scored.is_end(token) else "length" if full else None)
        if reason:
            return


def streamed_answer(
    scored: ScoredLlama, prompt: list[int], budget: int, seed: int | None
) -> Generator[StreamedToken, None, None]:
    """Greedy, or with a `seed` under the model's own sampling. The last token has the trace."""
    recording, shown = Recording(scored, prompt), StreamedTokens(scored.scorer.rule)
    sampling = sampling_of(scored.llm.metadata, 0 if seed is None else None, samples=True)
    for reason in answer(scored, recording, budget, seed or 0, sampling):
        recording.require_read()
        row = recording.rows[len(recording.token_ids) - 1]
        token = shown.next(recording.token_ids[-1], row, reason is not None)
        yield dataclasses.replace(token, trace=recording.trace(reason, budget)) if reason else token
