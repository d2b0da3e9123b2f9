"""Seeded answers that hold records, in each form that a model writes them.

Whether they repeat is known from the records, before they are written out.
"""

from __future__ import annotations

import csv
import io
import json
import random
from collections.abc import Callable, Iterator
from xml.etree import ElementTree

import yaml

Value = str | int | float | bool | None
Record = dict[str, Value]

NAMES = [
    "Ghent Porto Lyon Graz Turku Brno Leeds Split Malmö Bari Cork Basel Gdańsk Bergen Riga Delft",
    "Москва Казань Омск Тверь Самара Пермь Томск Сочи Курск Псков Уфа Тула",
    "北京 上海 广州 深圳 成都 杭州 武汉 西安 南京 重庆 苏州 天津",
    "दिल्ली मुंबई पुणे जयपुर पटना भोपाल आगरा सूरत इंदौर नागपुर",
]
GOODS = "bolt,hex nut,washer,hinge,oak plank,wall plug,glue,brass hook,saw blade,drill bit"
CHECKS = "identity,postal_address,payment_method,tax_number,bank_account,phone_number"
SIZES = (5, 7, 8, 12, 20, 50, 120)


def _entity(draw: random.Random, name: str, _place: int) -> Record:
    return {"text": name, "type": draw.choice(["LOCATION"] * 9 + ["ORGANIZATION"])}


def _invoice_line(draw: random.Random, _name: str, place: int) -> Record:
    goods, price = draw.choice(GOODS.split(",")), draw.randint(50, 9999) / 100
    line: Record = {"line": place, "description": goods, "quantity": draw.randint(1, 4)}
    return line | {"unit_price": price, "currency": "EUR", "tax_rate": 0.21, "discount": None}


def _long_keys(draw: random.Random, name: str, _place: int) -> Record:
    checks = {f"customer_has_verified_their_{c}": draw.random() < 0.9 for c in CHECKS.split(",")}
    return {"name_of_the_branch_office": name, **checks, "number_of_open_complaints": 0}


def _reading(draw: random.Random, _name: str, place: int) -> Record:
    degrees = round(draw.gauss(20, 2), 1)
    return {"sensor": "boiler room", "hour": place, "degrees": degrees, "faults": 0, "note": None}


def _label(draw: random.Random, _name: str, place: int) -> Record:
    return {"id": place, "sentiment": draw.choice(["positive", "positive", "negative", "neutral"])}


def _query(_draw: random.Random, name: str, _place: int) -> Record:
    return {"city": name, "unit": "celsius", "days": 3, "include_hourly_forecast": False}


SCHEMAS = _entity, _invoice_line, _long_keys, _reading, _label, _query


def _json(records: list[Record], draw: random.Random) -> str:
    if draw.random() < 0.2:
        return "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    return json.dumps(records, indent=draw.choice([None, 2, 4]), ensure_ascii=False)


def _yaml(records: list[Record], draw: random.Random) -> str:
    flow = draw.choice([False, False, None])
    return yaml.safe_dump(records, allow_unicode=True, sort_keys=False, default_flow_style=flow)


def _csv(records: list[Record], draw: random.Random) -> str:
    file = io.StringIO()
    table = csv.DictWriter(file, list(records[0]), delimiter=draw.choice(",,;\t"))
    table.writeheader()
    table.writerows(records)
    return file.getvalue().replace("\r", "")


def _table(records: list[Record], draw: random.Random) -> str:
    """In Markdown, with box lines, or in HTML."""
    rows = [list(records[0]), *([str(value) for value in record.values()] for record in records)]
    style, width = draw.choice(["markdown", "markdown", "box", "html"]), draw.choice([3, 12, 30])
    if style == "html":
        return "\n".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    bar, dash = "|-" if style == "markdown" else "│─"
    rows.insert(1, [dash * width] * len(rows[0]))
    cells = (f" {bar} ".join(cell.ljust(width) for cell in row) for row in rows)
    return "\n".join(f"{bar} {line} {bar}" for line in cells)


def _arguments(record: Record) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in record.items())


def _code(records: list[Record], draw: random.Random) -> str:
    """Python's statements or tests, or SQL."""
    statement = draw.choice(
        [
            "session.add(Row({arguments}))",
            "def test_row_{place}(db):\n    row = db.put({arguments})\n    assert row.saved\n",
            "INSERT INTO records ({keys}) VALUES ({values});",
        ]
    )
    return "\n".join(
        statement.format(
            place=place,
            arguments=_arguments(record),
            keys=", ".join(record),
            values=", ".join(map(repr, record.values())),
        )
        for place, record in enumerate(records, 1)
    )


def _tool_calls(records: list[Record], draw: random.Random) -> str:
    """As JSON in tags, as XML, or in Python's syntax."""
    style, calls = draw.choice(["json", "xml", "python"]), []
    if style == "python":
        return f"[{', '.join(f'submit({_arguments(record)})' for record in records)}]"
    for record in records:
        call = ElementTree.Element("tool_call")
        if style == "json":
            body = json.dumps({"name": "submit", "arguments": record}, ensure_ascii=False)
            call.text = f"\n{body}\n"
        else:
            for key, value in record.items():
                ElementTree.SubElement(call, "parameter", name=key).text = str(value)
            ElementTree.indent(call)
        calls.append(ElementTree.tostring(call, encoding="unicode"))
    return "\n".join(calls)


FORMS: dict[str, Callable[[list[Record], random.Random], str]] = {
    "JSON": _json,
    "YAML": _yaml,
    "CSV": _csv,
    "tables": _table,
    "code": _code,
    "tool calls": _tool_calls,
}


def _records(draw: random.Random) -> list[Record]:
    """No two are equal, and most differ in more than their place."""
    schema, size, towns = draw.choice(SCHEMAS), draw.choice(SIZES), draw.choice(NAMES).split()
    if size > len(towns):
        towns = [f"{one}-{other}" for one in towns for other in towns]
    names = draw.sample(towns, min(size, len(towns)))
    return [schema(draw, name, place) for place, name in enumerate(names, 1)]


def answers(seed: str, each: int) -> Iterator[tuple[str, str, str]]:
    """Yields (form, kind, text): `each` of every form are "distinct".

    A sixth as many are one record twenty times as "copies", and as many with a "running id".
    """
    draw = random.Random(seed)
    for form, write in FORMS.items():
        for _ in range(each):
            yield form, "distinct", write(_records(draw), draw)
        for _ in range(each // 6):
            record = _records(draw)[0]
            yield form, "copies", write([dict(record) for _ in range(20)], draw)
            yield form, "running id", write([record | {"id": n} for n in range(1, 21)], draw)
