"""The reasons why a score may not describe its answer, and how each is seen."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from .thinking import Thinking
from .token_texts import decode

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

# Tags that wrap an answer, as Granite's do even an empty one.
WRAPPING_TAGS = re.compile(r"</?(response|answer|think\w*|tool_call)>|\[/?THINK\]|<\|\w+\|>")
_UNSEEN = re.compile(rf"{WRAPPING_TAGS.pattern}|[\u200b-\u200f\u2060\ufeff]")  # or of no width
_FIRST_TOKENS = 32


def is_empty(tokenizer: Any, shown: Sequence[int], thinking: Thinking, hidden_tail: int) -> bool:
    """Whether nothing visible follows the thinking.

    Args:
        tokenizer: The model's, or None.
        shown: The answer's tokens, without an end token that is no part of its text.
        thinking: The answer's.
        hidden_tail: How many characters a stop string takes off the end of their text.
    """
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
    def of(cls, tokenizer: Any, *configs: Any) -> Padding:
        """From the `pad_token_id`, `bos_token_id` and `eos_token_id` of any of these."""
        pads, openers, closers = (
            {i for s in (tokenizer, *configs) for i in id_list(getattr(s, f"{n}_token_id", None))}
            for n in ("pad", "bos", "eos")
        )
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


def id_list(token_ids: Any) -> list[int]:
    """A setting such as `eos_token_id`, in any of transformers' forms, as a list."""
    if token_ids is None:
        return []
    plain = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    return [plain] if isinstance(plain, int) else list(plain)
