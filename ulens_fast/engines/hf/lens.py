"""`attach` and `Lens`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from ...core.marker import MarkerLike, find_marker
from ...core.reading import TextReading, Texts, read_texts
from ...core.space import Space, SpaceLike, space_for
from ...core.trace import Rule, Trace
from ...models.anatomy import Anatomy
from ...models.batches import BATCH_TOKENS
from ...models.tokenizer import own_tokenizer, text_tokenizer
from ...ops import resolve_backend
from .answers import check_answers
from .attachment import Attachment, ThreadState, require_unattached
from .modes import require_standard_generate
from .reader import Reader
from .recorder import Recorder
from .streaming import OnToken, StreamedToken, stream
from .teacher_forcing import teacher_force


def attach(
    model: Any,
    tokenizer: Any = None,
    *,
    space: SpaceLike | None = None,
    think_end: MarkerLike = "auto",
    backend: str = "auto",
    on_trace: Callable[[Trace], object] | None = None,
    deepconf: bool = False,
    extra: Mapping[str, SpaceLike] | None = None,
) -> Lens:
    """Makes every `model.generate` call leave a `Trace` for each sequence in `Lens.last`.

    `space` defaults to the four kinds of uncertainty, fitted once and then cached.
    `think_end` is the marker that ends the model's thinking: text, a token id, a list of ids, or
    None. `on_trace` is called with each finished trace, on the thread that generated it.
    `deepconf` also records the top 20 log-probabilities, which takes a second look at the logits.
    `extra` names further spaces, whose readings go to `Trace.extra`.
    """
    anatomy = Anatomy.of(model)
    require_standard_generate(anatomy.model)
    require_unattached(anatomy.model)
    resolve_backend(backend, anatomy.device)
    if on_trace is not None and not callable(on_trace):
        raise TypeError(f"on_trace must be a function, not {type(on_trace).__name__}.")
    if space is not None:
        space = space_for(space, anatomy)
        space.require_scorable()
    if not isinstance(extra or {}, Mapping) or not all(isinstance(n, str) for n in extra or ()):
        raise TypeError(f'extra must be like {{"feelings": space}}, not {extra!r:.60}.')
    further = {label: space_for(given, anatomy) for label, given in (extra or {}).items()}

    tokenizer = own_tokenizer(anatomy) if tokenizer is None else text_tokenizer(tokenizer)
    if tokenizer is None and space is None:
        raise ValueError(
            f"No tokenizer could be loaded for the model {anatomy.model.name_or_path!r}. "
            "Pass tokenizer=, or both space= and think_end=."
        )
    marker = find_marker(think_end, tokenizer, anatomy.vocabulary)
    rule = Rule(space or Space.fit(model, tokenizer), marker, tokenizer, further)
    return Lens(model, Reader(anatomy, rule, backend, deepconf, space is not None), on_trace)


class Lens:
    """Reads a model's answers as it generates them. `attach` makes one; it is a context manager."""

    def __init__(
        self, model: Any, reader: Reader, on_trace: Callable[[Trace], object] | None
    ) -> None:
        self._wrapped_model, self._rule, self._thread = model, reader.rule, ThreadState()
        self._backend = resolve_backend(reader.backend, reader.anatomy.device)
        self._attachment: Attachment | None
        self._attachment = Attachment(reader, self._thread, on_trace or (lambda trace: None))

    @property
    def space(self) -> Space:
        return self._rule.space

    @property
    def backend(self) -> str:
        """The kernel in use: "cpu", "cuda", "triton" or "torch"."""
        if self._attachment is not None:  # the model may have moved since attach
            reader = self._attachment.reader
            self._backend = resolve_backend(reader.backend, reader.anatomy.device)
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

    def read(
        self, texts: Texts, space: SpaceLike | None = None, *, batch_tokens: int = BATCH_TOKENS
    ) -> list[TextReading]:
        """Each text's readings by token read, without generating. A text may be token ids.

        `space` defaults to the lens's own.
        """
        reader = self._attached()
        if space is None:
            reader.require_fitted_weights()
        chosen = self.space if space is None else space_for(space, reader.anatomy)
        tokenizer = self._rule.tokenizer
        return read_texts(chosen, reader.anatomy, tokenizer, texts, batch_tokens, reader.backend)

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
        if self._attachment is not None:
            self._attachment.remove()
        self._attachment = self._wrapped_model = None

    def __enter__(self) -> Lens:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _attached(self) -> Reader:
        if self._attachment is None:
            raise RuntimeError("This lens is detached; call attach again.")
        return self._attachment.reader

    def _recorder_of_this_thread(self) -> Recorder:
        if self._thread.call is None:
            raise RuntimeError("StopWhenUncertain works only on the model that its lens reads.")
        return self._thread.call.recorder
