"""Reading the text files that users write: plain text, JSON and YAML."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

MAX_TEXT_BYTES = 256 * 2**20
MAX_YAML_BYTES = 2**20
_WORD_BREAK = re.compile(r"[\s-]+|(?<=[a-z]{3})(?=[A-Z])")
_NOT_BLANK = re.compile(r"\S")


class Place(NamedTuple):
    """Where a record stands: on a "line" of its source, or as an "item" of an array."""

    source: object
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The text of a UTF-8 file of up to `limit` bytes, with or without a byte-order mark."""
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB; split it.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8.") from None


def read_lines(path: Path) -> Iterator[str]:
    """The lines that are not blank, trimmed."""
    return filter(None, map(str.strip, read_text(path).split("\n")))


def read_records(path: Path) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Yields the objects of a JSON Lines file or of a JSON array, with plain keys."""
    items = itertools.count(1)
    for line, value in _json_values(read_text(path), str(path)):
        records: list[tuple[Place, object]] = [(Place(path, line), value)]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            records = [(Place(path, next(items), "item"), item) for item in value]
        for place, record in records:
            yield place, with_plain_keys(record, str(place))


def parse_json(text: str, place: str) -> Any:
    """The one JSON value in `text`. Errors name `place`."""
    values = [value for _, value in _json_values(text, place)]
    if len(values) != 1:
        raise ValueError(f"{place} is not valid JSON: it holds {len(values)} values, and not one.")
    return values[0]


def _json_values(text: str, place: str) -> Iterator[tuple[int, object]]:
    """Yields (line number, value) for JSON values that follow one another."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, start, end = 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        at = f"{place}, line {line}" if "\n" in text else place
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{at} is not valid JSON: {error}.") from None
        yield line, value


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """`json` alone would keep the last value of a key that is given twice, and lose the first."""
    if len(result := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it gives {key!r:.60} twice")
    return result


def plain_name(name: object) -> str:
    """One spelling: "Question ID", "question-id" and "questionId" all give "question_id"."""
    return _WORD_BREAK.sub("_", str(name).strip()).lower()


def with_plain_keys(record: Any, place: str) -> dict[str, Any]:
    """`record` with each key as its `plain_name`."""
    if not hasattr(record, "items"):
        raise ValueError(f"{place} must be an object with named fields, not {record!r:.60}.")
    plain = {plain_name(key): value for key, value in record.items()}
    if len(plain) < len(record):
        raise ValueError(
            f"{place} has fields that differ only in letter case or spacing: {[*record]!r:.80}."
        )
    return plain


def read_yaml(path: Path, only_text: bool = False) -> Any:
    """Refuses a key given twice, as `parse_json` does, and aliases, which can hide any size.

    With `only_text`, a bare `no`, `null` or `1.0` stays the word that was written.
    """
    import yaml

    base: Any = yaml.BaseLoader if only_text else yaml.SafeLoader

    class Loader(base):
        def compose_node(self, parent: yaml.Node | None, index: int) -> object:
            if self.check_event(yaml.AliasEvent):
                raise ValueError(f"{path}, line {self.line + 1}: write the alias (*) out in full.")
            return super().compose_node(parent, index)

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> object:
            mapping, seen = super().construct_mapping(node, deep), set()
            for key, _ in node.value:
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise ValueError(f"{path}, line {line} gives {key.value!r:.60} twice.")
                seen.add(key.value)
            return mapping

    try:
        return yaml.load(read_text(path, MAX_YAML_BYTES), Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
