"""The patches on a model, which route each thread's decoding to the code that reads it."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from ...core.trace import Trace
from ...models.adapters import drop_adapters_by_row
from ..patch import Patch, patch_block
from .continuous import ManagerWatcher
from .reader import Reader
from .streaming import OnToken

if TYPE_CHECKING:
    from .call import Call

_attaching = threading.Lock()


class ThreadState(threading.local):
    call: Call | None = None
    busy = False  # inside generate
    on_token: OnToken | None = None  # for the next call
    last: list[Trace] | str = "this thread has not called generate since attach"  # or why not


def require_unattached(model: Any) -> None:
    if getattr(vars(model).get("_get_stopping_criteria"), "active", False):
        raise RuntimeError("This model already has a lens attached; detach that one first.")


class Attachment:
    def __init__(
        self, reader: Reader, thread: ThreadState, on_trace: Callable[[Trace], object]
    ) -> None:
        self.reader, self._thread, self._on_trace = reader, thread, on_trace
        self._watchers: weakref.WeakSet[ManagerWatcher] = weakref.WeakSet()
        model = reader.anatomy.model
        self._positional = list(inspect.signature(model.generate).parameters)
        with _attaching:
            require_unattached(model)
            self._patches = [
                Patch(model, "generate", self._generate),
                Patch(model, "_get_stopping_criteria", self._begin),
                Patch(model, "_update_model_kwargs_for_generation", self._step),
                Patch(model, "init_continuous_batching", self._init_continuous_batching),
                Patch(model, "generate_batch", self._generate_batch),
            ]
            for block, tap in reader.taps.items():
                self._patches += patch_block(reader.blocks[block], tap.forward)

    def remove(self) -> None:
        while self._patches:
            self._patches.pop().remove()
        for watcher in self._watchers:
            watcher.remove()

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from .call import Call

        reader, thread = self.reader, self._thread
        slot = reader.tap.slot
        outer = thread.call, thread.busy, slot.listening
        try:
            thread.call, thread.busy, slot.listening = None, True, False
            if outer[1]:  # token healing and self-drafting call generate from within generate
                return generate(*args, **kwargs)
            thread.last = "this thread's latest generate failed or gave no answer"
            arguments = {**dict(zip(self._positional, args, strict=False)), **kwargs}
            on_token, thread.on_token = thread.on_token, None
            thread.call = call = Call(reader, arguments, on_token)
            output, traces = call.finish(generate(*args, **kwargs))
        except BaseException:
            drop_adapters_by_row(reader.anatomy.model)
            raise
        finally:
            thread.call, thread.busy, slot.listening = outer
            for tap in reader.taps.values():
                tap.slot.state = None
        if traces is not None:
            try:
                thread.last = traces
                for trace in traces:
                    self._on_trace(trace)
            finally:
                thread.last = traces  # on_trace may have generated too
        return output

    def _begin(
        self, get_criteria: Callable[..., Any], generation_config: Any, **kwargs: Any
    ) -> Any:
        criteria = get_criteria(generation_config=generation_config, **kwargs)
        if self._thread.call is not None:
            return self._thread.call.begin(generation_config, criteria)
        if not self._thread.busy:
            self._thread.last = "generate was called through a reference taken before attach"
        return criteria

    def _step(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = self._thread.call
        return update(*args, **kwargs) if call is None else call.step(update, *args, **kwargs)

    def _init_continuous_batching(self, init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reader = self.reader
        reader.require_fitted_weights()
        manager = init(*args, **kwargs)
        if not any(watcher.watches(manager) for watcher in self._watchers):
            self._watchers.add(ManagerWatcher(manager, reader, self._on_trace))
        return manager

    def _generate_batch(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._thread.last = "a request of this thread's latest generate_batch failed"
        results = generate(*args, **kwargs)
        traces = [getattr(result, "ulens", None) for result in results.values()]
        if traces and None not in traces:
            self._thread.last = cast(list[Trace], traces)
        return results
