"""The text that a model wrote to give a logged answer, as its chat template shows."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass

from ..core.marker import Marker
from .chat import control_tokens, has_built_in_template
from .conversations import LoggedAnswer
from .messages import Message, reasoning_of, with_reasoning
from .templating import TemplatedChat, probe

_PROBE, _NEXT_PROBE = probe(0), probe(1)
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
_GIVE_TEXT = 'Give all the generated text as "response", or token ids.'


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


def answer_text(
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
        is_missing = tags and self._finished and not any(tag in text for tag in tags)
        return self.lead if is_missing else ""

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
        whole, thinks = self._chat.followed_by(message), reasoning or self._has_marker(content)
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
            raise _not_as_generated()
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
        """For an answer that the log gives no thinking, and the template's `text` for it."""
        if self._prompt_thinks or self._has_marker(text):
            raise _not_as_generated()


def _said(content: str, reasoning: str = "") -> Message:
    return with_reasoning({"role": "assistant", "content": content}, reasoning)


def _not_as_generated() -> ValueError:
    return ValueError(
        "the chat template does not write this answer as the model would have. Give its "
        'reasoning, set "chat_template_kwargs" as in generation (such as enable_thinking), '
        'or give the generated text as "response".'
    )
