"""`Lens`, which `attach` returns for any engine, and the tokens that it streams."""

from __future__ import annotations

import abc
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from .reading import BATCH_TOKENS, Floats, Text, TextReading, by_name, shares_of, token_doubts
from .scorer import Scorer
from .space import Space, SpaceLike
from .thinking import TokenTexts, decode
from .trace import Trace
from .tracer import Tracer

if TYPE_CHECKING:
    from .grounding import Grounding


@dataclass(frozen=True)
class StreamedToken:
    """A token with the readings of the step that produced it.

    Attributes:
        token_id: Its id.
        text: What it adds to the answer, fit to show: "" for a special token, other than the tags
            around a thinking. It is None without a tokenizer.
        entropy: Of the step's raw logits, in nats.
        doubt: As a `Span` of this token alone has it.
        cone: Of the step's state.
        shares: Name -> share, of that state.
        extra: Label -> name -> alignment, for each further space.
        trace: The whole answer's, on the last token only.
    """

    token_id: int
    text: str | None
    entropy: float
    doubt: float
    cone: float
    shares: dict[str, float]
    extra: dict[str, dict[str, float]]
    trace: Trace | None = None


class StreamedTokens:
    """Makes the streamed tokens of one answer, in order."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._texts = None if scorer.tokenizer is None else TokenTexts(scorer.tokenizer)

    def next(self, token_id: int, row: Floats, last: bool) -> StreamedToken:
        """Makes the next token from its row of the step record."""
        scorer, texts, at = self._scorer, self._texts, self._scorer.columns
        further = zip(scorer.options.extra.items(), at.further, strict=True)
        return StreamedToken(
            token_id=token_id,
            text=None if texts is None else _shown(scorer, token_id, texts.next(token_id, last)),
            entropy=float(row[at.entropy]),
            doubt=float(token_doubts(row[at.entropy], row[at.token_logit] - row[at.logsumexp])),
            cone=float(row[at.cone]),
            shares=by_name(scorer.space.names, shares_of(row[at.alignment])),
            extra={label: by_name(space.names, row[part]) for (label, space), part in further},
        )


def _shown(scorer: Scorer, token_id: int, text: str) -> str:
    assert scorer.tokenizer is not None
    if decode(scorer.tokenizer, [token_id], special=False):
        return text
    special = decode(scorer.tokenizer, [token_id])
    return text if scorer.thinking.is_tag(special) else text.removesuffix(special)


_Lens = TypeVar("_Lens", bound="Lens")


class Lens(abc.ABC):
    """Reads a model's answers as it generates them. `attach` makes one.

    As a context manager, it detaches on exit. `score`, `read` and `stream` need a transformers
    model, and raise NotImplementedError for that of llama.cpp.
    """

    _scorer: Scorer

    @property
    def space(self) -> Space:
        """The space that is scored."""
        return self._scorer.space

    @property
    def grounding(self) -> Grounding | None:
        """The grounding that gives `ungrounded`, or None."""
        return self._scorer.options.grounding

    @property
    def think_end(self) -> list[int] | None:
        """The marker's usual token ids, or None if neither the caller nor the tokenizer has one."""
        marker = self._scorer.thinking.marker
        return None if marker is None else list(marker.ids)

    @property
    @abc.abstractmethod
    def last(self) -> list[Trace]:
        """A trace for each sequence that this thread's latest `generate` returned.

        It raises RuntimeError if that call failed, or there was none. `generate_batch` counts too.
        With `return_dict_in_generate=True`, the same list is the output's `ulens`.
        """

    @property
    @abc.abstractmethod
    def backend(self) -> str:
        """The kernel in use: "cpu", "cuda", "triton" or "torch"."""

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

        A long start that several prompts share is read once, unless the model is partly recurrent.
        Its keys and values are then held once, and once more for each answer of a pass.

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
        raise self._lacks("score")

    def read(
        self,
        texts: Sequence[Text],
        space: SpaceLike | None = None,
        *,
        batch_tokens: int = BATCH_TOKENS,
    ) -> list[TextReading]:
        """As `Space.read`, through `space` or by default the lens's own."""
        raise self._lacks("read")

    def stream(
        self, *args: object, **generate_kwargs: object
    ) -> Generator[StreamedToken, None, None]:
        """Runs `generate` for one sequence, and yields each token with its readings.

        The last token carries the trace. Leaving the loop, or closing the iterator if you kept it,
        stops generation; `last` then holds an "aborted" trace. Decoding is greedy or sampled, on a
        thread of its own, and waits for the device at every token. A `streamer=` keeps working.

        Example:
            for token in lens.stream(**inputs, max_new_tokens=256):
                print(token.text, end="")
            print(token.trace.score)
        """
        raise self._lacks("stream")

    @abc.abstractmethod
    def detach(self) -> None:
        """Leaves the model as it was found, once any running call has ended. `last` stays."""

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"Lens.{name} needs a transformers model.")

    def _tracer_of_this_thread(self) -> Tracer:
        raise RuntimeError("StopWhenUncertain works only on the model that its lens reads.")

    def __enter__(self: _Lens) -> _Lens:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()
