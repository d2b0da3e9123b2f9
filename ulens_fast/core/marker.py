"""Which marker ends a model's thinking, from its tokenizer or from the caller."""

from __future__ import annotations

import json
import numbers
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from .token_texts import added_tokens, decode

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


def find_marker(think_end: MarkerLike, tokenizer: Any, vocabulary: int) -> Marker | None:
    """Resolves `think_end`: "auto", text, a token id, a list of ids, or None for no thinking."""
    if think_end is None:
        return None
    if not isinstance(think_end, str):
        ids = _checked(_as_ids(think_end), vocabulary)
        marker = Marker("") if tokenizer is None else _with_tags(decode(tokenizer, ids), tokenizer)
        marker = replace(marker, ids=ids, fixed=True, text_counts="never")
    elif tokenizer is None:
        raise ValueError(
            f"think_end={think_end!r} needs a tokenizer, and the model's own could not be "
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


def _as_ids(given: Any) -> tuple[int, ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    ids = given if isinstance(given, (list, tuple)) else [given]
    if not ids or not all(isinstance(i, numbers.Integral) and not isinstance(i, bool) for i in ids):
        raise TypeError(
            f"think_end must be text, a token id, a list of ids or None, not {given!r:.60}."
        )
    return tuple(map(int, ids))


def _checked(ids: tuple[int, ...], vocabulary: int) -> tuple[int, ...]:
    if not all(0 <= token < vocabulary for token in ids):
        raise ValueError(f"think_end is {list(ids)}, but the model has {vocabulary} tokens.")
    return ids


def _detect(tokenizer: Any) -> str | None:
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


def _spelled(text: str, tokenizer: Any, vocabulary: int) -> Marker:
    added = added_tokens(tokenizer)
    ids = [added[text]] if text in added else tokenizer.encode(text, add_special_tokens=False)
    if not ids or tokenizer.unk_token_id in ids:
        raise ValueError(
            f"think_end={text!r} is unknown to the tokenizer, which cannot spell it. "
            "Pass the text or the token ids that the model generates."
        )
    fixed = len(ids) == 1 or {ids[0], ids[-1]} <= set(added.values())
    return replace(_with_tags(text, tokenizer), ids=_checked(tuple(ids), vocabulary), fixed=fixed)


def _with_tags(text: str, tokenizer: Any) -> Marker:
    opening = text.replace("/", "").replace("END", "START").replace("end", "start").strip()
    marker = Marker(text, (opening,) if opening != text.strip() and opening else ())
    marker = next((m for tag, m in KNOWN_MARKERS.items() if text.strip().endswith(tag)), marker)
    declared = filter(None, map(str.strip, _declared(tokenizer, "open")))
    return replace(marker, text=text, openings=(*declared, *marker.openings))


def _thinking_fields(tokenizer: Any) -> Iterator[dict[str, Any]]:
    template = getattr(tokenizer, "response_template", None) or {}
    for name, field in template.get("fields", {}).items():
        if _THINKING_FIELD.search(name):
            yield field


def _declared(tokenizer: Any, key: str) -> Iterator[str]:
    """What the response template says will "open" or "close" the thinking."""
    for field in _thinking_fields(tokenizer):
        literals = field.get(key, [])
        yield from [literals] if isinstance(literals, str) else literals
