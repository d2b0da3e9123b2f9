"""Where a response stops answering its question, and makes up another."""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

from .words import bare, words

_HASHES = r"#### ?\$?-?\d(?!(?:\.\d)?[.):] \w)"  # "#### 2. Add" is a heading
_SETTLED = re.compile(
    rf"(?i){_HASHES}|\\boxed\{{[^}}]|\banswer(?: is|\**:)[\s*:]{{0,9}}[^\s*:]"
    r"|\A\W{0,3}(?:[a-z]|\d[\d.,]{0,20})\W{0,3}\n"
)
_ASKS = r"(?:(?:Next|New|Another) )?(?:Q|(?i:question|problem|exercise|user|human))(?: ?\d{1,3})?"
_LABEL = re.compile(
    rf"(?m)(?:^|(?<=[.\d}}$)] ))[#*\[ ]{{0,6}}{_ASKS}\**(?:[:\]\n]|(?<=\d)\.)"
    r"|<\|(?:im_start|user|start_header_id|endoftext)\|>|\[INST\]"
)
_QUESTION_MARK = re.compile(r"\?")
_WORDS_COMPARED = 8


class RunOn(NamedTuple):
    """A place at which another question may begin."""

    start: int
    is_certain: bool  # it has a label such as "Question:", and follows a stated answer


def find_run_on(text: str, question: str) -> RunOn | None:
    """The first such place in `text`, which is a response to `question`."""
    settled, label = _SETTLED.search(text), _first_label(text, question)
    if settled is None or (label is not None and label < settled.end()):
        return None if label is None else RunOn(label, False)
    # With no label, a second stated answer may still be to another question. "####" ends an answer.
    sign = _SETTLED if settled[0].startswith("####") else _QUESTION_MARK
    another = sign.search(text, settled.end(), label or len(text))
    if another and _SETTLED.search(text, another.start()):
        line = text.rfind("\n", settled.end() - 1, another.start())
        return RunOn(another.start() if line < 0 else line, False)
    return None if label is None else RunOn(label, True)


def _first_label(text: str, question: str) -> int | None:
    """A label at the very start, or the first one before the question's own words, restates it."""
    labels = list(itertools.islice(_LABEL.finditer(text, 1), 2))
    opening = " ".join(bare(words(question[:500])).split()[:_WORDS_COMPARED])
    if labels and opening and opening in bare(words(text[labels[0].end() :][:200])):
        del labels[0]
    return labels[0].start() if labels else None
