"""Finding an answer among the words of a response, and whether it is asserted there."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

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

Stance = Literal["asserted", "denied", "hedged", "unclear"]

_IT_IS = r"(?:it(?:'s| is| was| should be| must be)|the (?:\w+ )?answer)\b"
_RETRACTION = re.compile(
    r"\b(?:(?:wait|actually|hmm|oh)[ ,.!\u2014-]{1,4}no(?= ?[^\w\s]|\s?$|\n| it\b)|no[ ,]{1,2}wait"
    r"|i meant?(?! that)|correction(?=:)|scratch that|on second thoughts?|or rather|i was wrong"
    r"|my mistake|oops|i made an? (?:mistake|error)"
    r"|(?<!if )(?:that|this|which)(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))"
    r"(?= ?[^\w\s]|\n|$))\b"
    rf"|\b(?:wait|actually|sorry|(?<=[.?!,] )no)[ ,.!]{{1,4}}(?={_IT_IS})"
    r"|(?<=[.!] )(?:actually|wait|sorry|no), (?=\(?(?-i:[A-Z\d])\w*(?: \w+)?\)?[.!]?$)"
    r"|\bbut (?:it's|it is|it was) actually\b",
    re.IGNORECASE,
)
NEGATIVE_QUESTION = re.compile(r"(?i)\b(?:not|never|except|incorrect|false|wrong|cannot)\b|n't\b")

# The patterns below read the output of `words`, in lower case.
_ARTICLE = re.compile(r"(?i)^(?:the|an|a(?! (?:major|minor|flat|sharp)\b)) (?=.{4})")
_FILLER = (
    r"(?: (?:the|an?|be|been|in|on|at|by|to|from|called|named|it|its|is|was|that|think|believe"
    r"|answer|actually|really|maybe|perhaps|possibly|even|choose|pick|have|contain))*"
)
_DENIED_BEFORE = re.compile(
    r" (?:not|never|neither|nor|(?:is|was|are|were|do|does|did|ca|could|would)nt|cannot"
    r"|no longer|rather than|instead of|unlike|except|rules? out|eliminate|reject"
    rf"|(?:wrong|incorrect) (?:answer|option|choice)(?: :)?){_FILLER}(?: \w+(?: ,)? or{_FILLER})?$"
)
_IS = r"(?:is|was|are|were|would be|seems)(?: (?:also|clearly|definitely|certainly))?"
_IS_NOT = rf"(?:{_IS} not|(?:is|was|are|were)nt|can(?:no)?t be)"
_DENIED_AFTER = re.compile(
    rf"(?:(?:, )?(?:and|or) \w+ )?(?:, which |: )?"
    rf"(?:(?:{_IS} )?(?:(?:the|an?) )?(?:incorrect|wrong)\b"
    rf"|{_IS} (?:false|ruled out|a distractor)\b"
    rf"|can be (?:ruled out|eliminated)\b|\? no\b"
    rf"|{_IS_NOT} (?:the )?(?:correct|right|answer|best|true|it\b|[.,;]|$))"
)
_NEGATED_AFTER = re.compile(rf"(?:{_IS_NOT}|(?:does|did|do)(?: not|nt))\b(?! (?:only|just))")
_HEDGED_BEFORE = re.compile(rf" or(?: ,)?(?: (?:could|might|may))?{_FILLER}(?: ,)?$")
_HEDGED_AFTER = re.compile(
    r"(?:, (?!\w+ed\b)\w+ (?:\w+ )?){0,4}(?:[,.] )?or (?!so\b)"
    r"|(?:, )?but (?:it )?(?:could|might) (?:also )?be\b"
)
_MAYBE = re.compile(r"\b(?:maybe|perhaps|possibly|(?:could|might|may)(?: also)? be)\b")
_UNCLEAR_BEFORE = re.compile(
    r"(?<! none other)(?<! no other) than(?: the)?$|\b(?:whether|(?:sure|know|say) if)\b(?!.* but)"
    r"[^,]*$"
)
_HEARSAY = re.compile(
    r"\b(?:many|some|people|often|commonly|you might|one might)\b.{0,30}"
    r"\b(?:think|thought|believed?|say|said|assumed?|guess|mistaken)\b(?!.* but\b)"
)
_TEMPTING = re.compile(rf"{_IS} (?:an? )?(?:tempting|(?:common|popular) (?:guess|mis|answer))")
_ASKING = re.compile(r" (?:is|was|are|were|could|does|did|do|which|what|who|where|when|how)\b")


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


@dataclass(frozen=True)
class Mention:
    """One place where a response names an answer, with the words around it."""

    start: int
    end: int
    before: str  # the sentence up to here, in lower case, with a space before each word
    after: str  # what follows, in lower case

    def stance(self, negative_question: bool = False) -> Stance:
        """To "Which is not a planet?", "Pluto is not a planet" asserts Pluto."""
        rest = re.split(r"[.?!]", self.after)[0]
        if _DENIED_BEFORE.search(self.before):
            return "denied"
        if _DENIED_AFTER.match(self.after):
            return "unclear" if negative_question else "denied"
        if _HEDGED_BEFORE.search(self.before) or _HEDGED_AFTER.match(self.after):
            return "hedged"
        if len(_MAYBE.findall(f"{self.before} {self.after}")) > 1:
            return "hedged"
        is_unclear = (
            _UNCLEAR_BEFORE.search(self.before)
            or (_NEGATED_AFTER.match(self.after) and not negative_question)
            or (_HEARSAY.search(self.before) and re.search(r"\b(?:but|however)\b", self.after))
            or _TEMPTING.match(self.after)
            or (_ASKING.match(self.before) and self.after.startswith("?", len(rest)))
        )
        return "unclear" if is_unclear else "asserted"


def after_retraction(text: str) -> str:
    """What follows the last "Wait, no" or the like, which takes back all that came before."""
    ends = [match.end() for match in _RETRACTION.finditer(text)]
    return text[ends[-1] :].lstrip(" ,.:;!\n") if ends else text


def spans(said: str, key: str) -> list[tuple[int, int]]:
    """Where `key` stands in `said`, in the singular or with an s. Both come from `words`."""
    parts = [part for part in _ARTICLE.sub("", key).split() if part not in ".,;:?!"]
    if not parts:
        return []
    pieces = []
    for part in parts:
        stem = re.sub(r"(?i)(?<=[a-z]{4})s$", "", part)
        piece = re.sub(r"(?<=[^\W\d])(?=\d)", " ?", re.escape(stem))  # "B12" or "B 12"
        if part == "~":
            piece = "(?:~|to|and|until|till|through)"
        pieces.append(f"{piece}s?" if stem.isalpha() and len(stem) > 2 else piece)
    pattern = pieces[0]
    for previous, part, piece in zip(parts, parts[1:], pieces[1:], strict=False):
        may_touch = previous.isalpha() and part.isdigit()
        pattern += ("(?: [.,;:?!])* " if not may_touch else "(?: [.,;:])? ?") + piece
    return [match.span() for match in re.finditer(rf"(?i)(?<!\S){pattern}(?!\S)", said)]


def mentions(said: str, places: Iterable[tuple[int, int]]) -> list[Mention]:
    """`places` all name one answer, so "Mumbai, or Bombay" is one mention and not a hedge."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(places):
        if merged and re.fullmatch(r"(?: ,)?(?: or)?(?: the| an?)? ?", said[merged[-1][1] : start]):
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    found = []
    for start, end in merged:
        sentence = re.split(r"[.?!;]\s", f" {said[max(start - 100, 0) : start]}".lower())[-1]
        before = "".join(f" {word}" for word in sentence.split())
        found.append(Mention(start, end, before, said[end + 1 : end + 100].lower()))
    return found
