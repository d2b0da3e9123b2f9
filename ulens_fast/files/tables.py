"""Rows of named fields from a JSON Lines or CSV file, as people save them."""

from __future__ import annotations

import ast
import contextlib
import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from .text import MAX_TEXT_BYTES, Place, plain_name, read_records, read_text

_SEPARATORS = ",;\t"
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|overall|average|avg|mean) ?(\(.{1,20}\))?:?")
_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True}
_TRUTH |= {"false": False, "no": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Row:
    """A field is read as the type that it should have, whether it is JSON or the text of a cell."""

    place: Place
    fields: Mapping[str, Any]
    decimal_comma: bool = False
    is_csv: bool = False
    is_raw: bool = False  # whether its prompt is known to have had no chat template

    def refuse(self, problem: str) -> NoReturn:
        """Raises ValueError, with the row's place."""
        raise ValueError(f"{self.place}: {problem}.")

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Puts the row's place before any ValueError that does not have it yet."""
        try:
            yield
        except ValueError as error:
            if str(error).startswith(str(self.place)):
                raise
            raise ValueError(f"{self.place}: {error}") from error

    def has(self, name: str) -> bool:
        """Whether the field is there, and is neither null nor blank."""
        value = self.fields.get(name)
        if isinstance(value, float):
            return not math.isnan(value)  # as pandas marks an empty cell
        return value is not None and not (isinstance(value, str) and not value.strip())

    def is_filled(self, name: str) -> bool:
        """As `has`, but an empty list or object does not count, nor a cell that holds one."""
        value = self.fields.get(name)
        return self.has(name) and value not in ([], {}, "[]", "{}")

    def text(self, name: str) -> str:
        """A field that must be filled, trimmed."""
        return self._as_text(name, self._required(name))

    def texts(self, name: str) -> list[str]:
        """A list, or a cell that holds one in brackets or with | between its items."""
        value = self.nested(name)
        if isinstance(value, str):
            value = value.strip("| ").split("|")
        if not isinstance(value, list):
            self.refuse(f'"{name}" must be a list, not {value!r:.60}')
        return [self._as_text(name, item) for item in value]

    def nested(self, name: str) -> Any:
        """A field, parsed if it is a cell that holds a list or an object, as JSON or as Python."""
        value = self._required(name)
        if not isinstance(value, str) or not (cell := value.strip()).startswith(("[", "{")):
            return value
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            # Python would join the items of a NumPy array's text, which has no commas.
            if not re.search(r"""['"]\s+['"]""", cell):
                return ast.literal_eval(cell)
        self.refuse(f'"{name}" starts like a list or an object but is not one: {cell!r:.60}')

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

    def _required(self, name: str) -> object:
        if name not in self.fields:
            self.refuse(f'"{name}" is missing; the fields are {[*self.fields]!r:.120}')
        if not self.has(name):
            self.refuse(f'"{name}" is empty')
        return self.fields[name]

    def _as_text(self, name: str, value: object) -> str:
        if not isinstance(value, (str, int, float)):
            self.refuse(f'"{name}" must hold text or numbers, not {value!r:.60}')
        return str(value).strip()


def read_rows(path: Path, columns: Sequence[str]) -> list[Row]:
    """The rows of a table, less the blank ones. Each field goes by its `plain_name`.

    Spaces at the start of a CSV cell are dropped, except in a log, which is a file with a
    "response" column: a model may well begin its answer with one.

    Args:
        path: JSON Lines, a JSON array, or CSV with commas, semicolons or tabs.
        columns: Names of which a CSV file's header must hold one. That settles its separator.
    """
    if path.suffix.lower() in (".csv", ".tsv"):
        rows = list(_csv_rows(path, columns))
    elif path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise ValueError(f"{path} must be JSON Lines (.jsonl) or CSV (.csv, .tsv).")
    else:
        rows = [Row(place, record) for place, record in read_records(path)]
    if not rows:
        raise ValueError(f"{path} holds no rows.")
    return rows


def _csv_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    text = read_text(path)
    csv.field_size_limit(MAX_TEXT_BYTES)
    for separator in _SEPARATORS:
        header: list[str] = []
        with contextlib.suppress(ValueError):  # quotes that are not valid under this separator
            _, header = next(_filled_lines(path, text, separator, False), (0, []))
        names = list(map(plain_name, header))
        if any(name in columns for name in names):
            break
    else:
        raise ValueError(
            f'{path} must begin with a header that names the columns, among them "{columns[0]}"'
            f", with commas, semicolons or tabs between them. It begins {text.strip()[:60]!r}; "
            "delete any title or other line above the header."
        )
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"{path}: the column {twice[0]!r:.60} appears twice.")
    _, header = next(_filled_lines(path, text, separator, "response" in names))
    is_spaced = any(cell.startswith(" ") for cell in header)  # then that is the file's style
    exact = "response" in names and not is_spaced
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    lines = list(_filled_lines(path, text, separator, exact))[1:]
    labels = [next(filter(None, map(str.strip, cells))) for _, cells in lines]  # first filled cells
    for place, ((line, cells), label) in enumerate(zip(lines, labels, strict=True), 1):
        fields = dict(zip(names, cells, strict=False))
        row = Row(Place(path, line), fields, decimal_comma=separator == ";", is_csv=True)
        if len(cells) > len(names):
            raise ValueError(
                f"{row.place} has {len(cells)} cells under {len(names)} columns; "
                f"put quotes around text that holds {separator!r}."
            )
        # "Average" may be a level of difficulty or an answer, but then it is not a lone last label.
        is_lone_last = len(lines) - place < 3 and labels.count(label) == 1
        asks = any(row.has(name) and row.text(name) != label for name in ("question", "prompt"))
        if _TOTAL.fullmatch(label) and is_lone_last and not asks:
            row.refuse(f"a {label!r} row sums up the others; delete it, or use JSON Lines")
        yield row


def _filled_lines(
    path: Path, text: str, separator: str, exact: bool
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=not exact, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip(_SEPARATORS + " \n"):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line} is not valid CSV ({error}). Put a cell that holds quotes within "
            "quotes, and double those inside it."
        ) from None
