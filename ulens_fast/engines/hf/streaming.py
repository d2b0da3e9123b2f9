"""Following an answer while it is written: as an iterator of tokens, or to end it early."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import queue
import sys
import threading
from collections.abc import Callable, Generator

import torch

from ...core.lens import Lens, StreamedToken, StreamedTokens
from ...core.reader import Columns
from ...core.scorer import Scorer
from ...core.trace import Trace
from ...core.tracer import Tracer

OnToken = Callable[[Tracer, torch.Tensor, torch.Tensor], torch.Tensor]


def stream(
    generate: Callable[[OnToken], list[Trace]],
    scorer: Scorer,
    device: torch.device,
    on_finish: Callable[[list[Trace]], None],
) -> Generator[StreamedToken, None, None]:
    """Runs `generate` on a thread that takes each step only when the next token is asked for."""
    events: queue.SimpleQueue[StreamedToken | BaseException] = queue.SimpleQueue()
    go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
    shown = StreamedTokens(scorer)
    final: list[StreamedToken] = []
    traces: list[Trace] = []

    def on_token(tracer: Tracer, tokens: torch.Tensor, done: torch.Tensor) -> torch.Tensor:
        if len(tokens) != 1:
            raise ValueError(f"Lens.stream follows one sequence, not {len(tokens)}.")
        if final:  # a deferred stop check runs one step more, which is then dropped
            return torch.ones_like(done)
        last = bool(done)
        token = shown.next(int(tokens), tracer.recent()[-1, 0].cpu().numpy(), last)
        if not last:
            events.put(token)
            if go_on.get():
                return done
        final.append(token)
        return torch.ones_like(done)

    # These settings belong to a thread, so the caller's are carried over.
    inference = torch.is_inference_mode_enabled()
    autocast: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if torch.is_autocast_enabled(device.type):
        autocast = torch.autocast(device.type, torch.get_autocast_dtype(device.type))

    def work() -> None:
        try:
            with torch.inference_mode(inference), autocast:
                traces.extend(generate(on_token))
            events.put(dataclasses.replace(final[0], trace=traces[0]))
        except BaseException as error:
            events.put(error)

    worker = threading.Thread(target=work, name="ulens_fast.stream", daemon=True)
    worker.start()
    try:
        while isinstance(event := events.get(), StreamedToken) and event.trace is None:
            yield event
            go_on.put(True)
    finally:
        go_on.put(False)
        if not sys.is_finalizing():  # at exit the worker can no longer run
            worker.join()
        if traces:
            on_finish(traces)
    if isinstance(event, BaseException):
        raise event
    yield event


class StopWhenUncertain:
    """Ends a row when cone x entropy, averaged over its last `window` steps, passes `limit`.

    It also stops a row whose readings are NaN. The trace's `finish_reason` is "aborted".

    Args:
        lens: The `Lens` on the model that generates.
        limit: No number suits every model. Take the 80th percentile of that average's peak, over
            usual answers of yours.
        window: No row is stopped before this many steps.

    Example:
        model.generate(**inputs, stopping_criteria=[StopWhenUncertain(lens, limit)])
    """

    _reads_the_tracer = True  # so it is refused where steps are not read as they run

    def __init__(self, lens: Lens, limit: float, window: int = 32) -> None:
        if math.isnan(limit):
            raise ValueError("limit must be a number, not NaN.")
        if not isinstance(window, int) or window < 1:
            raise ValueError(f"window must be a whole number of steps from 1, not {window!r}.")
        self.lens, self.limit, self.window = lens, limit, window

    def __call__(self, input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
        """Which rows to stop now, as bools [B]."""
        latest = self.lens._tracer_of_this_thread().recent()[-self.window :]
        if len(latest) < self.window:
            return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        uncertainty = (latest[..., Columns.cone] * latest[..., Columns.entropy]).mean(0)
        return ~(uncertainty <= self.limit).to(input_ids.device)
