"""Turning a blocking `generate` into an iterator of tokens."""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import sys
import threading
from collections.abc import Callable, Generator

import torch

from ...core.rule import Rule
from ...core.streamed import StreamedToken, StreamedTokens
from ...core.trace import Trace
from .recorder import Recorder

OnToken = Callable[[Recorder, torch.Tensor, torch.Tensor], torch.Tensor]


def stream(
    generate: Callable[[OnToken], list[Trace]],
    rule: Rule,
    device: torch.device,
    on_finish: Callable[[list[Trace]], None],
) -> Generator[StreamedToken, None, None]:
    """Runs `generate` on a thread that takes each step only when the next token is asked for."""
    events: queue.SimpleQueue[StreamedToken | BaseException] = queue.SimpleQueue()
    go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
    shown = StreamedTokens(rule)
    final: list[StreamedToken] = []
    traces: list[Trace] = []

    def on_token(recorder: Recorder, tokens: torch.Tensor, done: torch.Tensor) -> torch.Tensor:
        if len(tokens) != 1:
            raise ValueError(f"Lens.stream follows one sequence, not {len(tokens)}.")
        if final:  # a deferred stop check runs one step more, which is then dropped
            return torch.ones_like(done)
        last = bool(done)
        token = shown.next(int(tokens), recorder.latest(1)[0, 0].cpu().numpy(), last)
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
