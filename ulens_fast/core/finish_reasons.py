"""Why an answer ended, in our words and in those of engines and hosted APIs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..files.text import plain_name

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
_MEANINGS = {word: ours for ours, words in _SYNONYMS.items() for word in (ours, *words.split())}

# The first of these that a record has says why it ended. Beside "finish_reason", a "stop_reason"
# is vLLM's, which is null or the stop string.
_REASON_FIELDS = ("finish_reason", "stop_reason", "done_reason", "stop_type", "finish_details")
# These count only where they hold a known word. A "status" may be that of HTTP, or of a ticket.
_HINT_FIELDS = ("native_finish_reason", "incomplete_details", "status")
# These say that an answer was cut off by being true or false.
_SWITCHES = {"done": ("false", "aborted"), "stopped_limit": ("true", "length")}
FINISH_FIELDS = (*_REASON_FIELDS, *_HINT_FIELDS, *_SWITCHES)
_STOP_FIELDS = ("matched_stop", "stop_sequence", "stopping_word", "stop_reason")


def finish_reason_of(given: Any) -> str | None:
    """One of `FINISH_REASONS`, or None if nothing is given. A word not known here is no stop."""
    if isinstance(given, Mapping):  # as SGLang's {"type": "length", "length": 16}
        given = given.get("type", given.get("reason"))
    if given is None or not (word := plain_name(given)):
        return None
    return _MEANINGS.get(word, "unknown")


def finish_reason_in(record: Mapping[str, Any]) -> str | None:
    """Why a logged answer ended, by the fields of any API, or None if it has no such field.

    One field that says it was cut off outweighs the others. A reason that is null is "unknown".
    """
    said = _reasons_said(record)
    for cut_off in ("length", "aborted"):
        if cut_off in said.values():
            return cut_off
    return next(iter(said.values()), None)


def finish_fields_in(record: Mapping[str, Any]) -> set[str]:
    """The names of the fields that `finish_reason_in` and `stop_string_in` take a meaning from."""
    return {*_reasons_said(record), *_SWITCHES, *_STOP_FIELDS} & record.keys()


def stop_string_in(record: Mapping[str, Any]) -> str | None:
    """The stop string that ended a logged answer, if the record names one."""
    for name in _STOP_FIELDS:
        value = record.get(name)
        if not isinstance(value, str) or not value:
            continue
        is_token_id = value.removesuffix(".0").isdecimal()
        is_null = value.lower() in ("null", "none", "nan")  # as a CSV cell may spell it
        is_reason = name == "stop_reason" and plain_name(value) in _MEANINGS
        if not (is_token_id or is_null or is_reason):
            return value
    return None


def _reasons_said(record: Mapping[str, Any]) -> dict[str, str]:
    said = {n: finish_reason_of(record[n]) or "unknown" for n in _REASON_FIELDS if n in record}
    for name in _HINT_FIELDS:
        reason = finish_reason_of(record.get(name))
        if reason is not None and reason != "unknown":
            said[name] = reason
    for name, (value, meaning) in _SWITCHES.items():
        if str(record.get(name)).strip().lower() == value:
            said[name] = meaning
    return said
