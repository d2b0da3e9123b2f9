"""`Lens`, which follows a transformers model."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any

from ...core.lens import BaseLens
from ...core.reading import BATCH_TOKENS, Text, TextReading
from ...core.space import SpaceLike, space_for
from ...core.trace import Trace
from ...models.texts import read_texts
from ...ops import resolve_backend
from .given_answers import check_answers
from .recorder import Recorder
from .scored_model import ScoredModel
from .streaming import OnToken, StreamedToken, stream
from .teacher_forcing import traces_of


class Lens(BaseLens):
    """Reads a model's answers as it generates them.

    `attach` makes one. As a context manager, it detaches on exit. That of a llama.cpp model has
    all but `score`, `read` and `stream`.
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
    def backend(self) -> str:
        """The kernel in use: "cpu", "cuda", "triton" or "torch"."""
        if self._attachment is not None:  # the model may have moved since attach
            scored = self._attachment.scored
            self._backend = resolve_backend(scored.reader.backend, scored.anatomy.device)
        return self._backend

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

        Nothing shows how they were decoded, so none has `overrides`. [T, V] logits never exist,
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
        scored.follow_weights()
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
            scored.follow_weights()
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

    def _attached(self) -> ScoredModel:
        if self._attachment is None:
            raise RuntimeError("This lens is detached; call attach again.")
        return self._attachment.scored

    def _recorder_of_this_thread(self) -> Recorder:
        if self._thread.call is None:
            raise RuntimeError("StopWhenUncertain works only on the model that its lens reads.")
        return self._thread.call.recorder
