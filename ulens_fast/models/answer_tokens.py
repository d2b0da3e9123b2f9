"""From the text of a logged answer to the tokens that were generated."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

from ..core.token_texts import decode
from .answer_text import AnswerText
from .chat import any_of, control_tokens, has_built_in_template, text_ids

_ANCHORS = ("\n", "\0")  # characters that seldom share a token with the text after them
_BEFORE_A_SPACE = re.compile(r"[A-Za-z0-9.,:;!?)\]]")


class AnswerTokenizer:
    """Tokenizes text as the continuation of a prompt, and ends it as the model would have.

    Args:
        tokenizer: The model's.
        ends: The tokens at which its generation stops.
        pads: Those that may follow the end in a log.
    """

    def __init__(self, tokenizer: Any, ends: Sequence[int], pads: Collection[int]) -> None:
        self._tokenizer, self._pads = tokenizer, pads
        self._ends = list(ends) or [
            token for token in [tokenizer.eos_token_id] if token is not None
        ]
        self._controls, self._any_control = control_tokens(tokenizer)
        self._control_texts = {token: text for text, token in self._controls.items()}
        self._end_texts = {text for text, token in self._controls.items() if token in self._ends}
        self._any_end = any_of(self._end_texts)
        self._any_other = any_of(self._controls.keys() - self._end_texts)
        # SentencePiece takes any text for the start of a word, and gives it a space.
        self._letter = text_ids(tokenizer, "a")
        self._adds_space = decode(tokenizer, self._letter * 2, special=False).endswith("a a")
        self._drops_space = self._adds_space and decode(tokenizer, self._letter, False) == "a"

    def ids(self, prompt: Sequence[int], answer: AnswerText, finished: bool) -> list[int]:
        """The answer's tokens. A `finished` one, or one with no text, has its end token last."""
        text, end = self._split_at_end(answer)
        if text and not text[0].isspace() and self._lost_its_space(prompt, answer):
            text = " " + text
        ids = self._continuation(text)
        is_logged_end = answer.text in answer.own  # the template added nothing
        if end is not None and (finished or is_logged_end or not ids):
            return [*ids, end]
        if ids and (not finished or answer.is_closed):
            return ids
        return [*ids, *self._likeliest_end(prompt, answer)]

    def without_padding(self, ids: list[int]) -> list[int]:
        """Logged tokens up to the end token, if only padding or white space follows that."""
        kept = len(ids)
        for place in reversed(range(len(ids))):
            if ids[place] in self._ends:
                kept = place + 1
            elif ids[place] not in self._pads and decode(self._tokenizer, [ids[place]]).strip():
                break
        return ids[:kept]

    def _split_at_end(self, answer: AnswerText) -> tuple[str, int | None]:
        """The text before its end token, and that token. One that more text follows is quoted."""
        quoted = len(self._any_end.findall(answer.own))
        closing = next(itertools.islice(self._any_end.finditer(answer.text), quoted, None), None)
        pieces = self._any_control.split(answer.text[: closing.end() if closing else None])
        kept, end = len(pieces), None
        for place in reversed(range(len(pieces))):
            piece = pieces[place]
            if piece in self._end_texts:
                kept, end = place, self._controls[piece]
            elif piece.strip() and piece not in self._controls:
                break
        return "".join(pieces[:kept]), end

    def _likeliest_end(self, prompt: Sequence[int], answer: AnswerText) -> list[int]:
        """The one that opens the next turn, as in GLM, or that ended the prompt's last turn."""
        following = text_ids(self._tokenizer, answer.next_turn)
        # A prompt may open with the token that ends a whole document.
        seen = (*following, *reversed(prompt[1:]))
        ends = {self._controls[text] for text in self._end_texts}
        in_turns = [token for token in seen if token in ends]
        usual = [token for token in self._ends if token == self._tokenizer.eos_token_id]
        return [*in_turns, *usual, *self._ends][:1]

    def _lost_its_space(self, prompt: Sequence[int], answer: AnswerText) -> bool:
        """Whether the answer began with a space, which SentencePiece drops as it decodes."""
        if not self._drops_space or not prompt:
            return False
        after_letter = decode(self._tokenizer, [*self._letter, prompt[-1]], special=False)
        last = self._control_texts.get(prompt[-1], after_letter[1:])
        if not last or last[-1].isspace():
            return False
        if answer.after_space:
            return True
        if last in self._controls:  # older tokenizers start a word after each of these
            return text_ids(self._tokenizer, f"{last}a")[-len(self._letter) :] == self._letter
        is_raw = answer.after_space is None
        return is_raw and answer.text[0].isalnum() and bool(_BEFORE_A_SPACE.match(last[-1]))

    def _continuation(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in filter(None, self._any_other.split(text)):
            if piece in self._controls and piece not in self._end_texts:
                ids.append(self._controls[piece])
            else:
                ids += self._after_text(piece)
        return ids

    def _after_text(self, text: str) -> list[int]:
        """The tokens of `text` where it does not start a document."""
        if self._adds_space:
            for anchor in _ANCHORS:
                before, both = self._spelled(anchor), self._spelled(anchor + text)
                if both[: len(before)] == before:
                    return both[len(before) :]
        return self._spelled(text)

    def _spelled(self, text: str) -> list[int]:
        """An end token that was generated would have ended the answer, so it was spelled out."""
        if has_built_in_template(self._tokenizer):
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return list(self._tokenizer(text, **options)["input_ids"])
