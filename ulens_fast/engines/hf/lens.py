"""`attach` and `Lens`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from ...core.marker import MarkerLike
from ...core.reading import BATCH_TOKENS, Text, TextReading
from ...core.reference import ReferenceLike
from ...core.space import Space, SpaceLike, space_for
from ...core.trace import Trace
from ...models.anatomy import Anatomy
from ...models.texts import read_texts
from ...ops import resolve_backend
from .given_answers import check_answers
from .modes import require_standard_generate
from .recorder import Recorder
from .scored_model import ScoredModel
from .streaming import OnToken, StreamedToken, stream
from .teacher_forcing import traces_of


def attach(
    model: Any,
    tokenizer: Any = None,
    *,
    space: SpaceLike | None = None,
    reference: ReferenceLike = "auto",
    think_end: MarkerLike = "auto",
    backend: str = "auto",
    on_trace: Callable[[Trace], object] | None = None,
    deepconf: bool = False,
    extra: Mapping[str, SpaceLike] | None = None,
) -> Lens:
    """Makes every `model.generate` call leave a `Trace` for each sequence in `Lens.last`.

    The tokens that the model generates never change. Attaching twice is an error.

    Args:
        model: A transformers causal language model, bare or inside PEFT or `torch.compile`.
        tokenizer: By default the model's own, at the revision whose weights are in the Hub's cache.
            With a `space`, and `think_end` as ids or None, none is needed.
        space: A `Space` or its file, with two directions or more. It must match the model's
            architecture, width and depth; other weights, such as a quantized copy, are your choice.
            By default the four kinds of doubt, fitted once and cached.
        reference: What gives a trace its percentile and kinds: a `Reference`, its file, a list with
            one for each readout rule, or None. By default, any that is bundled or cached.
        think_end: The marker that ends the model's thinking: "auto", text, a token id, a list of
            ids, or None for no thinking.
        backend: As in `fused_readout`.
        on_trace: Called with each finished trace, on the thread that generated it, and before a
            `streamer=` of yours ends. Use it with pipelines, and with `generate` on another thread.
        deepconf: Also record the top 20 log-probabilities, at the cost of a `topk` in each step.
        extra: Label -> a further space, whose readings go to `Trace.extra`.

    Raises:
        UnsupportedModelError: A TypeError, if the model cannot be read.

    Example:
        lens = ulens_fast.attach(model)
        model.generate(**inputs, max_new_tokens=64)
        print(lens.last[0].percentile, lens.last[0].flags)
    """
    from .attachment import require_unattached  # it imports transformers, which is slow

    inner = Anatomy.of(model).model
    require_standard_generate(inner)
    require_unattached(inner)
    if on_trace is not None and not callable(on_trace):
        raise TypeError(f"on_trace must be a function, not {type(on_trace).__name__}.")
    scored = ScoredModel(model, tokenizer, space, think_end, backend, deepconf, extra, reference)
    return Lens(model, scored, on_trace)


class Lens:
    """Reads a model's answers as it generates them.

    `attach` makes one. As a context manager, it detaches on exit.
    """

    def __init__(
        self, model: Any, scored: ScoredModel, on_trace: Callable[[Trace], object] | None
    ) -> None:
        from .attachment import Attachment, ThreadState

        self._wrapped_model, self._rule, self._thread = model, scored.rule, ThreadState()
        self._backend = resolve_backend(scored.reader.backend, scored.anatomy.device)
        self._attachment: Attachment | None
        self._attachment = Attachment(scored, self._thread, on_trace or (lambda trace: None))

    @property
    def space(self) -> Space:
        """The space that is scored."""
        return self._rule.space

    @property
    def backend(self) -> str:
        """The kernel in use: "cpu", "cuda", "triton" or "torch"."""
        if self._attachment is not None:  # the model may have moved since attach
            scored = self._attachment.scored
            self._backend = resolve_backend(scored.reader.backend, scored.anatomy.device)
        return self._backend

    @property
    def think_end(self) -> list[int] | None:
        """The marker's usual token ids, or None if neither the caller nor the tokenizer has one."""
        marker = self._rule.thinking.marker
        return None if marker is None else list(marker.ids)

    @property
    def last(self) -> list[Trace]:
        """A trace for each sequence that this thread's latest `generate` returned.

        It raises RuntimeError if that call failed, or there was none. `generate_batch` counts too.
        With `return_dict_in_generate=True`, the same list is the output's `ulens`.
        """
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

        Nothing shows how they were decoded, so none is flagged "forced". [T, V] logits never exist,
        and memory is linear in length, unless the model is partly recurrent or has outgrown a
        dynamic RoPE.

        Args:
            prompt_ids: Each answer's prompt. A padded one is refused, though outside a tensor one
                pad token that doubles as the opening or closing token cannot be told from text.
            response_ids: Each answer. It ends at its first end-of-sequence token, or before
                trailing padding.
            finish_reasons: Why each ended, in the words of any engine. By default "stop" where
                there is an end token, and otherwise "unknown".
            batch_tokens: Answers of like length share a pass of up to this many tokens.

        Example:
            [trace] = lens.score([prompt], [tokenizer.encode("Paris.<|im_end|>")])
        """
        scored = self._attached()
        answers = check_answers(
            scored.anatomy, self._rule.padding, prompt_ids, response_ids, finish_reasons
        )
        scored.require_fitted_weights()
        return traces_of(scored, answers, batch_tokens)

    def read(
        self,
        texts: Sequence[Text],
        space: SpaceLike | None = None,
        *,
        batch_tokens: int = BATCH_TOKENS,
    ) -> list[TextReading]:
        """As `Space.read`, through `space` or by default the lens's own."""
        scored = self._attached()
        if space is None:
            scored.require_fitted_weights()
        chosen = self.space if space is None else space_for(space, scored.anatomy.shape)
        model, backend = scored.anatomy.model, scored.reader.backend
        return read_texts(chosen, model, self._rule.tokenizer, texts, batch_tokens, backend)

    def stream(self, *args: Any, **generate_kwargs: Any) -> Generator[StreamedToken, None, None]:
        """Runs `generate` for one sequence, and yields each token with its readings.

        The last token carries the trace. Leaving the loop, or closing the iterator if you kept it,
        stops generation; `last` then holds an "aborted" trace. Decoding is greedy or sampled, on a
        thread of its own, and waits for the device at every token. A `streamer=` keeps working.

        Example:
            for token in lens.stream(**inputs, max_new_tokens=256):
                print(token.text, end="")
            print(token.trace.score)
        """
        scored, model = self._attached(), self._wrapped_model
        self._thread.last = "this thread's latest stream is unfinished, or failed"

        def generate(on_token: OnToken) -> list[Trace]:
            self._thread.on_token = on_token
            model.generate(*args, **generate_kwargs)
            return self.last

        def keep(traces: list[Trace]) -> None:
            self._thread.last = traces

        return stream(generate, self._rule, scored.anatomy.device, keep)

    def detach(self) -> None:
        """Leaves the model as it was found, once any running call has ended. `last` stays."""
        if self._attachment is not None:
            self._attachment.remove()
        self._attachment = self._wrapped_model = None

    def __enter__(self) -> Lens:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _attached(self) -> ScoredModel:
        if self._attachment is None:
            raise RuntimeError("This lens is detached; call attach again.")
        return self._attachment.scored

    def _recorder_of_this_thread(self) -> Recorder:
        if self._thread.call is None:
            raise RuntimeError("StopWhenUncertain works only on the model that its lens reads.")
        return self._thread.call.recorder
