"""The text of an answer's tokens, the marker that ends a thinking, and where the thinking lies."""

from __future__ import annotations

import bisect
import contextlib
import json
import numbers
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Protocol

_MOST_HELD = 32  # tokens; a longer run of broken bytes is given out as it is


class Tokenizer(Protocol):
    """What is used of a tokenizer. Those of transformers have it all."""

    all_special_tokens: list[str]
    all_special_ids: list[int]
    unk_token_id: int | None
    vocab_size: int

    def encode(self, text: str, /, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text."""

    def decode(
        self, ids: list[int], /, *, skip_special_tokens: bool, clean_up_tokenization_spaces: bool
    ) -> str:
        """The text of some ids."""


def decode(tokenizer: Tokenizer, token_ids: Iterable[int], special: bool = True) -> str:
    """The exact text of some tokens, with or without the special ones."""
    options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(list(token_ids), **options))


def added_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Text -> id of the tokens that are never split."""
    special = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
    # Mistral's own tokenizers have special tokens only.
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    return {**special, **added}


def token_texts(tokenizer: Tokenizer, token_ids: Iterable[int]) -> list[str]:
    """Each token's text, as `TokenTexts` gives it."""
    texts, ids = TokenTexts(tokenizer), list(map(int, token_ids))
    return [texts.next(token, place == len(ids)) for place, token in enumerate(ids, 1)]


class TokenTexts:
    """Gives each token its text, so that the pieces join up to the decoded sequence.

    A character split over several tokens goes to the token that completes it.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Decoding after the previous piece's tokens keeps a leading space that would be dropped.
        self._before: list[int] = []
        self._held: list[int] = []

    def next(self, token_id: int, last: bool = False) -> str:
        """The text that this token adds. The `last` one gives out any bytes that are left."""
        self._held.append(token_id)
        text = decode(self._tokenizer, self._before + self._held)
        if text.endswith("\ufffd") and not last and len(self._held) < _MOST_HELD:
            return ""
        piece = text[len(decode(self._tokenizer, self._before)) :]
        self._before, self._held = self._held, []
        return piece


MarkerLike = str | int | Sequence[int] | None

# gpt-oss closes no tag, but starts another message. The header of any message that is not a further
# analysis ends the thinking: the final answer, a remark to the user, or a call. A call names its
# recipient before or after its channel, which for a built-in tool is "analysis".
_HARMONY = "<|channel|>final<|message|>"
_RECIPIENT = r"to=[^<\s]{1,100}"
_HEADER_END = r"[^<]{0,120}(?:<\|constrain\|>[^<]{0,120})?<\|message\|>"
_HARMONY_SPELLINGS = (
    rf"(?:{_RECIPIENT} ?<\|channel\|>|<\|channel\|> ?(?:final|commentary|analysis {_RECIPIENT}))"
    rf"{_HEADER_END}"
)
# All that stands between two of its messages. Some of that is in ordinary tokens.
HARMONY_HEADER = re.compile(rf"(?:<\|start\|>assistant ?)?(?:{_HARMONY_SPELLINGS})")
# Several families may go from a thinking straight into a tool call, which their servers take for
# its end. These tokens open such a call, and these texts close it.
TOOL_CALL_TAGS = {
    "<tool_call>": "</tool_call>",  # Qwen, GLM, Nemotron
    "<seed:tool_call>": "</seed:tool_call>",
    "<minimax:tool_call>": "</minimax:tool_call>",
    "<|tool_call>": "<tool_call|>",  # Gemma 4
    "<|tool_calls_section_begin|>": "<|tool_calls_section_end|>",  # Kimi K2
    # DeepSeek
    "<\uff5ctool\u2581calls\u2581begin\uff5c>": "<\uff5ctool\u2581calls\u2581end\uff5c>",
    "[TOOL_CALLS]": "}",  # Mistral
}
_CLOSING_TAG = re.compile(
    r"[<\[]\W?(/|end_?)[\w:]*(think|thought|reason)\w*\W?[>\]]", re.IGNORECASE
)
_TEMPLATE_THINKS = re.compile(
    r"[<\[][^\s<>\[\]'\"]*(think|thought)[^\s<>\[\]'\"]*[>\]]|enable_thinking|reasoning_content",
    re.IGNORECASE,
)
_TAG_NAMES = ("think", "THINK", "thinking", "thought", "reason", "reasoning")
_THINKING_FIELD = re.compile("think|reason|thought")


@dataclass(frozen=True)
class Marker:
    """The end of a thinking, and the tags that go with it.

    Attributes:
        text: The marker, or "" without a tokenizer.
        openings: The tags that open its thinking.
        framing: Other tags that even an empty thinking holds.
        ids: Its usual tokens.
        fixed: Whether those are its tokens whatever text stands around it.
        text_counts: Where any other tokens that spell it count too: "anywhere", "never", or only
            in a thinking that was "opened", since elsewhere they are a mention.
    """

    text: str
    openings: tuple[str, ...] = ()
    framing: tuple[str, ...] = ()
    ids: tuple[int, ...] = ()
    fixed: bool = False
    text_counts: Literal["anywhere", "opened", "never"] = "opened"

    @property
    def tags(self) -> tuple[str, ...]:
        """Its openings, and itself."""
        return (*self.openings, self.text)

    @property
    def is_header(self) -> bool:
        """Whether it is gpt-oss's, which stands for any header that ends a thinking."""
        return self.text == _HARMONY and self.text_counts != "never"

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches the marker in decoded text, and nothing if it has no text."""
        spellings = _HARMONY_SPELLINGS if self.text == _HARMONY else re.escape(self.text)
        return re.compile(spellings or "(?!)")


KNOWN_MARKERS = {
    marker.text: marker
    for marker in (
        *(Marker(f"</{name}>", (f"<{name}>",)) for name in _TAG_NAMES),
        Marker("[/THINK]", ("[THINK]",)),
        Marker("\u25c1/think\u25b7", ("\u25c1think\u25b7",)),  # Kimi
        Marker("<|end_of_thought|>", ("<|begin_of_thought|>",)),
        Marker("<|inner_suffix|>", ("<|inner_prefix|>",)),  # Apertus
        Marker("Here is my response:", ("Here is my thought process:",)),  # Granite 3.2
        Marker("<channel|>", ("<|channel>thought", "<|channel>")),  # Gemma 4
        Marker(
            _HARMONY,
            ("<|channel|>analysis<|message|>",),
            ("<|end|>", "<|start|>assistant"),
            text_counts="anywhere",
        ),
    )
}


def find_marker(
    think_end: MarkerLike, tokenizer: Tokenizer | None, vocabulary: int
) -> Marker | None:
    """Resolves `think_end`: "auto", text, a token id, a list of ids, or None for no thinking."""
    if think_end is None:
        return None
    if not isinstance(think_end, str):
        ids = _checked(_as_ids(think_end), vocabulary)
        marker = Marker("") if tokenizer is None else _with_tags(decode(tokenizer, ids), tokenizer)
        marker = replace(marker, ids=ids, fixed=True, text_counts="never")
    elif tokenizer is None:
        raise ValueError(
            f"think_end={think_end!r} needs a tokenizer, and none was given or could be "
            "loaded. Pass tokenizer=, or give think_end as token ids or None."
        )
    elif think_end == "auto":
        text = _detect(tokenizer)
        return None if text is None else _spelled(text, tokenizer, vocabulary)
    else:
        marker = replace(_spelled(think_end, tokenizer, vocabulary), text_counts="anywhere")
    # Under a mistyped marker, a thinking must show as unclosed, and not pass for an answer.
    known = [tag for other in KNOWN_MARKERS.values() for tag in other.openings]
    return replace(marker, openings=tuple(dict.fromkeys([*marker.openings, *known])))


def think_end_of(text: str) -> str | None:
    """`think_end` from a command line or a config file, where "none" stands for None."""
    return None if text.lower() == "none" else text


def _as_ids(given: object) -> tuple[int, ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    ids: Sequence[Any] = given if isinstance(given, (list, tuple)) else [given]
    if not ids or not all(isinstance(i, numbers.Integral) and not isinstance(i, bool) for i in ids):
        raise TypeError(
            f"think_end must be text, a token id, a list of ids or None, not {given!r:.60}."
        )
    return tuple(map(int, ids))


def _checked(ids: tuple[int, ...], vocabulary: int) -> tuple[int, ...]:
    if not all(0 <= token < vocabulary for token in ids):
        raise ValueError(f"think_end is {list(ids)}, but the model has {vocabulary} tokens.")
    return ids


def _detect(tokenizer: Tokenizer) -> str | None:
    added = added_tokens(tokenizer)
    if {"<|channel|>", "<|message|>"} <= added.keys():
        return _HARMONY
    if declared := next(filter(None, map(str.strip, _declared(tokenizer, "close"))), None):
        return declared

    template = getattr(tokenizer, "chat_template", None) or ""
    template = template if isinstance(template, str) else json.dumps(template, ensure_ascii=False)
    whole = [token for token in added if token in KNOWN_MARKERS or _CLOSING_TAG.fullmatch(token)]
    written = [tag[0] for tag in _CLOSING_TAG.finditer(template)]
    written += [m.text for m in KNOWN_MARKERS.values() if m.openings[0] in template]
    closers = [token for token in whole if token in template] or whole or sorted(set(written))
    if len(closers) == 1:
        return closers[0]
    if closers or _TEMPLATE_THINKS.search(template) or any(_thinking_fields(tokenizer)):
        found = f"any of {closers} could end its thinking" if closers else "no tag ends it"
        raise ValueError(
            f"This model's tokenizer provides for thinking, but {found}. Pass the marker as "
            "think_end= (text or token ids), or think_end=None if the model will not think."
        )
    return None


def _spelled(text: str, tokenizer: Tokenizer, vocabulary: int) -> Marker:
    added = added_tokens(tokenizer)
    ids = [added[text]] if text in added else tokenizer.encode(text, add_special_tokens=False)
    if not ids or tokenizer.unk_token_id in ids:
        raise ValueError(
            f"think_end={text!r} is unknown to the tokenizer, which cannot spell it. "
            "Pass the text or the token ids that the model generates."
        )
    fixed = len(ids) == 1 or {ids[0], ids[-1]} <= set(added.values())
    return replace(_with_tags(text, tokenizer), ids=_checked(tuple(ids), vocabulary), fixed=fixed)


def _with_tags(text: str, tokenizer: Tokenizer) -> Marker:
    opening = text.replace("/", "").replace("END", "START").replace("end", "start").strip()
    marker = Marker(text, (opening,) if opening != text.strip() and opening else ())
    marker = next((m for tag, m in KNOWN_MARKERS.items() if text.strip().endswith(tag)), marker)
    declared = filter(None, map(str.strip, _declared(tokenizer, "open")))
    return replace(marker, text=text, openings=(*declared, *marker.openings))


def _thinking_fields(tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    template = getattr(tokenizer, "response_template", None) or {}
    for name, field in template.get("fields", {}).items():
        if _THINKING_FIELD.search(name):
            yield field


def _declared(tokenizer: Tokenizer, key: str) -> Iterator[str]:
    """What the response template says will "open" or "close" the thinking."""
    for field in _thinking_fields(tokenizer):
        literals = field.get(key, [])
        yield from [literals] if isinstance(literals, str) else literals


# In tokens: an opening tag with the white space before it; the same with an empty thinking; and
# the text that is decoded at a time while looking for the marker.
_OPENING, _LONGEST_EMPTY_THINKING, _WINDOW = 48, 256, 128
# The score still describes a thinking of which the prompt held no more than this share.
_PREFILLED_SHARE = 0.1
_SHORT_TURN = 256  # characters
_MOST_SEQUELS = 8  # more are a loop
# Such a token ends a turn, unless it is of a tool, which a thinking may call.
_CONTROL_TOKEN = re.compile(r"(?i)(?!.*tool)[<\[].{2,}[>\]]")


@dataclass(frozen=True)
class Thinking:
    """The thinking of one answer.

    Attributes:
        opened: Whether the prompt or the answer's first tokens opened one.
        end: How many tokens there are up to and including the one that completes the marker, or 0.
            If a tool call ends the thinking, the call's first token serves as the marker.
        blank: Whether only tags and white space stand before the marker.
        prefilled: Whether much of it stood in the prompt, where no step was read.
        unclosed: Whether one was opened, first or right after another, and no marker came.
        response_start: The first token after the thinking, and after any that follow it at once.
        overhang: The start of the response, if the marker's last token runs on into it.
    """

    opened: bool = False
    end: int = 0
    blank: bool = False
    prefilled: bool = False
    unclosed: bool = False
    response_start: int = 0
    overhang: str = ""

    @property
    def steps(self) -> int:
        """The steps that the score averages over, or 0 if there is no thinking to score."""
        return 0 if self.blank else self.end


_NO_THINKING = Thinking()


class ThinkingFinder:
    """Finds the thinking in one model's answers.

    Attributes:
        tokenizer: The model's, or None, in which case only the marker's ids are looked for.
        marker: The one that the caller or the tokenizer names, or None.
    """

    def __init__(self, think_end: MarkerLike, tokenizer: Tokenizer | None, vocabulary: int) -> None:
        self.tokenizer, self.marker = tokenizer, find_marker(think_end, tokenizer, vocabulary)
        self._markers = [] if self.marker is None else [self.marker]
        if isinstance(think_end, str) and think_end == "auto":  # a fine-tune may use other tags
            self._markers += [m for m in KNOWN_MARKERS.values() if m.text_counts == "opened"]
        tags = "".join(tag for marker in self._markers for tag in marker.tags)
        added = {} if tokenizer is None else added_tokens(tokenizer)
        self._turn_breaks = {
            token
            for text, token in added.items()
            if _CONTROL_TOKEN.fullmatch(text) and text not in tags
        }
        self._call_endings = {
            added[tag]: end for tag, end in TOOL_CALL_TAGS.items() if tag in added
        }
        self._last_characters = {"\ufffd", *(marker.text[-1:] for marker in self._markers)} - {""}
        self._could_complete: dict[int, bool] = {}

    def find(
        self, prompt: Sequence[int], token_ids: Sequence[int], turn: str | None = None
    ) -> Thinking:
        """The thinking in the answer `token_ids`. `prompt` shows whether it was open already.

        A caller that has the prompt's `last_turn` may give it as `turn`.
        """
        if not self._markers:
            return _NO_THINKING
        if self.tokenizer is None:
            ids = self._markers[0].ids
            end = _end_of(ids, token_ids)
            return Thinking(end=end, blank=end == len(ids), response_start=end)
        turn = self.last_turn(prompt) if turn is None else turn
        head = self._text(token_ids[:_OPENING])
        for marker in self._markers:
            thinking = self._find(marker, turn, head, token_ids)
            # Without a sign from the tokenizer, a tag amid the prompt's text may be a mention.
            if thinking.end or (
                thinking.opened and (marker is self.marker or not thinking.prefilled)
            ):
                return self._with_sequels(thinking, marker, token_ids)
        return _NO_THINKING

    def just_ended(self, prompt: Sequence[int], token_ids: Sequence[int]) -> Thinking | None:
        """The thinking, if the last token completes its marker. Most tokens cost one look-up.

        The token that opens a tool call counts too, although the marker may yet come after it.
        """
        if (could := self._could_complete.get(last := token_ids[-1])) is None:
            text = "" if self.tokenizer is None else self._text([last])
            could = self._could_complete[last] = not self._last_characters.isdisjoint(text)
        if could:
            tail = self._text(token_ids[-_WINDOW:])
            could = any(marker.pattern.search(tail) for marker in self._markers)
        could = could or (self.marker is not None and last == self.marker.ids[-1])
        if last in self._call_endings:
            could = could or token_ids.index(last) == len(token_ids) - 1
        thinking = self.find(prompt, token_ids) if could else None
        return thinking if thinking and thinking.end == len(token_ids) else None

    def _text(self, token_ids: Iterable[int], special: bool = True) -> str:
        assert self.tokenizer is not None
        return decode(self.tokenizer, token_ids, special)

    def response(self, prompt: Sequence[int], token_ids: Sequence[int]) -> str:
        """The text after any thinking. It is empty if a thinking was opened and never closed."""
        return self.text(self.find(prompt, token_ids), token_ids).strip()

    def text(self, thinking: Thinking, token_ids: Sequence[int], hidden_tail: int = 0) -> str:
        """See `Trace.text`. A stop string takes `hidden_tail` characters off its end."""
        if thinking.unclosed:
            return ""
        messages = self._messages(token_ids[thinking.response_start :])
        text = thinking.overhang + "\n".join(self._text(part, special=False) for part in messages)
        text = text[: max(len(text) - hidden_tail, 0)]
        return text.lstrip("\r\n") if thinking.end else text

    def is_tag(self, text: str) -> bool:
        """Whether a special token's text is part of the tags around the model's thinking."""
        return any(text in tag for tag in self.marker.tags) if self.marker else False

    def _messages(self, token_ids: Sequence[int]) -> Iterator[Sequence[int]]:
        """The tokens between gpt-oss's headers, or all the tokens of any other model."""
        start = 0
        if self.marker is not None and self.marker.is_header:
            for header in self._headers(self.marker, token_ids):
                yield token_ids[start : header.start]
                start = header.stop
        yield token_ids[start:]

    def _headers(self, marker: Marker, token_ids: Sequence[int]) -> Iterator[range]:
        """The tokens of each of gpt-oss's headers, which all end in the marker's last token."""
        previous = 0
        for last in _places_of(marker.ids[-1:], token_ids):
            window = range(max(previous, last - _WINDOW), last + 1)
            previous = window.stop
            text = self._text(token_ids[window.start : window.stop])
            if header := HARMONY_HEADER.search(text):
                before = bisect.bisect_right(
                    window,
                    header.start(),
                    key=lambda n: len(self._text(token_ids[window.start : n + 1])),
                )
                yield window[before:]

    def last_turn(self, prompt: Sequence[int]) -> str:
        """The prompt after its last control token, which leaves out what a user or system said.

        If that holds no tag, it is cut down to where one may begin that the answer completes.
        """
        if not self._markers or self.tokenizer is None:
            return ""
        start = len(prompt)
        while start and prompt[start - 1] not in self._turn_breaks:
            start -= 1
        turn = self._text(prompt[start:])
        if len(turn) <= _SHORT_TURN:
            return turn
        openings = [tag for marker in self._markers for tag in marker.openings]
        has_opening = any(tag in turn for tag in openings)
        if has_opening or any(marker.pattern.search(turn) for marker in self._markers):
            return turn
        return turn[-max(map(len, openings), default=1) :]

    def _with_sequels(
        self, thinking: Thinking, marker: Marker, token_ids: Sequence[int]
    ) -> Thinking:
        """A model may open another thinking at once, and gpt-oss after a remark to the user too.

        The score reads the first all the same.
        """
        for _ in range(_MOST_SEQUELS if thinking.end else 0):
            rest = token_ids[thinking.response_start :]
            head = thinking.overhang + self._text(rest[:_OPENING])
            resumes = marker.is_header and marker.openings[0] in self._text(rest)
            if not resumes and not head.lstrip().startswith(marker.openings):
                break
            if not (sequel := self._find(marker, "", head, rest)).end:
                return replace(thinking, unclosed=True)
            start = thinking.response_start + sequel.response_start
            thinking = replace(thinking, response_start=start, overhang=sequel.overhang)
        return thinking

    def _find(self, marker: Marker, turn: str, head: str, token_ids: Sequence[int]) -> Thinking:
        seam, first = turn + head, len(turn) + len(head) - len(head.lstrip())
        # The last opening tag that begins in the prompt, or with the answer's first text.
        starts = ((seam.rfind(tag, 0, first + len(tag)), len(tag)) for tag in marker.openings)
        start, size = max(starts, default=(-1, 0))
        given = turn[start + size :].strip() if start >= 0 else ""
        # Where roles are plain text, a user may have asked "What does <think> mean?".
        if given and re.fullmatch(r"\w ", turn[max(start - 2, 0) : start]):
            start, given = -1, ""
        opened = start >= 0
        in_text = marker.text_counts == "anywhere" or (opened and marker.text_counts == "opened")
        if not in_text and not marker.fixed:
            return _NO_THINKING
        closer = marker.pattern
        *before, after = closer.split(turn)
        is_mention = bool(before and after.strip()) and before[-1].rstrip(" ")[-1:].isalnum()
        bare = bool(before) and not is_mention  # a marker with no opening
        if closer.search(given) or (bare and not opened):
            return _NO_THINKING  # the prompt closed it, so a marker in the answer is a mention

        end, overhang = self._in_tokens(marker, token_ids), ""
        if not end and in_text:
            end, overhang = self._in_text(marker, token_ids)
        response_start = end
        if opened and not end and (call := self._final_call(token_ids)) is not None:
            end, response_start = call + 1, call
        blank = prefilled = False
        if given or 0 < end <= _LONGEST_EMPTY_THINKING:
            thought_ids = token_ids[:response_start] if end else token_ids
            thought = closer.split(self._text(thought_ids), 1)[0]
            prefilled = len(given) > _PREFILLED_SHARE * (len(given) + len(thought))
            thought = "".join(thought.split())
            for tag in (*marker.openings, *marker.framing):
                thought = thought.replace("".join(tag.split()), "", 1)
            blank = not thought
        return Thinking(opened, end, blank, prefilled, opened and not end, response_start, overhang)

    def _in_tokens(self, marker: Marker, token_ids: Sequence[int]) -> int:
        """The number of tokens up to the end of the marker's own, or 0."""
        if not marker.fixed:
            return 0
        if marker.is_header:
            return next((header.stop for header in self._headers(marker, token_ids)), 0)
        return _end_of(marker.ids, token_ids)

    def _final_call(self, token_ids: Sequence[int]) -> int | None:
        """Where the tool calls begin, if the answer ends with a whole one, or right there.

        A thinking that only speaks of a call, or drafts one and is then cut off, has not ended.
        """
        for opening, ending in self._call_endings.items():
            if opening not in token_ids:
                continue
            start = token_ids.index(opening)
            tail = token_ids[start + 1 :][-_OPENING:]
            _, found, after = self._text(tail).rpartition(ending)
            after = after.removesuffix(self._text(tail[-1:]))  # the end token
            if not tail or (found and not after.strip("] \n")):
                return start
        return None

    def _in_text(self, marker: Marker, token_ids: Sequence[int]) -> tuple[int, str]:
        """The number of tokens up to the one that completes the marker, and that one's rest."""
        overlap = _OPENING + len(marker.text.encode())  # so that some window holds all of it

        def match(end: int) -> re.Match[str] | None:
            return marker.pattern.search(self._text(token_ids[start:end]))

        for low in range(0, len(token_ids), _WINDOW):
            start, high = max(0, low - overlap), min(low + _WINDOW, len(token_ids))
            if match(high):
                end = bisect.bisect_left(range(high), True, low, key=lambda n: bool(match(n)))
                found = match(end)
                assert found is not None
                return end, found.string[found.end() :]
        return 0, ""


def _end_of(ids: tuple[int, ...], token_ids: Sequence[int]) -> int:
    """The number of tokens up to the end of the first run of `ids`, or 0."""
    return next((start + len(ids) for start in _places_of(ids, token_ids)), 0)


def _places_of(ids: tuple[int, ...], token_ids: Sequence[int]) -> Iterator[int]:
    start = -1
    with contextlib.suppress(ValueError):
        while True:
            start = token_ids.index(ids[0], start + 1)
            if tuple(token_ids[start : start + len(ids)]) == ids:
                yield start
