"""A log of answers, as the prompts that the model saw and the text that it wrote."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..core.flags import FINISH_WORDS, finish_reason_of
from ..core.thinking import Marker
from ..files.tables import Row
from ..files.text import plain_name
from .chat import (
    Message,
    TemplatedChat,
    can_chat,
    control_tokens,
    has_built_in_template,
    probe,
    prompt_ids,
    reasoning_of,
    with_reasoning,
)
from .conversations import (
    Conversation,
    LoggedAnswer,
    answer_in,
    conversation_in,
    has_response,
    report_unused,
    unused_columns,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE, _NEXT_PROBE = probe(0), probe(1)
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
_GIVE_TEXT = 'Give all the generated text as "response", or token ids.'
_NOT_AS_GENERATED = (
    "the chat template does not write this answer as the model would have. Give its reasoning, "
    'set "chat_template_kwargs" as in generation (such as enable_thinking), or give the generated '
    'text as "response".'
)

LOG_COLUMNS = ("response", "messages", "response_ids", "tool_calls")
_IDS = ("prompt_ids", "response_ids")
# The first of these that a record has says why it ended. Beside "finish_reason", a "stop_reason"
# is vLLM's, which is null or the stop string.
_REASON_FIELDS = ("finish_reason", "stop_reason", "done_reason", "stop_type", "finish_details")
# These count only where they hold a known word. A "status" may be that of HTTP, or of a ticket.
_HINT_FIELDS = ("native_finish_reason", "incomplete_details", "status")
# These say that an answer was cut off by being true or false.
_SWITCHES = {"done": ("false", "aborted"), "stopped_limit": ("true", "length")}
_FINISH_FIELDS = (*_REASON_FIELDS, *_HINT_FIELDS, *_SWITCHES)
_STOP_FIELDS = ("matched_stop", "stop_sequence", "stopping_word", "stop_reason")


@dataclass(frozen=True)
class AnswerText:
    """An answer's text. Which token ends it is settled later, once the model is loaded.

    Attributes:
        text: What was generated, and then whatever the template writes to close the turn.
        own: The parts of `text` that the log gave. An end token in these is only quoted.
        is_closed: Whether the template closes a turn with a control token.
        next_turn: If it does not, the text that opens the turn after this one.
        after_space: Whether the template puts a space before an answer; None with no template.
        lacks: What the template opens every answer with, if the log's text does not have it.
    """

    text: str
    own: str
    is_closed: bool = False
    next_turn: str = ""
    after_space: bool | None = None
    lacks: str = ""


def _answer_text(
    chat: TemplatedChat, answer: LoggedAnswer, marker: Marker | None, finished: bool
) -> AnswerText:
    """The text after `chat`. `finished` says whether the model ended its turn."""
    message = answer.message
    content = message["content"]
    if has_built_in_template(chat.tokenizer):
        if "tool_calls" in message or reasoning_of(message):
            raise ValueError(f"Mistral's tokenizer cannot write this answer. {_GIVE_TEXT}")
        return AnswerText(content, content, after_space=True)
    writer = _Writer(chat, marker, finished)
    text = writer.verbatim(content) if answer.is_verbatim else writer.written(message)
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return AnswerText(
        text,
        own=f"{reasoning_of(message)}\n{content}\n{calls}",
        is_closed=writer.is_closed,
        next_turn="" if writer.is_closed else writer.next_turn(bool(calls)),
        after_space=writer.lead == " ",
        lacks=writer.lacking_in(content) if answer.is_verbatim else "",
    )


class _Writer:
    """Learns what the template writes around an answer, from one that is a probe."""

    def __init__(self, chat: TemplatedChat, marker: Marker | None, finished: bool) -> None:
        self._chat, self._finished = chat, finished
        self._marker = "" if marker is None else marker.text
        self._openings = () if marker is None else marker.openings
        self._prompt_thinks = chat.text.rstrip().endswith(self._openings)
        head, _, tail = chat.followed_by(_said(_PROBE)).partition(_PROBE)
        self._tail = tail.rstrip("\n")
        # Some templates write a prompt otherwise once it has an answer, as by moving its system
        # prompt. The answer then starts where the probe does.
        self._start = chat.text if head.startswith(chat.text) else head.removesuffix(" ")
        self.lead = head[len(self._start) :]
        self.is_closed = control_tokens(chat.tokenizer)[1].search(self._tail) is not None

    def verbatim(self, text: str) -> str:
        """`text`, which is all that was generated, and then the end of the turn."""
        if not self._finished or text.rstrip("\n").endswith(self._tail):
            return text
        return text + self._tail

    def lacking_in(self, text: str) -> str:
        """The template's opening of an answer, if `text` has none of its tags."""
        tags = _TAG.findall(self.lead)
        if tags and self._finished and not any(tag in text for tag in tags):
            return self.lead
        return ""

    def next_turn(self, has_calls: bool) -> str:
        """What stands between this answer and the text of the message after it."""
        following = {"role": "tool" if has_calls else "user", "content": _NEXT_PROBE}
        with contextlib.suppress(ValueError):  # then the model's usual end token is taken
            text = self._chat.followed_by(_said(_PROBE), following)
            return text.partition(_PROBE)[2].partition(_NEXT_PROBE)[0]
        return ""

    def written(self, message: Message) -> str:
        """What the model wrote to give this message, its thinking and tool calls included."""
        content, reasoning = message["content"], reasoning_of(message)
        if self._has_marker(content) and reasoning.strip() in content:
            message, reasoning = with_reasoning(message, ""), ""  # the log has it twice
        if "tool_calls" in message and not self._spells_its_calls(message):
            return self._through_template(message)
        if reasoning:
            return self._through_template(_said(content, reasoning))
        if self._is_whole_thinking(content):
            return self.verbatim(content)
        if self._has_marker(content):
            return self._through_template(_said(content))
        self._require_no_thinking_missing(self.lead)
        return self.verbatim(content if content.startswith(self.lead) else self.lead + content)

    def _has_marker(self, text: str) -> bool:
        return bool(self._marker) and self._marker in text

    def _is_whole_thinking(self, content: str) -> bool:
        """Whether `content` holds its thinking just as the model wrote it after this prompt."""
        opens = content.lstrip().startswith(self._openings)
        if not self._prompt_thinks:
            return opens
        return not opens and (self._has_marker(content) or not self._finished)

    def _spells_its_calls(self, message: Message) -> bool:
        """Whether the content is the text that the tool calls were parsed from."""
        first = message["tool_calls"][0]
        name = first["function"]["name"]
        if name not in message["content"]:
            return False
        alone = self._chat.followed_by({**_said(""), "tool_calls": [first]})[len(self._start) :]
        opening = alone.removeprefix(self.lead).partition(name)[0].lstrip()
        return bool(opening) and opening + name in message["content"]

    def _through_template(self, message: Message) -> str:
        content, reasoning = message["content"], reasoning_of(message)
        if lost := self._chat.lost_of(message):
            raise ValueError(f"the chat template drops {lost[0]}, from the answer. {_GIVE_TEXT}")
        whole = self._chat.followed_by(message)
        thinks = bool(reasoning) or self._has_marker(content)
        if thinks:
            thought, survived, _ = self._chat.followed_by(self._probed(message)).partition(_PROBE)
            if not survived:
                return self._rejoined(message)
            if not self._finished and not content and "tool_calls" not in message:
                whole = thought
        if not self._finished and content and "tool_calls" not in message:
            probed = {**message, "content": content + _PROBE}
            whole = self._chat.followed_by(probed).partition(_PROBE)[0]
        start = self._chat.text if whole.startswith(self._chat.text) else self._start
        if not whole.startswith(start) or (thinks and start != self._chat.text):
            raise ValueError(_NOT_AS_GENERATED)
        text = whole[len(start) :]
        if not thinks:
            self._require_no_thinking_missing(text)
        return text.rstrip("\n") if self._finished else text

    def _probed(self, message: Message) -> Message:
        """`message` with a probe at the end of its thinking."""
        if reasoning := reasoning_of(message):
            return with_reasoning(message, reasoning + _PROBE)
        content = message["content"].replace(self._marker, _PROBE + self._marker, 1)
        return {**message, "content": content}

    def _rejoined(self, message: Message) -> str:
        """Thinking and content that a server's parser split, for a template that drops thinking.

        The template cannot show the space around the marker, so the log must have kept it.
        """
        content, reasoning = message["content"], reasoning_of(message)
        if self._prompt_thinks and reasoning and "tool_calls" not in message:
            if not content and not self._finished:
                return reasoning
            if reasoning[-1].isspace() and content[:1].isspace():
                return self.verbatim(reasoning + self._marker + content)
        raise ValueError(
            "the chat template strips the reasoning, and a score of the answer alone would be "
            f"wrong. {_GIVE_TEXT}"
        )

    def _require_no_thinking_missing(self, text: str) -> None:
        """Raises if the template's `text` shows a thinking that the logged answer lacks."""
        if self._prompt_thinks or self._has_marker(text):
            raise ValueError(_NOT_AS_GENERATED)


def _said(content: str, reasoning: str = "") -> Message:
    return with_reasoning({"role": "assistant", "content": content}, reasoning)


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
    rows: Sequence[Row], tokenizer: PreTrainedTokenizerBase, marker: Marker | None, raw: bool
) -> list[Transcript]:
    """Every row of a table of answers. With `raw`, no chat template is applied."""
    reader = _LogReader(tokenizer, marker, raw or not can_chat(tokenizer))
    # A CSV column that is blank throughout says nothing. Elsewhere a blank cell is a null.
    blank = {n for n in _FINISH_FIELDS if all(row.fields.get(n, "") == "" for row in rows)}
    transcripts = []
    for row in rows:
        with row.named_in_errors():
            fields = {name: value for name, value in row.fields.items() if name not in blank}
            transcripts.append(reader.transcript(row, fields))
    return transcripts


def report_omissions(transcripts: Sequence[Transcript], copied: Collection[str] = ()) -> None:
    """Says on stderr what a log holds that is neither read nor `copied`, and what it may lack."""
    report_unused(unused_columns((t.row, {*t.columns, *copied}) for t in transcripts))
    if rows := [t.row for t in transcripts if t.finish_reason == "unknown"]:
        said = {name: rows[0].fields[name] for name in _FINISH_FIELDS if name in rows[0].fields}
        print(
            f"The finish reason is null or not known for {len(rows)} of the answers, which count "
            f"as cut off. The first is at {rows[0].place}: {said!r:.120}.",
            file=sys.stderr,
        )
    texts = [(t.row, t.response) for t in transcripts if isinstance(t.response, AnswerText)]
    if lacking := [(row.place, text.lacks) for row, text in texts if text.lacks]:
        place, opening = lacking[0]
        print(
            f"The chat template opens an answer with {opening!r:.80}, which {len(lacking)} of the "
            f"responses lack, first at {place}. Their scores are not the live ones if the log left "
            'out the thinking, or "chat_template_kwargs" such as enable_thinking.',
            file=sys.stderr,
        )


class _LogReader:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, marker: Marker | None, raw: bool
    ) -> None:
        self._tokenizer, self._marker, self._raw = tokenizer, marker, raw

    def transcript(self, row: Row, ending: Mapping[str, object]) -> Transcript:
        """`ending` has the fields that may say why the answer ended."""
        if all(map(row.has, _IDS)):
            columns = frozenset({*_IDS, *_finish_fields_in(ending)})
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
        columns = conversation.columns | answer.columns | _finish_fields_in(ending)
        if self._raw or row.is_raw:
            prompt, text = self._untemplated(conversation, answer)
            columns -= {"tools", "chat_template_kwargs"}
        else:
            chat = self._chat(conversation, answer)
            prompt = chat.ids
            text = _answer_text(chat, answer, self._marker, reason == "stop" and stop is None)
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


def finish_reason_in(record: Mapping[str, object]) -> str | None:
    """Why a logged answer ended, by the fields of any API, or None if it has no such field.

    One field that says it was cut off outweighs the others. A reason that is null is "unknown".
    """
    said = _reasons_said(record)
    for cut_off in ("length", "aborted"):
        if cut_off in said.values():
            return cut_off
    return next(iter(said.values()), None)


def _finish_fields_in(record: Mapping[str, object]) -> set[str]:
    """The names of the fields that `finish_reason_in` and `stop_string_in` take a meaning from."""
    return {*_reasons_said(record), *_SWITCHES, *_STOP_FIELDS} & record.keys()


def stop_string_in(record: Mapping[str, object]) -> str | None:
    """The stop string that ended a logged answer, if the record names one."""
    for name in _STOP_FIELDS:
        value = record.get(name)
        if not isinstance(value, str) or not value:
            continue
        is_token_id = value.removesuffix(".0").isdecimal()
        is_null = value.lower() in ("null", "none", "nan")  # as a CSV cell may spell it
        is_reason = name == "stop_reason" and plain_name(value) in FINISH_WORDS
        if not (is_token_id or is_null or is_reason):
            return value
    return None


def _reasons_said(record: Mapping[str, object]) -> dict[str, str]:
    said = {n: finish_reason_of(record[n]) or "unknown" for n in _REASON_FIELDS if n in record}
    for name in _HINT_FIELDS:
        reason = finish_reason_of(record.get(name))
        if reason is not None and reason != "unknown":
            said[name] = reason
    for name, (value, meaning) in _SWITCHES.items():
        if str(record.get(name)).strip().lower() == value:
            said[name] = meaning
    return said
