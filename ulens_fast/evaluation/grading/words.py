"""One spelling for words, numbers and dates, so that texts can be compared."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth "
    "fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
)
_VALUES = {word: n for n, word in enumerate(_SMALL.split())}
_VALUES |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_RANKS = {word: n for n, word in enumerate(_ORDINALS.split(), 1)}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12}


def _any_of(words: str) -> str:
    return rf"(?:{'|'.join(words.split())})\b"


_DIGIT, _TEN = _any_of(" ".join(_SMALL.split()[1:10])), _any_of(_TENS)
_BELOW_100 = rf"(?:{_TEN}(?:[ -]{_DIGIT})?|{_any_of(_SMALL)})"
_SCALE = _any_of(" ".join(_SCALES))
_SPELLED = re.compile(
    rf"(?<![\w.])(?:(?P<year>(?:eighteen|nineteen|twenty) (?={_TEN}){_BELOW_100})"
    rf"|(?:{_TEN}[ -])?{_any_of(_ORDINALS)}"
    rf"|(?:(?:{_BELOW_100}|\d{{1,3}}(?:\.\d{{1,9}})?|a)[ -])?{_SCALE}"
    rf"(?: {_SCALE}|(?: and)? {_BELOW_100}(?: {_SCALE})?){{0,8}}"
    rf"|{_BELOW_100}(?: point(?: (?:zero\b|{_DIGIT})){{1,9}})?)",
    re.IGNORECASE | re.ASCII,
)
_PARTS = {"half": 2, "halve": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "tenth": 10}
_FRACTION = re.compile(rf"\b({_DIGIT})[ -]({'|'.join(_PARTS)})s?\b", re.IGNORECASE | re.ASCII)

_MONTHS = "January February March April May June July August September October November December"
MONTH = rf"\b(?:{'|'.join(f'{name[:3]}(?:{name[3:]})?' for name in _MONTHS.split())})\b"
_DAY = r"\b(?P<day>\d\d?)(?:st|nd|rd|th)?\b"
_DATES = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"{_DAY} (?:of )?(?P<month>{MONTH})(?:,? (?P<year>\d{{4}})\b)?",
        rf"(?P<month>{MONTH})\.? (?:the )?{_DAY}(?:,? (?P<year>\d{{4}})\b)?",
        r"\b(?P<year>\d{4})[-/](?P<month>0?[1-9]|1[0-2])[-/](?P<day>\d\d?)\b",
        # Only a day above 12 shows which of the two comes first.
        r"\b(?P<day>1[3-9]|[23]\d)[-/.](?P<month>0?[1-9]|1[0-2])[-/.](?P<year>\d{4})\b",
        r"\b(?P<month>0?[1-9]|1[0-2])[-/.](?P<day>1[3-9]|[23]\d)[-/.](?P<year>\d{4})\b",
    )
]

_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"  # Chinese and Japanese
_MARKS = ".,;:?!~+#-"
_LETTER = rf"[^\s\d{_UNSPACED}{_MARKS}]"
_WORD = re.compile(
    r"(?:(?<![\w.])-)?\d+(?:\.\d+)*(?:(?:st|nd|rd|th|s)\b)?"  # a number, with sign and decimals
    rf"|[{_UNSPACED}]"
    rf"|{_LETTER}(?:{_LETTER}|\d)*(?:(?:\++|#|-)(?!\w))?"  # "CO2", "C++", "O-"
    r"|[.,;:?!~]"
)


def words(text: str) -> str:
    """The words and punctuation of `text`, with spaces between. "3-1" becomes "3 ~ 1"."""
    text = re.sub(r"(?<=\d)(?=[\u00bc-\u00be])", " ", text)  # or 3 and a half would become 31/2
    text = unicodedata.normalize("NFKD", text).replace("\u00df", "ss").replace("~", " ")
    text = re.sub(r"[\u2010-\u2013\u2212]|--", "-", text).replace("\u2044", "/")
    text = re.sub(r"[\u0300-\u036f'\u2019]", "", text)  # accents and apostrophes
    text = re.sub(r"\\(?:text\w*|math\w+|boxed|ce)\b|\}?_\{?(?=\d)|(?<=\d)\}(?=[A-Z])", "", text)
    text = re.sub(r"(?<=[A-Za-z\d])\(([A-Z]\w{0,9})\)(?=\d)", r"\1", text)  # "Ca(OH)2" is one word
    text = re.sub(r"(?<![\w.])(\d+\.\d*[1-9])0+\b(?!\.\d)", r"\1", text.replace("-$", "-"))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\d)\.0+\b(?!\.\d)", "", text)
    text = re.sub(r"(?<=\b[A-Za-z])\.(?: (?=[A-Za-z]\.)|(?=[A-Za-z]\b))", "", text)  # initials
    text = re.sub(r"(?i)\b(non|counter|anti|semi|sub)-(?=[a-z])", r"\1", text)
    text = re.sub(r"\b([A-Z]{1,2})-(?=\d)", r"\1", text)  # "F-16" holds neither "F" nor "16"
    text = re.sub(r"(?<![\w.])\.(?=\d)", "0.", digits(text))
    for date in _DATES:
        text = date.sub(_date, text)
    text = re.sub(r"\b(\d\d)(\d\d)-(\d\d)\b(?!-)", _years, text)
    text = re.sub(r"(?<=\d)(?: ?- ?|[/:])(?=\d)", " ~ ", text)
    text = text.replace("&", " and ").replace("\n", " . ")
    text = re.sub(r"(?<=\w)/(?=\w)", " , or ", text)
    symbols = {c for c in set(text) if unicodedata.category(c)[0] in "PS" and c not in _MARKS}
    return " ".join(_WORD.findall(text.translate(dict.fromkeys(map(ord, symbols), " "))))


def bare(said: str) -> str:
    """The result of `words`, in lower case and without punctuation."""
    return " ".join(word for word in said.casefold().split() if word not in ".,;:?!")


def digits(text: str) -> str:
    """`text` with its English number words as digits."""
    text = _FRACTION.sub(lambda m: f"{_VALUES[m[1].lower()]}/{_PARTS[m[2].lower()]}", text)
    text = _SPELLED.sub(_number, text)
    text = re.sub(r"(?<=\d) and a half\b", ".5", text)
    return re.sub(r"(?i)(?<!\d )\b(?:minus|negative) (?=\d)", "-", text)


def _number(match: re.Match[str]) -> str:
    whole, _, decimals = match[0].lower().replace("-", " ").partition(" point ")
    parts = [part for part in whole.split() if part not in ("a", "and")]
    if match["year"]:
        parts.insert(1, "hundred")
    total = group = Decimal(0)
    for part in parts:
        if part not in _SCALES:
            group += Decimal(_VALUES.get(part, _RANKS.get(part, part)))
        elif _SCALES[part] < 1000:
            group = (group or Decimal(1)) * _SCALES[part]
        else:
            total, group = total + (group or 1) * _SCALES[part], Decimal(0)
    number = f"{(total + group).normalize():f}"
    if parts[-1] in _RANKS:
        return number + {"first": "st", "second": "nd", "third": "rd"}.get(parts[-1], "th")
    if decimals:
        number += "." + "".join(str(_VALUES[word]) for word in decimals.split())
    return number


def _date(match: re.Match[str]) -> str:
    names, month = _MONTHS.split(), match["month"].title()
    name = names[int(month) - 1] if month.isdigit() else next(n for n in names if month in n)
    return f"{int(match['day'])} {name} {match['year'] or ''}".strip()


def _years(match: re.Match[str]) -> str:
    century, start, end = match.groups()
    return f"{century}{start}-{century}{end}" if end > start else match[0]
