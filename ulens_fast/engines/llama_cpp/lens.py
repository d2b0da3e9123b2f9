"""The lens of a `llama_cpp.Llama`, which follows its completions and chat completions."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.flags import finish_reason_of
from ...core.lens import Lens
from ...core.reporter import Result, add_copies
from ...core.trace import Trace
from ...models.patch import Method, Patch, Patches
from .model import Recording, TracedLlama

Chunk = dict[str, Any]  # a whole response, or a piece of a streamed one

_log = logging.getLogger("ulens_fast")


@dataclass
class Request:
    """One of a server's. `result` is the `ulens` object of its choice, once that has ended."""

    options: Mapping[str, Any] = field(default_factory=dict)
    result: Result | None = None


SERVING: contextvars.ContextVar[Request] = contextvars.ContextVar("ulens_fast")


@dataclass
class _Call:
    """One of the user's. Some chat formats piece an answer together from several completions."""

    request: Request
    traces: list[Trace] = field(default_factory=list)
    completions: int = 0
    recording: Recording | None = None  # of the completion that is under way
    ended: bool = False
    failed: bool = False  # whether scoring did


class LlamaLens(Lens):
    """See `Lens`."""

    def __init__(self, traced: TracedLlama, on_trace: Callable[[Trace], object]) -> None:
        self._traced, self._scorer, self._on_trace = traced, traced.reporter.scorer, on_trace
        self._thread = threading.local()
        self._running: _Call | None = None  # only while the model's own code is
        self._patches = Patches()
        self._patches.on_removal(traced.close)
        self._patches.add(
            Patch(traced.llm, "create_chat_completion", self._call),
            Patch(traced.llm, "create_completion", self._completion),
            Patch(traced.llm, "create_completion", self._call),
            Patch(traced.llm, "generate", self._generate),
        )

    @property
    def backend(self) -> str:
        """The kernel in use. llama.cpp's results are on the host, wherever the model runs."""
        return self._traced.reader.backend

    @property
    def last(self) -> list[Trace]:
        """A trace for each completion behind this thread's latest call, which is one as a rule.

        It raises RuntimeError if that call failed or is still streaming, or there was none.
        """
        call: _Call | None = getattr(self._thread, "call", None)
        if call is None or not call.ended or call.failed:
            raise RuntimeError(
                "There are no traces: this thread's latest completion is unfinished or failed, or "
                "there was none. Llama.generate alone leaves none."
            )
        return call.traces

    def detach(self) -> None:
        """Leaves the model to run as before, once any stream has ended. `last` stays."""
        self._patches.close()

    def _call(self, original: Method, *args: object, **kwargs: object) -> Chunk | Iterator[Chunk]:
        if self._running is not None or not self._patches.open:
            return original(*args, **kwargs)
        call = self._thread.call = _Call(SERVING.get(Request()))
        with self._patches.held():
            response = self._run(call, original, *args, **kwargs)
        if not isinstance(response, dict):
            return self._stream(call, response)
        return _ended(call, response)

    def _stream(self, call: _Call, chunks: Generator[Chunk, None, None]) -> Iterator[Chunk]:
        with self._patches.held(), contextlib.closing(chunks):
            try:
                while (chunk := self._run(call, next, chunks, None)) is not None:
                    yield _ended(call, chunk) if _reason(chunk) else chunk
            except GeneratorExit:
                self._finish(call, "aborted", {})
                call.ended = True
                raise

    def _run(self, call: _Call, function: Method, /, *args: object, **kwargs: object) -> Any:
        self._running = call
        try:
            return function(*args, **kwargs)
        finally:
            self._running = None

    def _completion(
        self, original: Method, *args: object, **kwargs: object
    ) -> Chunk | Iterator[Chunk]:
        response = original(*args, **kwargs)
        if (call := self._running) is None:
            return response
        given = inspect.signature(original).bind(*args, **kwargs)
        given.apply_defaults()

        def seen(chunk: Chunk) -> Chunk:
            if reason := _reason(chunk):
                self._finish(call, finish_reason_of(reason) or "unknown", given.arguments)
            return chunk

        return seen(response) if isinstance(response, dict) else (seen(c) for c in response)

    def _generate(
        self, original: Method, tokens: Sequence[int], *args: object, **kwargs: object
    ) -> Iterator[int]:
        generated = original(tokens, *args, **kwargs)
        if (call := self._running) is None:
            self._thread.call = None
            return generated
        call.completions += 1
        call.recording, call.request.result = Recording(self._traced, tokens), None
        return call.recording.follow(generated)

    def _finish(self, call: _Call, reason: str, arguments: Mapping[str, Any]) -> None:
        recording, call.recording = call.recording, None
        if recording is None or not recording.token_ids:
            return
        stop = arguments.get("stop") or ()
        stops = [stop] if isinstance(stop, str) else stop
        try:
            trace = recording.trace(reason, arguments.get("max_tokens"), stops)
            if call.completions == 1:  # no one trace describes an answer that is made of several
                served, options = self._traced.reporter.served, call.request.options
                call.request.result = served(trace, recording.prompt, False, **options)
        except Exception:
            _log.exception("An answer could not be scored.")
            call.failed = True
            return
        call.traces.append(trace)
        self._on_trace(trace)


def _reason(chunk: Chunk) -> str | None:
    return chunk["choices"][0].get("finish_reason") if chunk["choices"] else None


def _ended(call: _Call, chunk: Chunk) -> Chunk:
    chunk["choices"][0]["ulens"], call.ended = call.request.result, True
    add_copies(chunk["choices"][0])
    return chunk
