"""Finding the result that a response settles on, and grading it as mathematics.

math-verify runs in a process of its own. Its time limit is a signal, which works only on the main
thread and cancels the caller's own alarm, and it logs a response as it is, escape codes included.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import os
import re
import subprocess
import sys
import threading
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from ...extras import require_extra
from .words import MONTH, after_retraction, digits

SECONDS = 3.0  # for one comparison
_LONGEST = 2_000  # characters
_PLAIN = re.compile(r"-?(?:\d+|\d{1,3}(?:,\d{3})+)(?:\.\d{1,5})?")
# By its path, so that the process imports neither this package nor torch.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; import runpy; runpy.run_path(sys.argv[1])['serve']()"
)
_MOST_VALUES = 8  # that one conclusion may hold; each comparison can cost seconds
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_NUMBER = r"(?:\d+ \d+/\d+|\d{1,3}(?:[, ]\d{3}\b)+(?:\.\d+)?|\d*\.\d+|\d+)(?:[eE][-+]?\d+)?"
_TERM = rf"(?:{_NUMBER}|\\[a-zA-Z]+|(?<![A-Za-z])[a-z](?![A-Za-z])|\\?%|[(){{}}^_])+"
_OPERATOR = r" ?(?:[-+*/=<>]|\\(?:times|cdot|div)\b) ?| (?=\\(?:sqrt|pi|frac)\b)"
_VALUE = re.compile(
    r"\$\$([^$]{1,500})\$\$|\\\[(.{1,500}?)\\\]|\\\((.{1,500}?)\\\)"
    # Two prices with words between them are not a formula.
    r"|\$(?![^$\n]{0,200} [a-zA-Z]{3})([^$\n]{1,200})\$(?!\d)"
    # Digits that end a name, as in "CO2" or "F-16", are not a value.
    rf"|(?<![\w.])(?<![A-Za-z]-)(-?{_TERM}(?:(?:{_OPERATOR})-?{_TERM})*)",
    re.DOTALL,
)
_MARKUP = r"(?:[\s*$:]|\\[][()$]){0,9}"
_STATED = re.compile(rf"(?i)(?:\banswer(?: is| would be|\**:)|####)(?: about)?{_MARKUP}\Z")
_DENIED = re.compile(rf"(?i)(?:\bnot|n't|\bnever|instead of|rather than)(?: be| have)?{_MARKUP}\Z")
_REJECTED = re.compile(
    rf"{_MARKUP}(?:, which )?(?:is|was) (?:wrong|incorrect|not (?:the|right|corr))"
)
_BOUND = re.compile(rf"(?i)\b(?:(?:more|less|fewer|greater) than|if the answer is){_MARKUP}\Z")
_JOINED = re.compile(
    rf"(?i){_MARKUP}(?:(?:[a-z]+)?[ ,.(]{{0,3}}or(?: it(?: is|'s| (?:could|might) be))?"
    rf"|(?:[a-z]+)?,? ?and|,|to|,? ?(?:but )?(?:it )?(?:could|might) (?:also )?be|(?<=:))"
    rf"(?: ?(?:maybe|perhaps|possibly))?{_MARKUP}"
)
# math-verify would read the words of "Ann has 3 * 5 = 15 cookies" as variables.
_SUM_IN_PROSE = re.compile(r"\b[a-z]{3,} .*= ?(-?\d[\d.,]*(?: [a-z]{2,})+)\.?$")
_SCALED = re.compile(r"\b[\d.]{1,13} (?:dozen|hundred|thousand|[mb]illion|trillion)")
_SENTENCE_END = re.compile(r"[.!?](?=\s|$)|\n|;|, and (?=[a-z])")
_OPENING_ANSWER = re.compile(
    r"(?:[^.\n]{0,200}\b(?:is|was|in) )?[*$]{0,3}\d[\d.,]{0,20}\**\.\s[A-Z]"
)
_CHECK = re.compile(r"(?i)(?<=[.\n]) ?\**(?:check|verification|to (?:check|verify))\**[:,]")
_RANGE = re.compile(r"(\d[\d.,]*) ?- ?(\d[\d.,]*)")
_SUPERSCRIPT = re.compile(r"[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_SYMBOLS = {0x2212: "-", 0x2013: "-", 0xD7: r"\times ", 0xF7: "/", 0x3C0: r"\pi ", 0x2044: "/"}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Value:
    latex: str
    start: int
    end: int
    boxed: bool


def grade_math(text: str, answers: Sequence[str], question: str) -> bool | None:
    """Whether the result in `text` equals one of `answers`, or None if that is unclear."""
    keys = [_notation(digits(answer)) for answer in answers]
    text = after_retraction(_notation(text))
    if "boxed" not in text and not re.search(r"(?i)\banswer\b", text):
        text = _CHECK.split(text, 1)[0]  # a check ends on a number from the question
    if len(text) < 200 and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}|boxed|fbox|[\n#$]", text):
        whole = text.strip("*.! ")  # nothing but a formula
        return _judge([whole], keys) if re.search(r"\w", whole) else None
    # Scales such as "2 million" are always read. Other number words only if there are no digits
    # at the end, since "one" is mostly not a result.
    ending = _SENTENCE_END.split(text.rstrip(".!? "))[-1]
    if re.search(r"\d", text) and not re.match(r"(?i)(?:so|thus|therefore|the answer)\D*$", ending):
        text = _SCALED.sub(lambda match: digits(match[0]), text)
    else:
        text = digits(re.sub(r"(?i)\b(?:(?:no|the|this|which|each) one|one of|first)\b", "", text))
    text = re.sub(r"(?i)(?<=\n)\d\d?\. |\bstep \d+|\b\d{3}0'?s\b", "", text)  # steps, decades

    found = _values(text)
    values = [value for value in found if not _is_rejected(text, value)]
    if not values:
        denied = [value.latex for value in found[-1:] if _DENIED.search(_before(text, value))]
        return False if denied and _judge(denied, keys) else None
    if marked := _marked(text, values):
        return _judge([value.latex for value in marked], keys)

    last = _sentence(text, values, values[-1])
    right = _judge(_results(text, last, keys, question), keys)
    concludes = re.search(r"(?i)=|\b(?:so|thus|therefore|hence|total)\b", text)
    first = _sentence(text, values, values[0])
    if concludes or first == last:
        return right
    # The first sentence may be the answer: "A spider has 8 legs. An insect has 6." It casts doubt
    # on a right ending only if it reads as one: "It was 1965. In 1966 he died."
    if right and not _OPENING_ANSWER.match(text):
        return right
    return right if _judge(_results(text, first, keys, question), keys) is right else None


def boxed_result(solution: str) -> str:
    """What the last box holds, with any boxes that are listed beside it, or "" without one."""
    boxes = [value for value in _values(solution) if value.boxed] if _BOX.search(solution) else []
    listed = _with_neighbours(solution, boxes, boxes[-1]) if boxes else []
    return ", ".join(box.latex for box in listed)


def _notation(text: str) -> str:
    """`text` with symbols in LaTeX, and without the signs of money."""
    text = _SUPERSCRIPT.sub(lambda m: f"^{{{unicodedata.normalize('NFKD', m[0])}}}", text)
    text = re.sub(r"[\u00bc-\u00be]", lambda m: f" {unicodedata.normalize('NFKD', m[0])}", text)
    text = re.sub(r"(?<=\d) ?x ?(?=10\^)|(?<=\d) x (?=\d)", r" \\times ", text.translate(_SYMBOLS))
    text = re.sub(r"\u221a(\d+)", r"\\sqrt{\1}", text)
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})", ",", text)
    text = re.sub(r"(?<=\d) ?(?:per ?cent\b|%)", "%", text)
    # math-verify drops a trailing \text{...} as a unit, even where it changes the value.
    text = re.sub(r" ?\\text\{ ?((?:thousand|[mbtr]+illion)\b[^{}]{0,20})\}", r" \1", text)
    text = re.sub(r"\\\$|[\u00a3\u20ac]", "", text)
    if "$" in text and not re.search(r"[^\s(=*+/-]\$(?!\d)|\$ ?[^\d\s]", text):
        text = text.replace("$", "")
    return re.sub(r" {2,}", " ", text).strip()


def _values(text: str) -> list[_Value]:
    """Every box, formula and number, in order."""
    values, start = [], 0
    while box := _BOX.search(text, start):
        values += _unboxed(text, start, box.start())
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                break
        else:
            return []  # cut off in the middle of its result
        start = brace.end()
        if content := text[box.end() : brace.start()].strip():
            content = re.sub(r"^\\text\{([^{}]*)\}$", r"\1", content)
            if worked := _SUM_IN_PROSE.search(content[-200:]):
                content = worked[1]
            values.append(_Value(digits(content), box.start(), start, True))
    return values + _unboxed(text, start, len(text))


def _unboxed(text: str, start: int, end: int) -> list[_Value]:
    values = []
    for match in _VALUE.finditer(text, start, end):
        latex = "".join(match.groups("")).strip()
        if match[5] and latex.count("(") != latex.count(")"):
            latex = latex.strip("()")
        if not match[5] or re.search(r"\d|\\pi", latex):
            values.append(_Value(latex, match.start(), match.end(), False))
    return values


def _before(text: str, value: _Value) -> str:
    return text[max(value.start - 40, 0) : value.start]


def _is_rejected(text: str, value: _Value) -> bool:
    before = _before(text, value)
    is_bound = _BOUND.search(before) and not value.boxed
    return bool(is_bound or _DENIED.search(before) or _REJECTED.match(text, value.end))


def _marked(text: str, values: list[_Value]) -> list[_Value]:
    """The last box or stated answer, with whatever is offered beside it or casts doubt on it."""
    # In "\boxed{50} + 10 = 60" the box is only a term.
    boxes = [v for v in values if v.boxed and not re.match(r" ?[+=]", text[v.end : v.end + 2])]
    stated = [value for value in values if _STATED.search(_before(text, value))]
    if not boxes and not stated:
        return []
    anchor = (boxes or stated)[-1]
    chosen = _with_neighbours(text, values, anchor)
    if stated and stated[-1].start > chosen[-1].start:
        chosen.append(stated[-1])
    if re.search(
        r"(?i)\b(?:wait|actually|final result)\b", text[chosen[-1].end : values[-1].start]
    ):
        chosen.append(values[-1])
    return chosen


def _with_neighbours(text: str, values: list[_Value], anchor: _Value) -> list[_Value]:
    def joined(left: _Value, right: _Value) -> bool:
        gap = text[left.end : right.start]
        # In "With x = 3, \boxed{6}" and "is 6, 2 for each" a comma only ends a clause.
        opens_clause = "," in gap and re.match(r" (?!or\b|and\b)[a-z]", text[right.end :][:5])
        if re.search(rf"{MONTH} $", _before(text, left)) and gap == ", ":  # "July 20, 1969"
            return False
        if " or" not in gap and (left.boxed != right.boxed or (opens_clause and not right.boxed)):
            return False
        return _JOINED.fullmatch(gap) is not None

    first = last = values.index(anchor)
    while first > 0 and joined(values[first - 1], values[first]):
        first -= 1
    while last + 1 < len(values) and joined(values[last], values[last + 1]):
        last += 1
    return values[first : last + 1]


def _sentence(text: str, values: list[_Value], member: _Value) -> list[_Value]:
    """The values in the same sentence as `member`, up to any "because"."""
    start = max((m.end() for m in _SENTENCE_END.finditer(text, 0, member.start)), default=0)
    stop = _SENTENCE_END.search(text, member.end)
    end = stop.start() if stop else len(text)
    inside = [value for value in values if start < value.end and value.start < end]
    reason = re.compile(r"\b(?:because|since)\b").search(text, inside[0].end, end)
    return [value for value in inside if not reason or value.start < reason.start()]


def _results(text: str, values: list[_Value], keys: Sequence[str], question: str) -> list[str]:
    """The values of a sentence that may be its result."""
    given = {value.latex for value in _values(_notation(digits(question)))}
    is_year = re.compile(r"1\d{3}|20\d\d").fullmatch
    worked = [v for v in values if "=" in v.latex or re.search(r"= ?\$?$", _before(text, v))]
    narrowed = (
        worked[-1:],
        [v for v in values if is_year(v.latex) and is_year(keys[0]) and v.latex not in given],
        [v for v in values if re.search(rf"\b(?:is|was|be){_MARKUP}$", _before(text, v))],
        [v for v in values if v.latex not in given],
        values,
    )
    chosen = next(filter(None, narrowed))[: _MOST_VALUES + 1]
    return [near.latex for value in chosen for near in _with_neighbours(text, values, value)]


def _judge(results: Iterable[str], keys: Sequence[str]) -> bool | None:
    """True if all the results are right, False if none is, and None for a mix."""
    distinct = list(dict.fromkeys(results))
    if len(distinct) > 1 and equal(", ".join(distinct), keys):  # the answer is a list
        return True
    candidates: list[str] = []
    for result in distinct:
        # "10-12" may be a range or a score, so it is never right just for being -2.
        ends = _RANGE.fullmatch(result)
        candidates += [result, *ends.groups()] if ends else [result]
    if len(candidates) > _MOST_VALUES or re.search(r"\bor (?:more|less|fewer)\b", distinct[0]):
        return None
    verdict = equal(candidates[0], keys)
    if verdict is None or any(equal(other, keys) is not verdict for other in candidates[1:]):
        return None
    return verdict


def equal(result: str, keys: Sequence[str]) -> bool | None:
    """Whether `result` equals one of `keys`. None if that could not be worked out."""
    require_extra("eval", "math_verify")
    verdicts = set()
    for key in keys:
        for pair in _readings(_latex(key), _latex(result)):
            if verdict := _compare(*pair):
                return True
            verdicts.add(verdict)
    return None if None in verdicts else False


def _latex(text: str) -> str:
    text = text.replace("\n", " ").replace("\\%", "%").strip()
    if inner := re.fullmatch(r"\$+([^$]+)\$+", text):
        text = inner[1].strip()
    text = re.sub(r"^(-?[\d.,]+)(?: [a-z]{3,})(?: [a-z]{2,})*$", r"\1", text)  # "18 dollars"
    text = re.sub(r"(?<![\\a-zA-Z])pi\b", r"\\pi", text)
    if re.fullmatch(r"-?\d{1,3}(\s\d{3})+", text):
        return "".join(text.split())
    if mixed := re.fullmatch(r"(-?)(\d+) (\d+)/(\d+)", text):
        return r"{}({}+\frac{{{}}}{{{}}})".format(*mixed.groups())
    text = re.sub(r"\^(-?\d+)|\^\((-?\d+)\)", r"^{\1\2}", text)
    # math-verify would read the e of 1.6e-19 as Euler's number.
    return re.sub(r"(?<=\d)[eE]\+?(-?)0*(\d+)\b", r"\\times 10^{\1\2}", text)


def _readings(key: str, result: str) -> list[tuple[str, str]]:
    """12.5% may answer a question whose key is 12.5, or one whose key is 0.125."""
    pairs = [(key, result)]
    if key.endswith("%") != result.endswith("%"):
        pairs.insert(0, (key.removesuffix("%"), result.removesuffix("%")))
    return pairs


def _compare(key: str, result: str) -> bool | None:
    if key == result:
        return True
    if _PLAIN.fullmatch(key) and _PLAIN.fullmatch(result):
        return Decimal(key.replace(",", "")) == Decimal(result.replace(",", ""))
    return _verifier.ask(key, result) if len(result) <= _LONGEST else None


class _Verifier:
    """The process that runs math-verify. It starts on first use, and again after a time-out."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, key: str, result: str) -> bool | None:
        with self._lock:
            reply = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                assert self._process and self._process.stdin and self._process.stdout
                self._process.stdin.write(json.dumps([key, result, SECONDS]).encode() + b"\n")
                self._process.stdin.flush()
                reply = self._process.stdout.readline()
            finally:
                if not reply:  # after an interrupt too, or the next caller would get this reply
                    self.stop()
        if not reply:
            _log.warning("math-verify gave up on %.80a; it has no grade.", result)
        verdict: bool | None = json.loads(reply or "null")
        return verdict

    def _start(self) -> None:
        self.stop()
        script = Path(__file__).with_name("verifier.py")
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, str(script), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._process.stdout
        if (greeting := self._process.stdout.readline().strip()) != b"ready":
            cause = greeting.decode(errors="replace") or "its process ended"
            raise RuntimeError(
                f"math-verify did not start ({cause}); reinstall 'ulens_fast[eval]'."
            )

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:  # closes the pipes and waits
                process.kill()


_verifier = _Verifier()
atexit.register(_verifier.stop)
if hasattr(os, "register_at_fork"):  # two processes on one pipe would take each other's replies
    os.register_at_fork(after_in_child=_verifier.forget)
