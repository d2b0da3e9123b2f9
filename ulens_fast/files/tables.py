"""Rows of named fields from a JSON Lines or CSV file, as people save them."""

from __future__ import annotations

import ast
import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from .text import MAX_TEXT_BYTES, read_records, read_text

_SEPARATORS = ",;\t"
_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True}
_TRUTH |= {"false": False, "no": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Row:
    """A field is read as the type that it should have, whether it is JSON or the text of a cell."""

    place: str  # file and line
    fields: Mapping[str, Any]
    decimal_comma: bool = False

    def refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"{self.place}: {problem}.")

    def has(self, name: str) -> bool:
        value = self.fields.get(name)
        if isinstance(value, float):
            return not math.isnan(value)  # as pandas marks an empty cell
        return value is not None and not (isinstance(value, str) and not value.strip())

    def text(self, name: str) -> str:
        return self._as_text(name, self._required(name))

    def texts(self, name: str) -> list[str]:
        """A list, or a cell that holds one in brackets or with | between its items."""
        value = self._required(name)
        if isinstance(value, str):
            value = self._parse_list(name, value.strip())
        if not isinstance(value, list):
            self.refuse(f'"{name}" must be a list, not {value!r:.60}')
        return [self._as_text(name, item) for item in value]

    def number(self, name: str) -> float:
        """NaN for a field that is null or blank."""
        if name in self.fields and not self.has(name):
            return math.nan
        value = self.text(name)
        try:
            return float(value.replace(",", ".") if self.decimal_comma else value)
        except ValueError:
            self.refuse(f'"{name}" must be a number, not {value!r:.60}')

    def truth(self, name: str) -> bool | None:
        """None for a field that is missing, null or blank."""
        if not self.has(name):
            return None
        value = str(self.fields[name]).strip().lower()
        if value not in _TRUTH:
            self.refuse(f'"{name}" must be true or false, not {self.fields[name]!r:.60}')
        return _TRUTH[value]

    def _required(self, name: str) -> Any:
        if name not in self.fields:
            self.refuse(f'"{name}" is missing; the fields are {[*self.fields]!r:.120}')
        if not self.has(name):
            self.refuse(f'"{name}" is empty')
        return self.fields[name]

    def _as_text(self, name: str, value: Any) -> str:
        if not isinstance(value, (str, int, float)):
            self.refuse(f'"{name}" must hold text or numbers, not {value!r:.60}')
        return str(value).strip()

    def _parse_list(self, name: str, cell: str) -> Any:
        if not cell.startswith("["):
            return cell.strip("| ").split("|")
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            pass
        try:
            # Python would join the items of a NumPy array's text, which has no commas.
            if not re.search(r"""['"]\s+['"]""", cell):
                return ast.literal_eval(cell)  # as pandas writes a list
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            pass
        self.refuse(f'"{name}" starts like a list but is not one: {cell!r:.60}')


def read_rows(path: Path) -> list[Row]:
    """Field names are trimmed and in lower case. Blank rows are skipped."""
    if path.suffix.lower() in (".csv", ".tsv"):
        rows = list(_csv_rows(path))
    elif path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        rows = [Row(f"{path}, line {line}", record) for line, record in read_records(path)]
    else:
        raise ValueError(f"{path} must be JSON Lines (.jsonl) or CSV (.csv, .tsv).")
    if not rows:
        raise ValueError(f"{path} holds no rows.")
    return rows


def _csv_rows(path: Path) -> Iterator[Row]:
    text = read_text(path)
    first = next((line for line in text.split("\n") if line.strip(_SEPARATORS + " ")), "")
    declared = re.fullmatch(r"sep=(.)\1* *", first, re.IGNORECASE)  # Excel's hint
    separator = declared[1] if declared else max(_SEPARATORS, key=first.count)
    csv.field_size_limit(MAX_TEXT_BYTES)
    source = io.StringIO(text.replace(first, "", 1) if declared else text)
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    names: list[str] = []
    start = 1
    try:
        for cells in reader:
            place, start = f"{path}, line {start}", reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if not names:
                names = [cell.strip().lower() for cell in cells]
                if twice := [name for name, n in Counter(names).items() if name and n > 1]:
                    raise ValueError(f"{place}: the column {twice[0]!r:.60} appears twice.")
                continue
            if len(cells) > len(names):
                raise ValueError(
                    f"{place} has {len(cells)} cells under {len(names)} columns; "
                    f"put quotes around text that holds {separator!r}."
                )
            fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Row(place, fields, decimal_comma=separator == ";")
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {start} is not valid CSV ({error}). Put a cell that holds quotes within "
            "quotes, and double those inside it."
        ) from None
