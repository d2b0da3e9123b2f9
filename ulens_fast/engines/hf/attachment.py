"""The patches on a model, which route each thread's decoding to the code that reads it.

They wrap methods on the model object and register no hooks: compiled code notices a replaced
`forward`, but not a hook that is added later. These private parts have no public form:

    _get_stopping_criteria               the resolved settings, each token, and which rows are done
    _get_logits_processor                the scores that each token was chosen from
    _update_model_kwargs_for_generation  each step's raw logits; only the decoding loop calls it
    _prepare_model_inputs                noticing a `generate` that bypassed `steer`
    _sample                              noticing a model with its own loop

`continuous.py` has those of continuous batching.
"""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

from ...core.trace import Trace
from ...models.adapters import drop_adapters_by_row
from ...models.patch import Patch, Patches, patch_block, require_parts
from .call import Call
from .continuous import ManagerWatcher
from .scored_model import ScoredModel
from .streaming import OnToken
from .tap import Tap

_attaching = threading.Lock()
_attached: weakref.WeakSet[Any] = weakref.WeakSet()  # models


class ThreadState(threading.local):
    """What one lens knows of each thread's calls."""

    call: Call | None = None
    busy = False  # inside generate
    on_token: OnToken | None = None  # for the next call
    last: list[Trace] | str = "this thread has not called generate since attach"  # or why not


def require_unattached(model: Any) -> None:
    """Raises if the model has a lens already."""
    if model in _attached:
        raise RuntimeError("This model already has a lens attached; detach that one first.")


class _HeldStreamer:
    """Holds back the end of a caller's stream, so that its reader finds the trace ready."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._ended = streamer, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def end(self) -> None:
        self._ended = True

    def release(self) -> None:
        if self._ended:
            self._streamer.end()


class Attachment:
    """Patches the model when it is made."""

    def __init__(
        self, scored: ScoredModel, thread: ThreadState, on_trace: Callable[[Trace], object]
    ) -> None:
        self.scored, self._thread, self._on_trace = scored, thread, on_trace
        self._tap, self._patches = Tap(scored.blocks), Patches()
        self._watchers: weakref.WeakSet[ManagerWatcher] = weakref.WeakSet()
        model = scored.anatomy.model
        self._positional = list(inspect.signature(model.generate).parameters)
        wrappers: dict[str, Callable[..., Any]] = {
            "generate": self._generate,
            "_get_logits_processor": self._processors,
            "_get_stopping_criteria": self._begin,
            "_update_model_kwargs_for_generation": self._step,
            "init_continuous_batching": self._init_continuous_batching,
            "generate_batch": self._generate_batch,
        }
        require_parts(model, *wrappers)
        with _attaching:
            require_unattached(model)
            _attached.add(model)
            for name, wrapper in wrappers.items():
                # Beneath any steering, which must last until the final step has been read.
                self._patches.add(Patch(model, name, wrapper, inside=True))
            for index, block in scored.blocks.items():
                self._patches.add(*patch_block(block, self._tap.forward_of(index)))
            self._patches.on_removal(self._remove_watchers)

    def remove(self) -> None:
        """Later calls are not read. One that is running on another thread ends as it began."""
        with _attaching:
            _attached.discard(self.scored.anatomy.model)
            self._patches.close()

    def _remove_watchers(self) -> None:
        for watcher in self._watchers:
            watcher.remove()

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._patches.held() as attached:
            if not attached and not self._thread.busy:
                return generate(*args, **kwargs)
            arguments = {**dict(zip(self._positional, args, strict=False)), **kwargs}
            if (streamer := arguments.get("streamer")) is None:
                return self._read(functools.partial(generate, *args, **kwargs), arguments)
            held = _HeldStreamer(streamer)
            args = tuple(held if given is streamer else given for given in args)
            kwargs = {name: held if given is streamer else given for name, given in kwargs.items()}
            try:
                return self._read(functools.partial(generate, *args, **kwargs), arguments)
            finally:
                held.release()

    def _read(self, generate: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        thread, slot = self._thread, self._tap.slot
        outer = thread.call, thread.busy, slot.listening
        try:
            thread.call, thread.busy, slot.listening = None, True, False
            if outer[1]:  # token healing and self-drafting call generate from within generate
                return generate()
            thread.last = "this thread's latest generate failed or gave no answer"
            on_token, thread.on_token = thread.on_token, None
            thread.call = call = Call(self.scored, self._tap, arguments, on_token)
            output, traces = call.finish(generate())
        except BaseException:
            drop_adapters_by_row(self.scored.anatomy.model)
            raise
        finally:
            thread.call, thread.busy, slot.listening = outer
            slot.states.clear()
        if traces is not None:
            try:
                thread.last = traces
                for trace in traces:
                    self._on_trace(trace)
            finally:
                thread.last = traces  # on_trace may have generated too
        return output

    def _processors(
        self, get_processors: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        processors, call = get_processors(generation_config, *args, **kwargs), self._thread.call
        return processors if call is None else call.watch_processors(generation_config, processors)

    def _begin(
        self, get_criteria: Callable[..., Any], generation_config: Any, **kwargs: Any
    ) -> Any:
        criteria = get_criteria(generation_config=generation_config, **kwargs)
        if self._thread.call is not None:
            return self._thread.call.begin(generation_config, criteria)
        if not self._thread.busy and self._patches.open:
            self._thread.last = "generate was called through a reference taken before attach"
        return criteria

    def _step(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = self._thread.call
        return update(*args, **kwargs) if call is None else call.step(update, *args, **kwargs)

    def _init_continuous_batching(self, init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._patches.open:
            return init(*args, **kwargs)
        self.scored.follow_weights()
        manager = init(*args, **kwargs)
        if not any(watcher.watches(manager) for watcher in self._watchers):
            self._watchers.add(ManagerWatcher(manager, self.scored, self._tap, self._on_trace))
        return manager

    def _generate_batch(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._patches.held() as attached:
            if not attached:
                return generate(*args, **kwargs)
            self._thread.last = "a request of this thread's latest generate_batch failed"
            results = generate(*args, **kwargs)
        traces = [getattr(result, "ulens", None) for result in results.values()]
        if traces and None not in traces:
            self._thread.last = cast(list[Trace], traces)
        return results
