"""Why an answer ended, in our words and in those of engines and hosted APIs."""

from __future__ import annotations

from typing import Any

_SYNONYMS = {
    "stop": "end_turn stop_sequence eos eos_token completed tool_calls tool_use function_call",
    "length": "max_tokens max_output_tokens model_length model_context_window_exceeded",
    "aborted": "abort cancelled error repetition content_filter refusal safety",
    "unknown": "",
}
FINISH_REASONS = tuple(_SYNONYMS)
_MEANINGS = {word: ours for ours, words in _SYNONYMS.items() for word in (ours, *words.split())}


def finish_reason_of(given: Any) -> str | None:
    """One of `FINISH_REASONS`, or None if nothing is given. A word not known here is no stop."""
    if given is None or not (word := str(given).strip().lower()):
        return None
    return _MEANINGS.get(word, "unknown")
