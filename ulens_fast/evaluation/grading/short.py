"""Grading a free-text response against an answer of a few words, or a number with its unit."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .words import (
    MONTH,
    NEGATIVE_QUESTION,
    Mention,
    Stance,
    after_retraction,
    bare,
    digits,
    mentions,
    spans,
    words,
)

_TRUTH = {"yes": True, "true": True, "no": False, "false": False}
# The "no" of "no doubt" is not a verdict: one opens a sentence, or ends a statement.
_VERDICT = re.compile(
    r"(?:^|[.?!:] |, (?=\w+(?: [.!]|$))"
    r"|\b(?:is|its|be|say|so|wait|actually|but|probably) (?:, )?)(not )?"
    r"(yes|no|true|false)(?= [.,;:!]|$| (?:it|its|he|she|they|there|the|i|because|since)\b)"
)
_BOTH_VERDICTS = re.compile(r"\b(yes|no|true|false) (?:, )?(?:or|and|maybe) (?:yes|no|true|false)")
_STATED = re.compile(r"(?i)\b(?:(?:the|my|final|correct) answer is(?! based)|answer\**:)|\\boxed\{")
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Za-z])(?<!\b(?:Mr|Ms|Dr|St|Mt|Ft|Jr|Sr|Lt|No|vs))(?<!\b(?:Mrs|Rev|Gen|Col|Sgt))"
    r"(?<!\b(?:Capt|Prof))(?<!^\d)[.!?][\"')*]{0,3}\s|[;\n]"
)
# What may come before the sentence that answers: a heading, a question or a stock opening.
_PREAMBLE = re.compile(
    r"(?i)(?:[\s*:]|#[^\n]{0,80}\n|[^.!?\n]{1,300}(?::\**\n|\?\s)"
    r"|(?:sure|certainly|absolutely|of course|hello|hi(?: there)?|ok(?:ay)?|yes|no"
    r"|(?:that's an? )?(?:good|great|easy) (?:question|one)|let(?: me|'s) \w+)[.!]\s){0,20}"
)
_CONCLUSION = re.compile(r"(?:^|[.!?\n] ?)(?=(?:So|Thus|Therefore|Hence)\b)")
_ASIDE = re.compile(
    r" , (?:which|who|whose|where|while|whereas|(?:al)?though|because|and it)\b[^,]*$"
    r"| (?:near|(?:far|km|miles?|kilomet\w+) from|(?:next|close) to)(?: the)?$"
    r"|(?<! the) (?:north|south)?(?:north|south|east|west) of(?: the)?$"
)
# Each is a name or a chemical symbol in one letter case, and an everyday word in another.
_EVERYDAY = re.compile(r"(?i)a|i|am|an|as|at|be|he|in|is|it|me|or|us|who")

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


def grade_short(text: str, answers: Sequence[str], question: str) -> bool | None:
    """Whether `text` asserts one of `answers`, or None if that is unclear."""
    said, keys = words(text), [words(answer) for answer in answers]
    if bare(keys[0]) in _TRUTH and answers[0] != "NO":  # which may be nitric oxide
        return _yes_or_no(said.lower(), _TRUTH[bare(keys[0])])
    whole = bare(said)
    for answer, key in zip(answers, keys, strict=True):
        if not bare(key):  # a symbol
            if answer in text.rstrip(".").split():
                return True
        elif bare(key) in (whole, f"the {whole}", f"a {whole}", f"an {whole}"):
            name = said.strip(" .")
            return None if _other_symbol(name, key) and name not in keys else True
    if answers[0] == "NO" and (verdict := _yes_or_no(said.lower(), False)) is not None:
        return verdict

    final = after_retraction(text)
    stated = _STATED.split(final)[-1]
    asked = words(question)
    stances = _stances(words(stated), keys, asked)
    if "asserted" in stances:
        # In "It is Lyon. Paris is larger", the later mention is only a remark.
        parts = {stated, _CONCLUSION.split(stated)[-1] if stated == final else stated}
        if not any(_opens_with_answer(part, keys, asked) for part in parts):
            return None
        return True if stances[-1] != "denied" and "hedged" not in stances else None
    if stances:
        return False if set(stances) == {"denied"} else None
    if stated != text and "asserted" in _stances(said, keys, asked):
        # The answer came up and was left behind. Only a brief, plain replacement shows it wrong.
        is_plain = re.fullmatch(r"(?i:its |it is |it was )?(?:[A-Z\d]\w* ){1,3}\.?", _ended(stated))
        return False if is_plain and not re.search(r"\b(?:Yes|Correct|Right)\b", stated) else None
    is_unclear_date = re.fullmatch(r"\d\d? ~ \d\d? ~ \d{4}", keys[0]) and re.search(MONTH, said)
    return None if is_unclear_date or not whole else False


def _opens_with_answer(text: str, keys: Sequence[str], asked: str) -> bool:
    """Whether the first sentence asserts the answer, with or without what leads up to it."""
    preamble = _PREAMBLE.match(text)
    end = _SENTENCE_END.search(text, preamble.end() if preamble else 0)
    limit = len(words(text[: end.start()])) if end else None
    return "asserted" in _stances(words(text), keys, asked, limit)


def _ended(text: str) -> str:
    return words(text).strip(" .!:") + " ."


def _yes_or_no(said: str, truth: bool) -> bool | None:
    verdicts = list(_VERDICT.finditer(said))
    if not verdicts or _BOTH_VERDICTS.search(said):
        return None
    values = [_TRUTH[verdict[2]] != bool(verdict[1]) for verdict in verdicts]
    if len(set(values)) > 1:
        between = said[verdicts[-2].end() : verdicts[-1].end()]
        if not re.search(r"\b(?:wait|actually|answer|correction)\b", between):
            return None
    return values[-1] == truth


def _stances(said: str, keys: Sequence[str], asked: str, limit: int | None = None) -> list[Stance]:
    """The stance of each mention, or of those that start before `limit`."""
    # A response often repeats the question, which shows nothing about an alias that stands there.
    usable = [keys[0], *(key for key in keys[1:] if not spans(asked, key))]
    places, doubtful = [], set()
    for key in usable:
        for start, end in spans(said, key):
            if not _is_everyday_word(said, start, end, key):
                places.append((start, end))
            if _other_symbol(said[start:end], key) and said[start:end] not in keys:
                doubtful.add((start, end))
    negative, in_question = bool(NEGATIVE_QUESTION.search(asked)), bool(spans(asked, keys[0]))
    stances: list[Stance] = []
    for mention in mentions(said, places):
        if limit is not None and mention.start >= limit:
            break
        name = said[mention.start : mention.end]
        is_unclear = (
            (mention.start, mention.end) in doubtful
            or _is_part_of_number(name, mention)
            or _is_part_of_name(said, mention)
            or (in_question and _repeats_question(name, mention, asked, keys[0]))
        )
        stance = mention.stance(negative)
        in_passing = stance == "asserted" and _ASIDE.search(mention.before)
        stances.append("unclear" if is_unclear or in_passing else stance)
    return stances


def _other_symbol(name: str, key: str) -> bool:
    """CO is carbon monoxide, and Co is cobalt."""
    return name != key and all(len(symbol) == 2 and symbol[0].isupper() for symbol in (name, key))


def _is_everyday_word(said: str, start: int, end: int, key: str) -> bool:
    name, before, after = said[start:end], said[max(start - 9, 0) : start], said[end : end + 9]
    if name == "1":  # "one of", "no one"
        return after.startswith(" of ") or bool(re.search(r"(?i)\b(?:no|the|this|which) $", before))
    if not _EVERYDAY.fullmatch(name) and key != "NO":
        return False
    if name.islower():
        return not key.islower()
    opens_sentence = name == "I" or (name.istitle() and before[-2:] in ("", ". "))
    return opens_sentence and bool(re.match(r" (?!is the )\w", after))


def _is_part_of_number(name: str, mention: Mention) -> bool:
    """As 3 is in the score 3-1, or in "from 3 to 5"."""
    if name[0].isdigit() and re.search(r" (?:~|\d+ to|between \d+ and)$", mention.before):
        return True
    joined = r"~|and \d" if mention.before.endswith(" between") else r"~|to \d"
    return name[-1].isdigit() and re.match(joined, mention.after) is not None


def _is_part_of_name(said: str, mention: Mention) -> bool:
    """As Virginia is in West Virginia, and F in F sharp."""
    qualified = re.search(r"\b(?:North|South|East|West|New) $", said[: mention.start][-7:])
    is_note = mention.end - mention.start == 1 and re.match(r"(?:sharp|flat)\b", mention.after)
    return bool(qualified or is_note)


def _repeats_question(name: str, mention: Mention, asked: str, key: str) -> bool:
    """Where the question holds the answer, it counts only as a sentence's subject or complement."""
    if not spans(name, key) or bare(name) not in bare(asked):
        return False  # an alias, or a longer name
    before, after = bare(mention.before).split()[-2:], bare(mention.after).split()[:2]
    copies = [[*before, bare(name)]] if len(before) == 2 else []
    if after:
        copies.append([bare(name), *after])
    if any(f" {' '.join(copy)} " in f" {bare(asked)} " for copy in copies):
        return True
    is_offered = re.search(
        r"(?:^| is| was| are| were| its| be| [,:])(?: the| an?)?$", mention.before
    )
    return not is_offered or mention.after.startswith("and ")


def has_other_unit(text: str, key: str) -> bool:
    """False if either gives no unit. Units are never converted."""
    wanted, given = set(_CURRENCY.findall(key)), set(_CURRENCY.findall(text))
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
