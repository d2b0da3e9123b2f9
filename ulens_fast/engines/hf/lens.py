"""The lens of a transformers model, whose patches route each thread's decoding to a `Call`.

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
import logging
import threading
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from transformers import (
    ContinuousBatchingManager,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation.streamers import BaseStreamer

from ...core.lens import Lens, StreamedToken
from ...core.reading import BATCH_TOKENS, Text, TextReading
from ...core.space import SpaceLike, space_for
from ...core.trace import Trace
from ...core.tracer import Tracer
from ...models.anatomy import drop_adapters_by_row
from ...models.patch import Patch, Patches, patch_block, require_attributes
from .call import Call
from .model import Tap, TracedModel

if TYPE_CHECKING:
    from .continuous import ManagerWatcher
    from .streaming import OnToken

_log = logging.getLogger("ulens_fast")
_attaching = threading.Lock()
_attached: weakref.WeakSet[PreTrainedModel] = weakref.WeakSet()


class _ThreadState(threading.local):
    """What one lens knows of each thread's calls."""

    call: Call | None = None
    busy = False  # inside generate
    on_token: OnToken | None = None  # for the next call
    last: list[Trace] | str = "this thread has not called generate since attach"  # or why not


def require_unattached(model: PreTrainedModel) -> None:
    """Raises if the model has a lens already."""
    if model in _attached:
        raise RuntimeError("This model already has a lens attached; detach that one first.")


class _HeldStreamer:
    """Holds back the end of a caller's stream, so that its reader finds the trace ready."""

    def __init__(self, streamer: BaseStreamer) -> None:
        self._streamer, self._ended = streamer, False

    def __getattr__(self, name: str) -> object:
        return getattr(self._streamer, name)

    def end(self) -> None:
        self._ended = True

    def release(self) -> None:
        if self._ended:
            self._streamer.end()


class TransformersLens(Lens):
    """See `Lens`. It patches the model when it is made, and lets go of it with the patches."""

    def __init__(
        self, given: PreTrainedModel, traced: TracedModel, on_trace: Callable[[Trace], object]
    ) -> None:
        """`given` is the caller's model, with any wrappers around that of `traced`."""
        self._given, self._scorer, self._on_trace = given, traced.scorer, on_trace
        self._traced: TracedModel | None = traced
        self._thread = _ThreadState()
        self._backend = traced.backend
        self._tap, self._patches = Tap(traced.blocks), Patches()
        self._watchers: weakref.WeakSet[ManagerWatcher] = weakref.WeakSet()
        model = traced.anatomy.model
        self._positional = list(inspect.signature(model.generate).parameters)
        wrappers: dict[str, Callable[..., object]] = {
            "generate": self._generate,
            "_get_logits_processor": self._processors,
            "_get_stopping_criteria": self._begin,
            "_update_model_kwargs_for_generation": self._step,
            "init_continuous_batching": self._init_continuous_batching,
            "generate_batch": self._generate_batch,
        }
        require_attributes(model, *wrappers)
        with _attaching:
            require_unattached(model)
            _attached.add(model)
            for name, wrapper in wrappers.items():
                # Beneath any steering, which must last until the final step has been read.
                self._patches.add(Patch(model, name, wrapper, inside=True))
            for index, block in traced.blocks.items():
                self._patches.add(*patch_block(block, self._tap.forward_of(index)))
            self._patches.on_removal(self._let_go)

    @property
    def backend(self) -> str:
        """See `Lens`."""
        if (traced := self._traced) is not None:  # the model may have moved since attach
            self._backend = traced.backend
        return self._backend

    @property
    def last(self) -> list[Trace]:
        """See `Lens`."""
        if isinstance(self._thread.last, str):
            raise RuntimeError(f"There are no traces: {self._thread.last}.")
        return self._thread.last

    def score(
        self,
        prompt_ids: Sequence[Sequence[int]],
        response_ids: Sequence[Sequence[int]],
        finish_reasons: Sequence[str | None] | None = None,
        *,
        batch_tokens: int = BATCH_TOKENS,
    ) -> list[Trace]:
        """See `Lens`."""
        from .teacher_forcing import check_answers, traces_of

        traced = self._attached()
        answers = check_answers(
            traced.anatomy, self._scorer.padding, prompt_ids, response_ids, finish_reasons
        )
        traced.follow_weights()
        return traces_of(traced, answers, batch_tokens)

    def read(
        self,
        texts: Sequence[Text],
        space: SpaceLike | None = None,
        *,
        batch_tokens: int = BATCH_TOKENS,
    ) -> list[TextReading]:
        """See `Lens`."""
        from ...models.given import read_texts

        traced = self._attached()
        if space is None:
            traced.follow_weights()
        chosen = self.space if space is None else space_for(space, traced.anatomy.shape)
        model, backend = traced.anatomy.model, traced.reader.backend
        return read_texts(chosen, model, self._scorer.tokenizer, texts, batch_tokens, backend)

    def stream(
        self, *args: object, **generate_kwargs: object
    ) -> Generator[StreamedToken, None, None]:
        """See `Lens`."""
        from .streaming import stream

        traced, model = self._attached(), self._given
        self._thread.last = "this thread's latest stream is unfinished, or failed"

        def generate(on_token: OnToken) -> list[Trace]:
            self._thread.on_token = on_token
            model.generate(*args, **generate_kwargs)
            return self.last

        def keep(traces: list[Trace]) -> None:
            self._thread.last = traces

        return stream(generate, self._scorer, traced.anatomy.device, keep)

    def detach(self) -> None:
        """Later calls are not read. One that is running on another thread ends as it began."""
        with _attaching:
            if self._patches.open:
                _attached.discard(self._attached().anatomy.model)
                self._patches.close()

    def _attached(self) -> TracedModel:
        traced = self._traced
        if traced is None or not self._patches.open:
            raise RuntimeError("This lens is detached; call attach again.")
        return traced

    def _tracer_of_this_thread(self) -> Tracer:
        call = self._thread.call
        return super()._tracer_of_this_thread() if call is None else call.tracer

    def _let_go(self) -> None:
        self._traced = self._given = None
        for watcher in self._watchers:
            watcher.remove()

    def _generate(self, generate: Callable[..., object], *args: object, **kwargs: object) -> object:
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

    def _read(self, generate: Callable[[], object], arguments: dict[str, object]) -> object:
        traced, thread, slot = self._traced, self._thread, self._tap.slot
        assert traced is not None  # the patches are held
        outer, is_nested = (thread.call, thread.busy, slot.listening), thread.busy
        try:
            thread.call, thread.busy, slot.listening = None, True, False
            if is_nested:  # token healing and self-drafting call generate from within generate
                return generate()
            thread.last = "this thread's latest generate failed or gave no answer"
            on_token, thread.on_token = thread.on_token, None
            thread.call = call = Call(traced, self._tap, arguments, on_token)
            output = generate()
            try:
                traces = call.traces(output)
            except Exception as error:  # it costs the call its traces, and nothing else
                _log.exception("The answers of a generate call could not be scored.")
                thread.last, traces = f"scoring them raised {error!r}", None
            output = call.returned(output, traces)
        except BaseException:
            drop_adapters_by_row(traced.anatomy.model)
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
        self,
        get_processors: Callable[..., LogitsProcessorList],
        generation_config: GenerationConfig,
        *args: object,
        **kwargs: object,
    ) -> LogitsProcessorList:
        processors, call = get_processors(generation_config, *args, **kwargs), self._thread.call
        return processors if call is None else call.watch_processors(generation_config, processors)

    def _begin(
        self,
        get_criteria: Callable[..., StoppingCriteriaList],
        generation_config: GenerationConfig,
        **kwargs: object,
    ) -> StoppingCriteriaList:
        criteria = get_criteria(generation_config=generation_config, **kwargs)
        if self._thread.call is not None:
            return self._thread.call.begin(generation_config, criteria)
        if not self._thread.busy and self._patches.open:
            self._thread.last = "generate was called through a reference taken before attach"
        return criteria

    def _step(self, update: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> object:
        call = self._thread.call
        return update(*args, **kwargs) if call is None else call.step(update, *args, **kwargs)

    def _init_continuous_batching(
        self, init: Callable[..., ContinuousBatchingManager], *args: object, **kwargs: object
    ) -> ContinuousBatchingManager:
        from .continuous import ManagerWatcher

        if (traced := self._traced) is None or not self._patches.open:
            return init(*args, **kwargs)
        traced.follow_weights()
        manager = init(*args, **kwargs)
        if not any(watcher.manager is manager for watcher in self._watchers):
            self._watchers.add(ManagerWatcher(manager, traced, self._tap, self._on_trace))
        return manager

    def _generate_batch(
        self, generate: Callable[..., Mapping[str, object]], *args: object, **kwargs: object
    ) -> Mapping[str, object]:
        with self._patches.held() as attached:
            if not attached:
                return generate(*args, **kwargs)
            self._thread.last = "a request of this thread's latest generate_batch failed"
            results = generate(*args, **kwargs)
        traces = [getattr(result, "ulens", None) for result in results.values()]
        if traces and None not in traces:
            self._thread.last = cast(list[Trace], traces)
        return results
