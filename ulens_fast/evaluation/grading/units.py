"""Whether a response gives the right number in another unit than the answer's."""

from __future__ import annotations

import re

from .words import digits

_NAMES = {
    "m": "metre meter",
    "km": "kilometre kilometer",
    "cm": "centimetre centimeter",
    "mm": "millimetre millimeter",
    "g": "gram",
    "kg": "kilogram kilo",
    "mg": "milligram",
    "L": "l litre liter",
    "mL": "ml millilitre milliliter",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "in": "inch inche",
    "ft": "foot feet",
    "mi": "mile",
    "lb": "pound",
    "oz": "ounce",
    "\u00b0": "degree deg",
}
_SYMBOLS = {name: symbol for symbol, names in _NAMES.items() for name in (symbol, *names.split())}
_MARKUP = re.compile(r"\\(?:text\w{0,2}|mathrm|mbox|boxed|[,;! )\]])|[{}$*~]")
_NUMBER = r"(?<![\d.,])(\d[\d.,]{0,30}(?<![.,]))"
_UNIT = r"(?:[^\W\d_]|\u00b0)(?:[\w/\u00b0]|\^-?){0,20}"
_QUANTITY = re.compile(rf"{_NUMBER}(?:[ -]{{0,3}}({_UNIT}))?")
_KEY = re.compile(rf"(?:[\W\d]|\\[a-z]{{2,6}}){{0,40}}?{_NUMBER} {{0,3}}({_UNIT})")
_ENDINGS = ("st", "nd", "rd", "th")
_CURRENCY = re.compile(r"[$\u00a3\u20ac\u00a5\u20b9](?= ?\d)")
_SMALL_CHANGE = re.compile(r"\d (?:cents?|pence)\W*$")


def has_other_unit(text: str, key: str) -> bool:
    """False if either gives no unit. Units are never converted."""
    wanted, given = (set(_CURRENCY.findall(one)) for one in (key, text))
    if wanted and given and wanted.isdisjoint(given) and not key.endswith("$"):
        return True
    if wanted and not given and _SMALL_CHANGE.search(text):
        return True
    quantity = _KEY.fullmatch(_plain(key))
    # "12 Monkeys", "20 July" and "3rd" are no quantities.
    if not quantity or quantity[2] in _ENDINGS or re.match("[A-Z][a-z]{2}", quantity[2]):
        return False
    number, unit = _value(quantity[1]), _symbol(quantity[2])
    found = _QUANTITY.findall(_plain(text))
    units = [other for value, other in found if _value(value) == number]
    if not units and unit in _NAMES:  # the number is written in another way
        units = [other for _, other in found]
    stated = [other for other in units if other]
    return bool(stated) and _symbol(stated[-1]) != unit


def _plain(text: str) -> str:
    text = re.sub(
        r"\^\{?\\circ\}? ?", "\u00b0", text.replace("\u00b2", "^2").replace("\u00b3", "^3")
    )
    text = re.sub(r"\bsquare (\w+)", r"\1^2", _MARKUP.sub("", text)).replace(" per ", "/")
    return digits(re.sub(r"\bsecond\b", "s", text)).strip(" .")  # or it would be read as 2nd


def _value(number: str) -> str:
    number = number.replace(",", "")
    return number.rstrip("0").rstrip(".") if "." in number else number


def _symbol(unit: str) -> str:
    """Letter case tells mW from MW, and nothing in a word."""
    if len(parts := re.split(r"([/^])", unit)) > 1 and len(unit) > 1:
        return "".join(map(_symbol, parts))
    if len(unit) > 3:
        unit = unit.lower()
    if len(unit) > 2:
        unit = unit.removesuffix("s")
    return _SYMBOLS.get(unit, unit)
