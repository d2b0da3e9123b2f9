"""What may keep a score from describing its answer: flags, overrides, and how it ended.

An engine processes a step's logits in stages, each of one cause. It numbers its causes, and a
step's record holds the sum of 2**number over those that overrode the model there.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..files.text import plain_name
from .reading import Floats
from .thinking import Thinking, Tokenizer, decode

if TYPE_CHECKING:
    import torch

    from ..ops import Stage

# What each tells a reader. A cause stands before its likely effects, and the first one that an
# answer has is the reason for deferring it.
FLAGS = {
    "padded": "The model read padding as part of the prompt, so there is no score.",
    "steered": "The model's states were steered, which moves the score.",
    "prefilled_thinking": "Much of the thinking stood in the prompt, and the score misses it.",
    "unclosed_thinking": "The thinking never ended, so the score is not the usual one.",
    "empty": "The answer is empty.",
    "looping": "The answer repeats itself, which makes its score far too low.",
    "forced": "Decoding overrode what the model would have said, which the score does not see.",
}


def why_unranked(flags: Collection[str], has_nan: bool) -> str | None:
    """Why no reference at all could give an answer a percentile, or None if one could."""
    if flag := next((flag for flag in FLAGS if flag in flags and flag != FORCED), None):
        return f"The answer is flagged {flag}. {FLAGS[flag]}"
    return "A step could not be read, or its logits held a NaN." if has_nan else None


# Tags that wrap an answer, as Granite's do even an empty one.
WRAPPING_TAGS = re.compile(r"</?(response|answer|think\w*|tool_call)>|\[/?THINK\]|<\|\w+\|>")
_UNSEEN = re.compile(rf"{WRAPPING_TAGS.pattern}|[\u200b-\u200f\u2060\ufeff]")  # or of no width
_FIRST_TOKENS = 32


def is_empty(
    tokenizer: Tokenizer | None, shown: Sequence[int], thinking: Thinking, hidden_tail: int
) -> bool:
    """Whether nothing visible follows the thinking, unless that never ended.

    Args:
        tokenizer: The model's, or None.
        shown: The answer's tokens, without an end token that is no part of its text.
        thinking: The answer's.
        hidden_tail: How many characters a stop string takes off the end of their text.
    """
    if thinking.unclosed:
        return False
    rest = shown[thinking.response_start :]
    if tokenizer is None:
        return not rest
    for part in (rest[:_FIRST_TOKENS], rest):  # few answers need more than a look at their start
        text = thinking.overhang + decode(tokenizer, part, special=False)
        if _UNSEEN.sub("", text[: max(len(text) - hidden_tail, 0)]).strip():
            return False
    return True


@dataclass(frozen=True)
class Padding:
    """The ids that pad a text, and those that open and close one, which may be the same."""

    pads: Collection[int] = ()
    openers: Collection[int] = ()
    closers: Collection[int] = ()

    @classmethod
    def of(cls, tokenizer: Tokenizer | None, *configs: object) -> Padding:
        """Reads the `pad_token_id`, `bos_token_id` and `eos_token_id` of any of these."""

        def ids_named(name: str) -> set[int]:
            sources = (tokenizer, *configs)
            return {token for source in sources for token in id_list(getattr(source, name, None))}

        pads, openers, closers = map(ids_named, ("pad_token_id", "bos_token_id", "eos_token_id"))
        # Many users pad with the end token, and say so only after attach.
        pads, openers = pads | closers, openers | (closers - pads)
        if tokenizer is not None:  # some configs name an ordinary token, such as "!"
            known = [token for token in pads if 0 <= token < tokenizer.vocab_size]
            pads -= {token for token in known if decode(tokenizer, [token], special=False)}
        return cls(pads, openers, closers)

    def padded_end(self, ids: Sequence[int]) -> str | None:
        """Which end of a prompt is padding: "starts", "ends" or None."""
        ends = ("starts", ids[:2], self.openers), ("ends", ids[:-3:-1], self.closers)
        for end, edge, natural in ends:
            # Where the padding token also opens or closes a text, one of them is no padding.
            if edge and edge[0] in self.pads and (edge[0] not in natural or edge[0] in edge[1:]):
                return end
        return None

    def padded_rows(self, batch: Sequence[Sequence[int]]) -> list[bool]:
        """Which prompts of a batch with no mask are padded, by a single token or in the middle.

        One such token looks like the start or end of a text. The other rows give it away.
        """
        if len(batch) < 2 or len(set(map(len, batch))) > 1 or not batch[0]:
            return [False] * len(batch)
        edges = [[ids[end] in self.pads for ids in batch] for end in (0, -1)]
        uneven = [edge for edge in edges if not all(edge)]
        return [
            any(edge[row] for edge in uneven)
            or any(a == b and a in self.pads for a, b in itertools.pairwise(ids))
            for row, ids in enumerate(batch)
        ]


def id_list(token_ids: int | Sequence[int] | torch.Tensor | None) -> list[int]:
    """A setting such as `eos_token_id`, in any of transformers' forms, as a list."""
    if token_ids is None:
        return []
    plain = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    return [plain] if isinstance(plain, int) else list(plain)


BAN, BUDGET, GRAMMAR, PENALTY, TEMPERATURE = "ban", "budget", "grammar", "penalty", "temperature"
CAUSES = (BAN, BUDGET, GRAMMAR, PENALTY, TEMPERATURE)  # a caller's own processors follow these
# The flag for any cause but a penalty. Of an answer that was saved with no cause, it is the cause.
FORCED = "forced"

_MOST_CAUSES = 24  # the whole bits of a float32; any further causes count as the last of these


def bit_of(cause: str, causes: Sequence[str] = CAUSES) -> int:
    """What stands for one of an engine's `causes` in a step's record."""
    return _bit(causes.index(cause))


class Processing(NamedTuple):
    """What stood between a step's raw logits and its tokens, if it may have overridden the model.

    Attributes:
        stages: In their order. The last one's scores are those that the tokens were chosen from.
        temperatures: [B, 1], if they are still to be applied to those scores.
    """

    stages: Sequence[Stage]
    temperatures: torch.Tensor | None = None


class Causes(list[str]):
    """An engine's causes, by their numbers: `CAUSES`, and then any others as they turn up."""

    def __init__(self) -> None:
        super().__init__(CAUSES)

    def bits(self, *names: str) -> int:
        """What stands for these causes in a step's record."""
        self.extend(name for name in dict.fromkeys(names) if name not in self)
        return sum({bit_of(name, self) for name in names})


def own_cause(processor: object) -> str:
    """The name of a caller's own processor: its class's, or a function's own."""
    return str(getattr(processor, "__name__", type(processor).__name__))


def causes_in(column: Floats, causes: Sequence[str]) -> tuple[str, ...]:
    """The sorted causes that any of these steps [T] has recorded."""
    if not np.count_nonzero(column):
        return ()
    bits = int(np.bitwise_or.reduce(column.astype(np.int64)))
    return tuple(sorted({cause for number, cause in enumerate(causes) if bits & _bit(number)}))


def forces(causes: Collection[str]) -> bool:
    """Whether any of them is more than a penalty, which is a part of sampling."""
    return any(cause != PENALTY for cause in causes)


def is_allowed(cause: str, allowed: Collection[str]) -> bool:
    """What was fitted on answers that were forced by no known cause allows all but a ban."""
    return cause in allowed or (FORCED in allowed and cause != BAN)


def checked_causes(given: object) -> tuple[str, ...]:
    """The causes that a file lists. Raises ValueError for anything but a list of names."""
    if not isinstance(given, (list, tuple)) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"overrides must be a list of names, not {given!r:.60}")
    return tuple(given)


def _bit(number: int) -> int:
    return 1 << min(number, _MOST_CAUSES - 1)


_SYNONYMS = {
    "stop": "end_turn stop_sequence eos eos_token completed complete word "
    "tool_calls tool_call tool_use function_call",
    "length": "max_tokens max_output_tokens model_length model_context_window_exceeded "
    "incomplete limit",
    "aborted": "abort cancelled canceled error failed timeout in_progress repetition "
    "content_filter content_filtered guardrail_intervened refusal safety recitation",
    "unknown": "",
}
FINISH_REASONS = tuple(_SYNONYMS)
FINISH_WORDS = {word: ours for ours, words in _SYNONYMS.items() for word in (ours, *words.split())}


def finish_reason_of(given: object) -> str | None:
    """One of `FINISH_REASONS`, or None if nothing is given. A word not known here is no stop."""
    if isinstance(given, Mapping):  # as SGLang's {"type": "length", "length": 16}
        given = given.get("type", given.get("reason"))
    if given is None or not (word := plain_name(given)):
        return None
    return FINISH_WORDS.get(word, "unknown")
