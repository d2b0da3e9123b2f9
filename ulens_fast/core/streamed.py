"""A token as it is shown while its answer is still being written."""

from __future__ import annotations

from dataclasses import dataclass

from .reading import Floats, by_name, shares_of
from .rule import Rule
from .spans import token_doubts
from .token_texts import TokenTexts, decode
from .trace import Trace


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
    """Makes those of one answer, in order."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._texts = None if rule.tokenizer is None else TokenTexts(rule.tokenizer)

    def next(self, token_id: int, row: Floats, last: bool) -> StreamedToken:
        """From the token's row of the step record."""
        rule, texts, at = self._rule, self._texts, self._rule.columns
        further = zip(rule.extra.items(), at.further, strict=True)
        return StreamedToken(
            token_id=token_id,
            text=None if texts is None else _shown(rule, token_id, texts.next(token_id, last)),
            entropy=float(row[at.entropy]),
            doubt=float(token_doubts(row[at.entropy], row[at.token_logit] - row[at.logsumexp])),
            cone=float(row[at.cone]),
            shares=by_name(rule.space.names, shares_of(row[at.alignment])),
            extra={label: by_name(space.names, row[part]) for (label, space), part in further},
        )


def _shown(rule: Rule, token_id: int, text: str) -> str:
    if decode(rule.tokenizer, [token_id], special=False):
        return text
    special = decode(rule.tokenizer, [token_id])
    return text if rule.thinking.is_tag(special) else text.removesuffix(special)
