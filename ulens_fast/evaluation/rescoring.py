"""Scoring answers that already exist: from their text to their tokens, and on to records."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

from ..core.flags import id_list
from ..core.reading import BASELINES
from ..core.scorer import Answer
from ..core.thinking import decode
from ..core.trace import DECISION, SUMMARY, Trace
from ..engines.hf.model import TracedModel
from ..engines.hf.teacher_forcing import check_answer, end_tokens, traces_of
from ..files.formats import plain_values
from ..models.chat import any_of, control_tokens, has_built_in_template, text_ids
from ..models.given import checked_ids
from ..models.shared_starts import shared_start
from ..models.transcripts import AnswerText, Transcript
from .labelled import question_keys

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Records come out in the file's order, so answers are sorted by length this many batches at a time.
_BATCHES_PER_GROUP = 16
_LABELS = ("seed", "wrong", "correct")
COPIED_COLUMNS = ("id", "custom_id", "question_id", "ulens", *_LABELS)
# A result has these, or a reader of results would take them for ours.
_OURS = {*SUMMARY, *DECISION, *BASELINES, "line", "trace", "spans", "text", "ulens", "seconds"}
_ANCHORS = ("\n", "\0")  # characters that seldom share a token with the text after them
_BEFORE_A_SPACE = re.compile(r"[A-Za-z0-9.,:;!?)\]]")


class AnswerTokenizer:
    """Tokenizes text as the continuation of a prompt, and ends it as the model would have.

    Args:
        tokenizer: The model's.
        ends: The tokens at which its generation stops.
        pads: Those that may follow the end in a log.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, ends: Sequence[int], pads: Collection[int]
    ) -> None:
        self._tokenizer, self._pads = tokenizer, pads
        self._ends = list(ends) or id_list(tokenizer.eos_token_id)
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


def scored_records(
    traced: TracedModel, transcripts: Sequence[Transcript], batch_tokens: int
) -> Iterator[tuple[dict[str, object], Trace]]:
    """Yields each transcript's record and trace in turn. All are checked before any is scored."""
    answers = checked_answers(traced, transcripts)
    carried = list(_carried_over(transcripts))
    sizes = [len(answer.prompt) + len(answer.token_ids) for answer in answers]
    for index, pair in enumerate(itertools.pairwise(answers), 1):  # a shared start is read once
        sizes[index] -= len(shared_start([answer.prompt for answer in pair]))
    with tqdm(desc="Scoring", total=sum(sizes), unit="token") as bar:
        start = tokens = 0
        for end, size in enumerate(sizes, 1):
            tokens += size
            if tokens < _BATCHES_PER_GROUP * batch_tokens and end < len(sizes):
                continue
            traces = traces_of(traced, answers[start:end], batch_tokens)
            for fields, trace in zip(carried[start:end], traces, strict=True):
                yield {**fields, **trace.summary()}, trace
            bar.update(tokens)
            start, tokens = end, 0


def checked_answers(traced: TracedModel, transcripts: Sequence[Transcript]) -> list[Answer]:
    """The transcripts as answers that this model can read. Errors name the row."""
    anatomy, padding = traced.anatomy, traced.scorer.padding
    tokenizer = AnswerTokenizer(traced.scorer.tokenizer, end_tokens(anatomy), padding.pads)
    answers = []
    for logged in transcripts:
        name, reason = str(logged.row.place), logged.finish_reason
        stops = [] if logged.stop_string is None else [logged.stop_string]
        if isinstance(logged.response, AnswerText):
            ids = tokenizer.ids(logged.prompt, logged.response, reason == "stop" and not stops)
        else:
            ids = checked_ids(logged.response, f"The response of {name}", anatomy.vocabulary)
            ids = tokenizer.without_padding(ids)
        answer = check_answer(anatomy, padding, logged.prompt, ids, reason, name)
        answers.append(dataclasses.replace(answer, stop_strings=stops))
    return answers


def _carried_over(transcripts: Sequence[Transcript]) -> Iterator[dict[str, object]]:
    """Each row's own columns, and what shows which answers are to the same question."""
    rows = []
    for logged in transcripts:
        fields = {**logged.row.fields, "prompt": str(logged.prompt)}
        if "question" in logged.columns:  # the whole prompt has its context and history too
            del fields["question"]
        rows.append(dataclasses.replace(logged.row, fields=fields))
    for logged, question in zip(transcripts, question_keys(rows) or (), strict=True):
        row = logged.row
        fields = {"line": row.place.number, "id": row.fields["id"] if row.has("id") else None}
        for name, value in row.fields.items():
            if name in _OURS and name != "finish_reason":  # which the result has in our own words
                while name in _OURS or name in row.fields:
                    name = f"logged_{name}"
            fields.setdefault(name, value)
        yield plain_values({**fields, "question_id": question})
