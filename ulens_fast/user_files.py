"""Reading the text and JSON Lines files that users write."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(
            f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB; split it."
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8.") from None


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields (line number, record) for each line that is not blank, with keys in lower case."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            yield number, with_plain_keys(parse_json(line, place), place)


def parse_json(text: str, place: str) -> Any:
    """Unlike `json.loads`, refuses a key given twice, where one value would be lost."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise ValueError(f"{place} gives {key!r:.60} twice.")
            result[key] = value
        return result

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise ValueError(
            f"{place} is not valid JSON at {line}column {error.colno}: {error.msg}."
        ) from None
    except RecursionError:
        raise ValueError(f"{place} is nested too deeply.") from None


def with_plain_keys(record: Any, place: str) -> dict[str, Any]:
    """`record` with its keys trimmed and in lower case."""
    if not hasattr(record, "items"):
        raise ValueError(f"{place} must be an object with named fields, not {record!r:.60}.")
    plain = {str(key).strip().lower(): value for key, value in record.items()}
    if len(plain) < len(record):
        raise ValueError(f"{place} has fields that differ only in letter case: {[*record]!r:.80}.")
    return plain
