"""Reading the text files that users write, and storing ones that they keep."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

MAX_TEXT_BYTES = 256 * 2**20
MAX_YAML_BYTES = 2**20


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB; split it.")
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


def read_yaml(path: Path, only_text: bool = False) -> Any:
    """Refuses a key given twice, as `parse_json` does, and aliases, which can hide any size.

    With `only_text`, a bare `no`, `null` or `1.0` stays the word that was written.
    """
    import yaml

    base: Any = yaml.BaseLoader if only_text else yaml.SafeLoader

    class Loader(base):
        def compose_node(self, parent: Any, index: Any) -> Any:
            if self.check_event(yaml.AliasEvent):
                raise ValueError(f"{path}, line {self.line + 1}: write the alias (*) out in full.")
            return super().compose_node(parent, index)

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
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


def write_document(path: Path, kind: str, version: int, fields: Mapping[str, Any]) -> None:
    document = {"format": f"ulens_fast.{kind}", "version": version, **fields}
    write_atomically(path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")


def read_document(path: Path, kind: str, version: int, fields: Sequence[str]) -> dict[str, Any]:
    """Raises ValueError for a file that is foreign, of a later version, or without `fields`."""
    document = parse_json(read_text(path), str(path))
    if not isinstance(document, dict) or document.get("format") != f"ulens_fast.{kind}":
        raise ValueError(f"{path} is not a ulens_fast {kind}.")
    if document.get("version") != version:
        raise ValueError(
            f"{path} has format version {document.get('version')!r:.20}, and this release reads "
            f"version {version}; upgrade ulens_fast."
        )
    if missing := [name for name in fields if name not in document]:
        raise ValueError(f'{path} is damaged: it has no "{missing[0]}".')
    return document


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to fill. Readers of `path` see the old file or the whole new one."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch()
        mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(mode)  # safetensors makes its files private
        with temporary.open("ab") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()
