"""Finding an answer in a response, and whether it is asserted there, denied or left open."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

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
        pieces.append(piece + "s?" * (stem.isalpha() and len(stem) > 2))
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
