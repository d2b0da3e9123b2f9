"""In a server's worker: one launch for each step's whole batch. It keeps no request's readings."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..ops import Stage
from .flags import Processing
from .reader import Reader, States, mark_unread
from .settings import Settings


class ServerStep:
    """Each step is a `read`, a `judge` for each part that may have been overridden, and `rows`.

    Between `read` and `judge`, the engine tells `enter` of each stage that may override the model.
    The launch waits for the tokens, unless there may be such a stage. A failure costs the step's
    answers their scores and nothing else.
    """

    def __init__(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, vocabulary: int
    ) -> None:
        self._reader, self._device = Reader(settings.columns, settings.backend), device
        self._blocks, self._width = settings.blocks, len(settings.space.basis)
        self._count = 0
        self._step: tuple[torch.Tensor, States, torch.Tensor | None] | None = None
        self._early: torch.Tensor | None = None  # its rows, if it was read before it was sampled
        self._first = torch.empty(0)  # then [B], the model's own choices
        self._judged = 0  # rows
        self._first_stage = 0  # the bits of any that processes the whole step in place
        self._done: list[Stage] = []  # of the part that is to be judged next
        self._running = 0  # the bits of its stage that has been entered, and has not ended
        # A missing back end is refused, and the kernels are ready, before any request.
        logits = torch.zeros(1, vocabulary, dtype=dtype, device=device)
        states = logits.new_zeros(1, self._width)
        first = logits.new_empty(1, dtype=torch.long)
        rows = self._reader.read(logits, dict.fromkeys(self._blocks, states), first=first)
        self._reader.judge(rows, logits, first, first)

    def require_states(self, states: Sequence[torch.Tensor], tokens: int) -> None:
        """Raises unless the model has returned each block's state for each token."""
        sound = len(states) == len(self._blocks)
        for state in states:
            sound = sound and state.shape[1:] == (self._width,) and state.shape[0] >= tokens
        if not sound:
            raise RuntimeError(
                f"ulens_fast needs {len(self._blocks)} states of width {self._width} for each of "
                f"{tokens} tokens, and the model returned {[tuple(s.shape) for s in states]}."
            )

    def read(
        self,
        logits: torch.Tensor,
        states: Sequence[torch.Tensor],
        may_override: bool,
        among: tuple[int, torch.Tensor] | None = None,
        first_stage: int = 0,
    ) -> None:
        """Takes a step. Until `rows`, its logits must stay as they are.

        If it `may_override`, that holds only for those of the tokens that get chosen.

        Args:
            logits: [B, V], raw.
            states: [B, D] for each of the settings' `blocks`.
            may_override: Whether more than plain sampling applies to any row.
            among: If the states are those of N tokens: N, and the places [B] of the logits.
            first_stage: The bits of a stage that all rows go through before any `enter`.
        """
        self._first_stage, self._running, self._done = first_stage, first_stage, []
        self._count, self._early, self._judged = logits.shape[0], None, 0
        try:
            tokens, places = among or (self._count, None)
            self.require_states(states, tokens)
            self._step = logits, dict(zip(self._blocks, states, strict=True)), places
            if may_override:  # now, since a grammar will mask the logits in place
                self._first = logits.new_empty(self._count, dtype=torch.long)
                self._early = self._reader.read(
                    logits, self._step[1], None, places, first=self._first
                )
        except Exception as error:
            self._give_up(error)

    @property
    def wants_judging(self) -> bool:
        """Whether `read` was told that something may override the model in this step."""
        return self._early is not None

    def enter(self, bits: int, scores: torch.Tensor) -> None:
        """A stage is about to process the next rows' `scores` [n, V]. A first one costs no copy."""
        if not self.wants_judging:
            return
        try:
            if self._running not in (0, bits):
                self._done.append(Stage(self._running, scores.clone()))
            self._running = bits
        except Exception as error:
            self._give_up(error)

    def judge(
        self,
        processed: torch.Tensor,
        chosen: torch.Tensor,
        temperatures: torch.Tensor | None = None,
    ) -> None:
        """Takes the step's next n rows: their final scores [n, V] and tokens [n, 1]."""
        if self._step is None or self._early is None:  # an earlier part of the step has failed
            return
        try:
            part = slice(self._judged, self._judged + len(chosen))
            rows, logits, self._judged = self._early[part], self._step[0][part], part.stop
            if self._running:
                processing = Processing(
                    [*self._done, Stage(self._running, processed)], temperatures
                )
                self._reader.judge(rows, logits, chosen, self._first[part], processing)
            self._running, self._done = self._first_stage, []
        except Exception as error:
            self._give_up(error)

    def rows(self, chosen: torch.Tensor) -> torch.Tensor:
        """The step's rows [B, width] on the device, given its tokens [B]."""
        step, early, self._step, self._early = self._step, self._early, None, None
        if step is not None:
            try:
                logits, states, places = step
                if early is None:
                    return self._reader.read(logits, states, chosen, places)
                if self._judged != self._count:
                    raise RuntimeError(f"{self._judged} of {self._count} rows were judged.")
                # A replay of given tokens replaces them after the sampler, and so after `judge`.
                self._reader.judge(early, logits, chosen, self._first)
                return early
            except Exception as error:
                self._give_up(error)
        shape = self._count, self._reader.columns.width
        return mark_unread(torch.empty(shape, dtype=torch.float32, device=self._device))

    def _give_up(self, error: Exception) -> None:
        self._step = self._early = None
        self._reader.give_up(error)
