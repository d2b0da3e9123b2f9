"""`attach` and `Lens`."""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, cast

from ...models.adapters import drop_adapters_by_row
from ...models.anatomy import Anatomy
from ...models.marker import MarkerLike, find_marker
from ...models.tokenizer import own_tokenizer
from ...ops import resolve_backend
from ...spaces.space import Space
from ...trace import Rule, Trace
from .answers import check_answers
from .continuous import ManagerWatcher
from .modes import require_standard_generate
from .patch import Patch
from .reader import Reader
from .recorder import Recorder
from .scoring import BATCH_TOKENS, teacher_force
from .streaming import OnToken, StreamedToken, stream

if TYPE_CHECKING:
    from .call import Call

_attaching = threading.Lock()


def attach(
    model: Any,
    tokenizer: Any = None,
    *,
    space: Space | str | os.PathLike[str] | None = None,
    think_end: MarkerLike = "auto",
    backend: str = "auto",
    on_trace: Callable[[Trace], object] | None = None,
    deepconf: bool = False,
) -> Lens:
    """Makes every `model.generate` call leave a `Trace` for each sequence in `Lens.last`.

    `space` defaults to the four kinds of uncertainty, fitted once and then cached.
    `think_end` is the marker that ends the model's thinking: text, a token id, a list of ids, or
    None. `on_trace` is called with each finished trace, on the thread that generated it.
    `deepconf` also records the top 20 log-probabilities, which takes a second look at the logits.
    """
    anatomy = Anatomy.of(model)
    require_standard_generate(anatomy.model)
    _require_unattached(anatomy.model)
    resolve_backend(backend, anatomy.device)
    if on_trace is not None and not callable(on_trace):
        raise TypeError(f"on_trace must be a function, not {type(on_trace).__name__}.")
    if isinstance(space, (str, os.PathLike)):
        space = Space.load(space)
    if space is not None:
        if not isinstance(space, Space):
            raise TypeError(f"space must be a Space or its file, not {type(space).__name__}.")
        space.require_match(anatomy)
        if len(space.names) < 2:
            raise ValueError("A score needs a space of two directions or more; this one has one.")

    # A multimodal processor holds the tokenizer.
    tokenizer = own_tokenizer(anatomy) if tokenizer is None else tokenizer
    tokenizer = (
        tokenizer if hasattr(tokenizer, "encode") else getattr(tokenizer, "tokenizer", tokenizer)
    )
    if tokenizer is None and space is None:
        raise ValueError(
            f"No tokenizer could be loaded for the model {anatomy.model.name_or_path!r}. "
            "Pass tokenizer=, or both space= and think_end=."
        )
    if tokenizer is not None and not hasattr(tokenizer, "unk_token_id"):
        raise TypeError(f"Expected a transformers tokenizer, not {type(tokenizer).__name__}.")
    marker = find_marker(think_end, tokenizer, anatomy.vocabulary)
    rule = Rule(space or Space.fit(model, tokenizer), marker, tokenizer)
    return Lens(model, Reader(anatomy, rule, backend, deepconf, space is not None), on_trace)


def _require_unattached(model: Any) -> None:
    if getattr(vars(model).get("_get_stopping_criteria"), "active", False):
        raise RuntimeError("This model already has a lens attached; detach that one first.")


def _unpatched_replica(replicate: Callable[[], Any]) -> Any:
    """A `DataParallel` replica copies the block's attributes, and must run its own weights."""
    replica = replicate()
    for name in ("forward", "_replicate_for_data_parallel"):
        vars(replica).pop(name, None)
    return replica


class _PerThread(threading.local):
    call: Call | None = None
    busy = False  # inside generate
    on_token: OnToken | None = None
    last: list[Trace] | str = "this thread has not called generate since attach"


class Lens:
    """Reads a model's answers as it generates them. `attach` makes one; it is a context manager."""

    def __init__(
        self, model: Any, reader: Reader, on_trace: Callable[[Trace], object] | None
    ) -> None:
        self._wrapped_model = model
        self._on_trace = on_trace or (lambda trace: None)
        self._watchers: weakref.WeakSet[ManagerWatcher] = weakref.WeakSet()
        self._reader: Reader | None = reader
        self._rule = reader.rule
        self._backend = resolve_backend(reader.backend, reader.anatomy.device)
        self._thread = _PerThread()
        inner = reader.anatomy.model
        self._positional = list(inspect.signature(inner.generate).parameters)
        with _attaching:
            _require_unattached(inner)
            self._patches = [
                Patch(inner, "generate", self._generate),
                Patch(inner, "_get_stopping_criteria", self._begin),
                Patch(inner, "_update_model_kwargs_for_generation", self._step),
                Patch(inner, "init_continuous_batching", self._init_continuous_batching),
                Patch(inner, "generate_batch", self._generate_batch),
                Patch(reader.block, "forward", reader.tap.forward),
                Patch(reader.block, "_replicate_for_data_parallel", _unpatched_replica),
            ]

    @property
    def space(self) -> Space:
        return self._rule.space

    @property
    def backend(self) -> str:
        """The kernel in use: "cpu", "cuda", "triton" or "torch"."""
        if self._reader is not None:  # the model may have moved since attach
            self._backend = resolve_backend(self._reader.backend, self._reader.anatomy.device)
        return self._backend

    @property
    def think_end(self) -> list[int] | None:
        """The marker's token ids."""
        return None if self._rule.marker is None else list(self._rule.marker.ids)

    @property
    def last(self) -> list[Trace]:
        """A trace for each sequence that this thread's latest `generate` returned."""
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
        """Traces for answers generated elsewhere, from one teacher-forced pass.

        Ids come without padding. A response ends at its first end-of-sequence token. Answers of
        like length run together, up to `batch_tokens` tokens at a time.
        """
        reader = self._attached()
        answers = check_answers(
            reader.anatomy, self._rule.tokenizer, prompt_ids, response_ids, finish_reasons
        )
        reader.require_fitted_weights()
        prompts, responses = [a.prompt for a in answers], [a.response for a in answers]
        traces = {
            index: self._rule.trace(steps, answers[index].finish_reason)
            for index, steps in teacher_force(reader, prompts, responses, batch_tokens)
        }
        return [traces[index] for index in range(len(answers))]

    def stream(self, *args: Any, **generate_kwargs: Any) -> Generator[StreamedToken, None, None]:
        """Runs `generate` for one sequence, and yields each token with its readings.

        The last token carries the trace. Leaving the loop, or closing the iterator if you kept it,
        stops generation; `last` then holds what was read so far.
        """
        reader, model = self._attached(), self._wrapped_model
        self._thread.last = "this thread's latest stream is unfinished, or failed"

        def generate(on_token: OnToken) -> list[Trace]:
            self._thread.on_token = on_token
            model.generate(*args, **generate_kwargs)
            return self.last

        def keep(traces: list[Trace]) -> None:
            self._thread.last = traces

        return stream(generate, self._rule, reader.anatomy.device, keep)

    def detach(self) -> None:
        """Leaves the model as it was found. `last` stays readable."""
        while self._patches:
            self._patches.pop().remove()
        for watcher in self._watchers:
            watcher.remove()
        self._reader = self._wrapped_model = None

    def __enter__(self) -> Lens:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _attached(self) -> Reader:
        if self._reader is None:
            raise RuntimeError("This lens is detached; call attach again.")
        return self._reader

    def _recorder_of_this_thread(self) -> Recorder:
        if self._thread.call is None:
            raise RuntimeError("StopWhenUncertain works only on the model that its lens reads.")
        return self._thread.call.recorder

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from .call import Call

        reader, thread = self._attached(), self._thread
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
            slot.state = None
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
        reader = self._attached()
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
