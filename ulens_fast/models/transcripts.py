"""A log of answers, as the prompts that the model saw and the text that it wrote."""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.finish_reasons import (
    FINISH_FIELDS,
    finish_fields_in,
    finish_reason_in,
    stop_string_in,
)
from ..core.marker import Marker
from ..files.tables import Row
from .answer_text import AnswerText, answer_text
from .chat import can_chat, prompt_ids
from .conversations import (
    Conversation,
    LoggedAnswer,
    answer_in,
    conversation_in,
    has_response,
    report_unused,
    unused_columns,
)
from .templating import TemplatedChat, probe

LOG_COLUMNS = ("response", "messages", "response_ids", "tool_calls")
_IDS = ("prompt_ids", "response_ids")


@dataclass(frozen=True)
class Transcript:
    """One row of a log. Any token ids that the row gave are not yet checked.

    Attributes:
        row: Where it is from.
        prompt: Token ids.
        response: The answer's text, or its token ids.
        finish_reason: One of `FINISH_REASONS`, or None for token ids with no reason given.
        stop_string: The one that ended the answer in place of an end token, if any did.
        columns: Those that were read.
    """

    row: Row
    prompt: Sequence[int]
    response: AnswerText | Sequence[int]
    finish_reason: str | None
    stop_string: str | None
    columns: frozenset[str]


def is_answered(row: Row) -> bool:
    """Whether a row is from a log, and not a question that is still to be asked."""
    if has_response(row) or row.has("response_ids"):
        return True
    return row.is_filled("messages") and conversation_in(row).closing is not None


def read_transcripts(
    rows: Sequence[Row], tokenizer: Any, marker: Marker | None, raw: bool
) -> list[Transcript]:
    """Every row of a table of answers. With `raw`, no chat template is applied."""
    reader = _LogReader(tokenizer, marker, raw or not can_chat(tokenizer))
    # A CSV column that is blank throughout says nothing. Elsewhere a blank cell is a null.
    blank = {n for n in FINISH_FIELDS if all(row.fields.get(n, "") == "" for row in rows)}
    transcripts = []
    for row in rows:
        with row.named_in_errors():
            fields = {name: value for name, value in row.fields.items() if name not in blank}
            transcripts.append(reader.transcript(row, fields))
    return transcripts


def report_omissions(transcripts: Sequence[Transcript], copied: Collection[str] = ()) -> None:
    """Says on stderr what a log holds that is neither read nor `copied`, and what it may lack."""
    report_unused(unused_columns((t.row, {*t.columns, *copied}) for t in transcripts))
    for notice in filter(None, (_unknown_endings(transcripts), _missing_openings(transcripts))):
        print(notice, file=sys.stderr)


def _unknown_endings(transcripts: Sequence[Transcript]) -> str | None:
    rows = [t.row for t in transcripts if t.finish_reason == "unknown"]
    if not rows:
        return None
    said = {name: rows[0].fields[name] for name in FINISH_FIELDS if name in rows[0].fields}
    return (
        f"The finish reason is null or not known for {len(rows)} of the answers, which count as "
        f"cut off. The first is at {rows[0].place}: {said!r:.120}."
    )


def _missing_openings(transcripts: Sequence[Transcript]) -> str | None:
    texts = [(t.row, t.response) for t in transcripts if isinstance(t.response, AnswerText)]
    lacking = [(row.place, text.lacks) for row, text in texts if text.lacks]
    if not lacking:
        return None
    place, opening = lacking[0]
    return (
        f"The chat template opens an answer with {opening!r:.80}, which {len(lacking)} of the "
        f"responses lack, first at {place}. Their scores are not the live ones if the log left "
        'out the thinking, or "chat_template_kwargs" such as enable_thinking.'
    )


class _LogReader:
    def __init__(self, tokenizer: Any, marker: Marker | None, raw: bool) -> None:
        self._tokenizer, self._marker, self._raw = tokenizer, marker, raw

    def transcript(self, row: Row, ending: Mapping[str, Any]) -> Transcript:
        """`ending` has the fields that may say why the answer ended."""
        if all(map(row.has, _IDS)):
            columns = frozenset({*_IDS, *finish_fields_in(ending)})
            prompt, response = map(row.nested, _IDS)
            return Transcript(row, prompt, response, finish_reason_in(ending), None, columns)
        conversation = conversation_in(row)
        if (answer := answer_in(row, conversation)) is None:
            raise ValueError(
                'it has no answer. It needs "prompt" and "response", or "messages" whose last '
                'message is the assistant\'s, or "prompt_ids" and "response_ids"; it has '
                f"{[*filter(row.has, row.fields)]!r:.120}."
            )
        ending = {**answer.message, **ending}
        reason = finish_reason_in(ending) or "stop"
        stop = stop_string_in(ending) if reason == "stop" else None
        columns = conversation.columns | answer.columns | finish_fields_in(ending)
        if self._raw:
            prompt, text = self._untemplated(conversation, answer)
            columns -= {"tools", "chat_template_kwargs"}
        else:
            chat = self._chat(conversation, answer)
            prompt = chat.ids
            text = answer_text(chat, answer, self._marker, reason == "stop" and stop is None)
            if chat.ignores_tools:
                columns -= {"tools"}
        if stop is not None:  # a server removes it, but the model generated it
            text = replace(text, text=text.text.removesuffix(stop) + stop)
        return Transcript(row, prompt, text, reason, stop, columns)

    def _untemplated(
        self, conversation: Conversation, answer: LoggedAnswer
    ) -> tuple[list[int], AnswerText]:
        [*earlier, question] = conversation.messages
        if earlier or "messages" in conversation.columns or not answer.is_verbatim:
            raise ValueError(
                'with no chat template, give all the text as "prompt" and "response". There is no '
                "place for messages, a system prompt, a history, reasoning or tool calls."
            )
        text = answer.message["content"]
        return prompt_ids(self._tokenizer, question["content"]), AnswerText(text, text)

    def _chat(self, conversation: Conversation, answer: LoggedAnswer) -> TemplatedChat:
        is_plain = "messages" not in conversation.columns
        if is_plain and self._cue and conversation.question.rstrip().endswith(self._cue):
            raise ValueError("the prompt is already in the chat template; add --raw to score it.")
        messages, options = conversation.messages, conversation.options
        return TemplatedChat(self._tokenizer, messages, options, answer.message)

    @functools.cached_property
    def _cue(self) -> str:
        """What the template writes after a question."""
        chat = TemplatedChat(self._tokenizer, [{"role": "user", "content": probe(0)}], {})
        return chat.text.rpartition(probe(0))[2].strip()
