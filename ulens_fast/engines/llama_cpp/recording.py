"""`Recording`: the step record and the trace of one answer that a `Llama` generates."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from ...core.overrides import CAUSES
from ...core.reading import Floats
from ...core.rule import Answer
from ...core.steps import Columns
from ...core.token_texts import decode
from ...core.trace import Trace
from .scored_llama import ScoredLlama
from .tap import array_at

_MORE_ROWS = 256


class Recording:
    """One answer, as `Llama.generate` gives it after `prompt`.

    Attributes:
        token_ids: Those so far.
        rows: Their step record, and room for more.
        states: The scored block's output [D] at each step, if it `keeps_states`.
    """

    def __init__(
        self, scored: ScoredLlama, prompt: Sequence[int], keeps_states: bool = False
    ) -> None:
        self._scored, self.prompt, self._keeps_states = scored, list(prompt), keeps_states
        self.token_ids: list[int] = []
        self.rows: Floats = np.empty((0, scored.reader.columns.width), np.float32)
        self.states: list[Floats] = []
        self._address = 0  # of the rows
        self._broken_off = False
        self._failure: Exception | None = None
        self._causes: Sequence[str] = CAUSES

    def follow(self, tokens: Iterable[int]) -> Iterator[int]:
        """Passes the tokens through, and reads the step behind each while it is still there."""
        for token in tokens:
            if self._failure is None:
                try:
                    self._read(token, sampled=True)
                except Exception as error:  # it costs the answer its trace, and nothing else
                    self._failure = error
            self.token_ids.append(token)
            yield token
        self._broken_off = True  # only a stopping criterion makes `generate` return

    def require_read(self) -> None:
        """Raises what has kept a step from being read, if anything has."""
        if self._failure is not None:
            raise self._failure

    def trace(self, reason: str, limit: int | None = None, stops: Collection[str] = ()) -> Trace:
        """Scores the answer, which has a token, and ended for one of `FINISH_REASONS`."""
        self.require_read()
        scored, llm, ids = self._scored, self._scored.llm, self.token_ids
        rule, position = scored.scorer.rule, len(self.prompt) + len(ids) - 1
        # After an abort the model may have gone on to another answer.
        idle = reason != "aborted" and position < llm.n_ctx()
        if reads_on := idle and rule.needs_last_token_read(self.prompt, ids):
            llm.n_tokens = position  # drops any drafts
            llm.eval(ids[-1:])
            self._read(ids[-1], sampled=False)
        end_token = reason == "stop" and scored.is_end(ids[-1])
        if reason == "stop" and not end_token:
            # llama-cpp-python also says "stop" if a draft that it never verified is an end token.
            text = decode(rule.tokenizer, ids, special=False)
            reason = "stop" if any(stop in text for stop in stops) else "length"
        answer = Answer(
            prompt=self.prompt,
            token_ids=ids,
            finish_reason="aborted" if self._broken_off else reason,
            end_token=end_token,
            at_limit=len(ids) == limit,
            stop_strings=stops,
            causes=self._causes,
            trims_stop=True,
        )
        return rule.trace(answer, self.rows[: len(ids) + reads_on])

    def _read(self, token: int, sampled: bool) -> None:
        scored, step = self._scored, len(self.token_ids)
        if step == len(self.rows):
            self.rows = np.pad(self.rows, ((0, step + _MORE_ROWS), (0, 0)))
            self._address = self.rows.ctypes.data
        position = len(self.prompt) + step - 1
        address = ctypes.addressof(scored.tap.logits(position).contents)
        states = [scored.tap.state(block, position) for block in scored.reader.blocks]
        if self._keeps_states:
            self.states.append(array_at(states[0], scored.width).copy())
        row = self._address + step * self.rows.strides[0]
        scored.read_row(address, scored.vocabulary, states, token, row)
        if sampled:
            raw = array_at(address, scored.vocabulary)
            self.rows[step, Columns.overrides] = scored.sampler.judge(raw, token)
            self._causes = scored.sampler.causes
