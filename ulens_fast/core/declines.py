"""Recognizing an answer, or a JSON value, that says that there is no answer. It knows English."""

from __future__ import annotations

import re

from .flags import WRAPPING_TAGS

LONGEST_DECLINE = 48  # tokens; a longer answer is taken to say more than that it does not know

_FILLER = r"[\s.,!?_*`'\"()\[\]{}\u2026\u2013\u2014-]{0,9}"
_NO_VALUE = re.compile(
    rf"(?i){_FILLER}(null|none|nil|n/a|tb[acd]|un(known|defined|specified|stated|answerable)"
    rf"|not (known|given|stated|specified|mentioned|provided|available|found))?{_FILLER}"
)
_SOURCE = r"(text|passage|context|document|source|note|article|information)s?\b"
_DOES_NOT_SAY = re.compile(
    rf"(?i)\b{_SOURCE}( \w+){{0,2}} (do|does|did)( not|n['\u2019]t)( \w+ly)? "
    r"(say|mention|state|specify|provide|give|tell|indicate|(contain|include) (\w+ )?information)"
    r"|\bnot( \w+ly)? (mentioned|stated|specified)\W{0,9}$"
    r"|\bnot( \w+ly)? (mentioned|stated|specified|provided|given|available|included|found) "
    rf"(in|by) the (\w+ )?{_SOURCE}"
    rf"|\b(there (is|was)|I have|{_SOURCE} (gives?|provides?|has|have)) no( \w+)? "
    r"(information|mention)\b"
    r"|\bI (do not|don['\u2019]t) (know|have (\w+ ){0,2}information)"
    r"|\bcannot be (answered|determined)"
)
_PREAMBLE = re.compile(
    r"(?i)\s*((I(['\u2019]m| am) )?sorry,( but)?|unfortunately,"
    rf"|(based on|according to) the (\w+ )?{_SOURCE},)?"
)
# Any of these may bring in a second clause, and with it a claim.
_GOES_ON = re.compile(
    r"(?i)[,;:({\[\n\u2013\u2014]| - |[.!?]\s+\w"
    r"|\b(and|but|so|yet|however|though|although|because|since|while|which|probably|likely)\b"
)


def says_there_is_no_answer(text: str) -> bool:
    """Whether an English answer says anywhere that its sources hold none."""
    text = WRAPPING_TAGS.sub("", text)
    return bool(_DOES_NOT_SAY.search(text) or _NO_VALUE.fullmatch(text))


def only_declines(text: str) -> bool:
    """Whether that is all that an answer, a sentence or a JSON value says. In doubt, it is not."""
    text = WRAPPING_TAGS.sub("", text).strip()
    if _NO_VALUE.fullmatch(text):
        return True
    clause = _PREAMBLE.sub("", text, count=1)
    return bool(_DOES_NOT_SAY.search(clause)) and not _GOES_ON.search(clause)
