"""Finding the tokens that end a model's thinking."""

from __future__ import annotations

import contextlib
import json
import numbers
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

MarkerLike = str | int | Sequence[int] | None

# gpt-oss changes channel instead of closing a tag, and its answer starts after this.
_HARMONY_END = "<|channel|>final<|message|>"
# What stands before these markers even when the model thinks nothing.
_FRAMING = {
    _HARMONY_END: ("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    "<channel|>": ("<|channel>thought", "<|channel>"),
}
_CLOSING_TAG = re.compile(
    r"[<\[]\W?(/|end_?)[\w:]*(think|thought|reason)\w*\W?[>\]]", re.IGNORECASE
)
_TEMPLATE_THINKS = re.compile(
    r"[<\[][^\s<>\[\]'\"]*(think|thought)[^\s<>\[\]'\"]*[>\]]|enable_thinking|reasoning_content",
    re.IGNORECASE,
)
_THINKING_FIELD = re.compile("think|reason|thought")


@dataclass(frozen=True)
class Marker:
    """`ids` end the thinking. `framing` is the text that an empty thinking still holds."""

    ids: tuple[int, ...]
    framing: tuple[str, ...] = ()

    def start_in(self, token_ids: Sequence[int]) -> int | None:
        """Where it first stands."""
        ids, start = list(token_ids), -1
        with contextlib.suppress(ValueError):
            while True:
                start = ids.index(self.ids[0], start + 1)
                if tuple(ids[start : start + len(self.ids)]) == self.ids:
                    return start
        return None


def find_marker(think_end: MarkerLike, tokenizer: Any, vocabulary: int) -> Marker | None:
    """Resolves `think_end`: "auto", text, a token id, a list of ids, or None for no thinking."""
    if think_end is None:
        return None
    if isinstance(think_end, str):
        if tokenizer is None:
            raise ValueError(
                f"think_end={think_end!r} needs a tokenizer, and the model's own could not be "
                "loaded. Pass tokenizer=, or give think_end as token ids or None."
            )
        ids = _detect(tokenizer) if think_end == "auto" else _require_ids(think_end, tokenizer)
        if ids is None:
            return None
    else:
        ids = _as_ids(think_end)
    if not all(0 <= token < vocabulary for token in ids):
        raise ValueError(f"think_end is {list(ids)}, but the model has {vocabulary} tokens.")
    return Marker(ids) if tokenizer is None else Marker(ids, _framing(ids, tokenizer))


def _as_ids(given: Any) -> tuple[int, ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    ids = given if isinstance(given, (list, tuple)) else [given]
    if not ids or not all(isinstance(i, numbers.Integral) and not isinstance(i, bool) for i in ids):
        raise TypeError(
            f"think_end must be text, a token id, a list of ids or None, not {given!r:.60}."
        )
    return tuple(map(int, ids))


def _detect(tokenizer: Any) -> tuple[int, ...] | None:
    added = _added_tokens(tokenizer)
    if {"<|channel|>", "<|message|>"} <= added.keys():
        return _require_ids(_HARMONY_END, tokenizer)
    for text in _declared(tokenizer, "close"):
        if (ids := _fixed_ids(text.strip(), tokenizer)) is not None:
            return ids

    template = getattr(tokenizer, "chat_template", None) or ""
    template = template if isinstance(template, str) else json.dumps(template)
    closers = [token for token in added if token in _FRAMING or _CLOSING_TAG.fullmatch(token)]
    closers = [token for token in closers if token in template] or closers
    if len(closers) == 1:
        return (added[closers[0]],)
    if closers or _TEMPLATE_THINKS.search(template) or any(_thinking_fields(tokenizer)):
        found = f"any of {closers} could end its thinking" if closers else "no token ends it"
        raise ValueError(
            f"This model's tokenizer provides for thinking, but {found}. Pass the marker as "
            "think_end= (text or token ids), or think_end=None if the model will not think."
        )
    return None


def _require_ids(text: str, tokenizer: Any) -> tuple[int, ...]:
    ids = _fixed_ids(text, tokenizer)
    if ids is None:
        raise ValueError(
            f"think_end={text!r} is unknown to the tokenizer: it is not one token, and its pieces "
            "would change with the text around them. Pass the token ids that the model generates."
        )
    return ids


def _fixed_ids(text: str, tokenizer: Any) -> tuple[int, ...] | None:
    """The ids of `text`, if they do not depend on what stands beside it."""
    added = _added_tokens(tokenizer)
    if text in added:
        return (added[text],)
    ids = tuple(tokenizer.encode(text, add_special_tokens=False))
    if not ids or tokenizer.unk_token_id in ids:
        return None
    return ids if len(ids) == 1 or {ids[0], ids[-1]} <= set(added.values()) else None


def _added_tokens(tokenizer: Any) -> dict[str, int]:
    special = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
    # Mistral's own tokenizers have special tokens only.
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    return {**special, **added}


def _framing(ids: tuple[int, ...], tokenizer: Any) -> tuple[str, ...]:
    end = tokenizer.decode(list(ids), skip_special_tokens=False)
    opening = end.replace("/", "").replace("END", "START").replace("end", "start")
    known = [tags for text, tags in _FRAMING.items() if "".join(end.split()).endswith(text)]
    return (*_declared(tokenizer, "open"), *(known[0] if known else [opening]))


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
