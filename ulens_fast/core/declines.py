"""Recognizing an answer, or a JSON value, that says that there is no answer. It knows English."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from .flags import WRAPPING_TAGS
from .token_texts import decode

LONGEST_DECLINE = 160  # tokens; a longer answer is taken to say more than that it does not know
_OPENING = 32  # tokens, within which a decline shows

_FILLER = r"[\s.,!?_*`'\"()\[\]{}\u2026\u2013\u2014-]{0,9}"
_UNKNOWN = (
    r"n/a|un(known|specified|stated|answerable)"
    r"|not (known|given|stated|specified|mentioned|provided|available|found)"
)
_NO_ANSWER = re.compile(rf"(?i){_FILLER}({_UNKNOWN}){_FILLER}")
# As an answer, "None" may be a claim. As a value it is not, and nor is an empty one.
_NO_VALUE = re.compile(rf"(?i){_FILLER}({_UNKNOWN}|null|none|nil|undefined|tb[acd])?{_FILLER}")
_SOURCE = r"(text|passage|context|document|source|note|article|information)s?\b"
_DOES_NOT_TELL = (
    r"(do|does|did)( not|n['\u2019]t)( \w+ly)? (say|mention|state|specify|provide|give|tell|name"
    r"|indicate|identify|(contain|include) (\w+ )?information)"
)
_DOES_NOT_SAY = re.compile(
    rf"(?i)\b{_SOURCE}( \w+){{0,2}} {_DOES_NOT_TELL}"
    r"|\bnot( \w+ly)? (mentioned|stated|specified)\W{0,9}$"
    r"|\bnot( \w+ly)? (mentioned|stated|specified|provided|given|available|included|found) "
    rf"(in|by) the (\w+ )?{_SOURCE}"
    rf"|\b(there (is|was)|I have|{_SOURCE} (gives?|provides?|has|have)) no( \w+)? "
    r"(information|mention)(\W*$| (about|on|in|of|regarding|as|to|that|provided|given|available)\b)"
    r"|\bI (do not|don['\u2019]t) (know|have (\w+ ){0,2}information)"
    r"|\b(I|we) cannot (answer|determine)|\bcannot be (answered|determined)"
)
_PREAMBLE = re.compile(
    r"(?i)((I(['\u2019]m| am) )?sorry,( but)? |(unfortunately|however|instead|thus|therefore),? )?"
    rf"((based on|according to) the (\w+ )?{_SOURCE}, )?"
)
# A sentence that says what else the sources do not tell, or names their topic and no fact.
_ABOUT_THE_SOURCES = re.compile(
    rf"(?i)(it|they|the (\w+ )?{_SOURCE}( provided| given)?) ({_DOES_NOT_TELL}|(\w+ly |does )?"
    r"((focus|discuss)(es)?|(cover|talk)s?)\b(?!.*(\bthat\b|\d)))"
)
_GUESS = re.compile(
    r"(?i)[;:(\u2013\u2014]| - |, (and|as|it|since|which|while)\b"
    r"|\b(but|so|yet|though|although|however|because|probably|likely)\b"
)
_SECOND_CLAUSE = re.compile(r"(?i)[,{\[]|\b(and|since|while|which)\b")
_SENTENCE_END = re.compile(r"""(?<=[.!?])["']?\s+|\n\s*""")


def says_there_is_no_answer(text: str) -> bool:
    """Whether an English answer says anywhere that its sources hold none."""
    text = WRAPPING_TAGS.sub("", text)
    return bool(_DOES_NOT_SAY.search(text) or _NO_VALUE.fullmatch(text))


def gives_no_value(text: str) -> bool:
    """Whether a JSON value is `null`, or stands for it."""
    return bool(_NO_VALUE.fullmatch(WRAPPING_TAGS.sub("", text).strip())) or only_declines(text)


def only_declines(text: str) -> bool:
    """Whether an answer or a sentence declines, and claims nothing. In doubt, it does not."""
    text = WRAPPING_TAGS.sub("", text).strip()
    if _NO_ANSWER.fullmatch(text):
        return True
    first, *rest = (_PREAMBLE.sub("", sentence, count=1) for sentence in _SENTENCE_END.split(text))
    return bool(_DOES_NOT_SAY.search(first)) and all(map(_claims_nothing, (first, *rest)))


def answer_only_declines(tokenizer: Any, token_ids: Sequence[int], before: str) -> bool:
    """As `only_declines`, for the text of these tokens and what stands `before` it."""
    if tokenizer is None or len(token_ids) > LONGEST_DECLINE:
        return False
    opening = before + decode(tokenizer, token_ids[:_OPENING], special=False)
    if not says_there_is_no_answer(opening):  # which spares most answers the rest
        return False
    return only_declines(before + decode(tokenizer, token_ids, special=False))


def _claims_nothing(sentence: str) -> bool:
    if _GUESS.search(sentence):
        return False
    is_plain_decline = _DOES_NOT_SAY.search(sentence) and not _SECOND_CLAUSE.search(sentence)
    return bool(is_plain_decline or _ABOUT_THE_SOURCES.match(sentence))
