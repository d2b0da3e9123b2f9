"""Recognising an answer whose content repeats.

A model is nearly certain of text that it copies, so a loop pulls mean entropy towards zero and
makes the worst answers look like the safest.

The ids alone clear most answers. One whose ids repeat is read as text, since keys, tags and
separators repeat in any list of records. Such a list says something new in each record. A loop does
not: its copies stand back to back, and differ at most by a counter. Only in sentences is a phrase
that keeps coming back enough. Without text, repeating ids are taken for a loop.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Copies of a passage, back to back. With a few different words, they are a loop anywhere.
_COPIES, _FEWEST_TOKENS, _FEWEST_WORDS = 4, 32, 3
_LONG = 256  # tokens, over which three copies are enough
_MANY_COPIES = 10  # of fewer words
# With a counter, the fewest copies of a sentence, of a record, and of a row of one or two words.
_COUNTED_SENTENCES, _COUNTED_RECORDS, _COUNTED_ROWS = 5, _MANY_COPIES, 16
_RUNAWAY = 512  # tokens, which few rules of dashes or rows of zeros reach
_LONGEST_TRIED = 256  # of the longer passages, only the likeliest length is tried

# A phrase, of tokens or of words, is stale once it has appeared twice.
_PHRASE, _FEWEST_STALE = 8, 12
# Between the numbers of a list there may be room for only a short one, which soon comes again.
_SHORT_PHRASE, _NEARBY = 3, 128
_HASH = np.full(_PHRASE, 0x5851F42D4C957F2D, dtype=np.int64).cumprod()
_PLACE_BITS = (1 << 24) - 1

_UNIT = re.compile(
    r"""
    ^[ \t#*]* \d{1,4} [.)] (?=\s)  # the number of a list's item, which is left out
    | (?P<whole> \d{1,18} (?!\.?\d) )
    | (?P<word>
        \d{1,18} (?:\.\d{1,18})?
        | N/A
        | [\u3040-\u9fff]{1,2}  # Chinese and Japanese have no spaces
        | [^\W\d_\u3040-\u9fff]+
    )
    | (?P<sign> \S )
    """,
    re.VERBOSE | re.MULTILINE,
)
_NAME = re.compile(r"[A-Za-z0-9]+(?:[_./:-][A-Za-z0-9]+)*")  # such as img_7.png or 2024-03-07
_FILLER = re.compile(r"[01](\.0+)?|null|none|nan|true|false|n/a", re.IGNORECASE)
# A line's end, a quote, a cell's border or a tag ends a field. An apostrophe does not.
_FIELD = re.compile(r"""(?:[^\n"|>']|\b')+""")
_UP_TO_LAST_STOP = re.compile(r".*(?:[.!?](?=[\s*]|$)(?! *\|)|[。।؟])")


class _Run(NamedTuple):
    """Copies of a passage of `period` items, from `start` up to `stop`."""

    start: int
    stop: int
    period: int


class _Units(NamedTuple):
    """A text's U words, numbers and signs. White space is left out."""

    values: Ids  # a whole number is itself, and each other text has a negative number of its own
    tokens: Ids  # [U + 1], the token in which each starts, and then T
    names: Ids  # the character at which each starts, or at which the name that holds it does
    is_word: Mask  # a word or a number
    is_content: Mask  # one that is no filler, such as 0 or null
    in_sentence: Mask


def is_looping(token_ids: Ids, thinking_steps: int, texts: Callable[[], list[str] | None]) -> bool:
    """Whether an answer's tokens [T], or those of its thinking alone, repeat their content."""
    steps = len(token_ids)
    stale = _stale(token_ids, _PHRASE)
    runs = _exact_runs(token_ids, stale)
    if any(_loops_whatever_it_holds(run, steps) for run in runs):
        return True
    ids_repeat = bool(runs) or _fills(stale, thinking_steps, 1 / 2)
    if not ids_repeat:
        short = _stale(token_ids, _SHORT_PHRASE, _NEARBY)
        if not _fills(short, thinking_steps, 2 / 5):
            return False
    pieces = texts()
    if pieces is None or len(pieces) != steps:
        return ids_repeat
    if any(_babbles(run, pieces) for run in runs):
        return True
    units = _units_of(pieces)
    return _sentences_repeat(units, thinking_steps) or _has_copies(units, thinking_steps)


def _loops_whatever_it_holds(run: _Run, steps: int) -> bool:
    """Even white space and signs are a loop if they run away, or are most of the answer."""
    length, at_an_end = run.stop - run.start, run.start == 0 or run.stop == steps
    return length >= _RUNAWAY or (at_an_end and length >= steps / 2)


def _babbles(run: _Run, pieces: list[str]) -> bool:
    """Whether a run is one endless word, or holds words and was never left."""
    passage = "".join(pieces[run.start : run.start + run.period])
    return passage.isalpha() or (run.stop == len(pieces) and any(map(str.isalnum, passage)))


def _exact_runs(ids: Ids, stale: Mask) -> list[_Run]:
    if np.count_nonzero(stale) < _FEWEST_STALE:
        return []
    # A run is stale from its third copy on, which bounds its period.
    longest = max(map(len, stale.tobytes().split(b"\0")))
    return [
        _Run(start, stop + period, period)
        for period in _periods(ids, longest // 2)
        for start, stop in _stretches(
            ids[period:] == ids[:-period], max(_COPIES * period, _FEWEST_TOKENS) - period
        )
    ]


def _has_copies(units: _Units, thinking_steps: int) -> bool:
    """Whether a passage stands back to back often enough, for what it holds."""
    values, steps = units.values, units.tokens[-1]
    for start, stop, period in _counting_runs(values):
        passage = slice(start, start + period)
        counts = values[passage] != values[start + period : start + 2 * period]
        names = units.names[passage]
        stays = units.is_content[passage] & ~np.isin(names, names[counts])
        words = len(set(values[passage][stays]))
        first = units.tokens[start]
        length, copies = units.tokens[stop] - first, (stop - start) // period
        part = thinking_steps if first < thinking_steps else steps - thinking_steps
        fills = length >= min(part / 2, _RUNAWAY)
        if counts.any():
            in_sentences = int(np.count_nonzero(stays & units.in_sentence[passage]))
            enough = fills and copies >= _fewest_counted_copies(words, in_sentences)
        elif words >= _FEWEST_WORDS:
            enough = length >= (_FEWEST_TOKENS if copies >= _COPIES else _LONG)
        else:  # a single value may be a stretch of equal labels among others
            enough = copies >= _MANY_COPIES and (words > 1 or fills)
        if words and enough:
            return True
    return False


def _fewest_counted_copies(words: int, in_sentences: int) -> int:
    """How many copies with a counter make a loop. `words` stay the same, some `in_sentences`."""
    if in_sentences > _FEWEST_WORDS:
        return _COUNTED_SENTENCES
    return _COUNTED_RECORDS if words >= _FEWEST_WORDS else _COUNTED_ROWS


def _counting_runs(values: Ids) -> Iterator[_Run]:
    """The runs of three or more copies that are equal but for counters.

    Counters are whole numbers, all of which move by the same amount from each copy to the next.
    """
    is_whole = values >= 0
    for period in _periods(values, len(values) // 3):
        step = values[period:] - values[:-period]
        allowed = (step == 0) | (is_whole[period:] & is_whole[:-period])
        steady = (step[period:] == step[:-period]) & allowed[period:]
        for start, stop in _stretches(steady, max(period, _PHRASE)):
            if len(set(np.abs(step[start : start + period])) - {0}) <= 1:
                yield _Run(start, stop + 2 * period, period)


def _sentences_repeat(units: _Units, thinking_steps: int) -> bool:
    """Whether stale phrases of words, within sentences, fill half of the answer or its thinking."""
    places = np.flatnonzero(units.is_word)
    unlike_any = units.values.min(initial=0) - 1 - places
    words = np.where(units.in_sentence[places], units.values[places], unlike_any)
    # A word stands for the tokens up to the next one.
    widths = np.diff(units.tokens[places], prepend=0, append=units.tokens[-1])
    stale = np.concatenate([[False], _stale(words, _PHRASE)])
    return _fills(np.repeat(stale, widths), thinking_steps, 1 / 2)


def _units_of(pieces: list[str]) -> _Units:
    text = "".join(pieces)
    found = [unit for unit in _UNIT.finditer(text) if unit.lastgroup]
    codes = {unit[0]: -1 - place for place, unit in enumerate(found)}
    values = [int(unit[0]) if unit["whole"] else codes[unit[0]] for unit in found]
    starts = np.array([unit.start() for unit in found], dtype=np.int64)
    ends_of_tokens = np.cumsum([len(piece) for piece in pieces])
    is_word = np.array([not unit["sign"] for unit in found], dtype=bool)
    is_filler = np.array([bool(_FILLER.fullmatch(unit[0])) for unit in found], dtype=bool)
    in_sentence = np.zeros(len(text), dtype=bool)
    for field in _FIELD.finditer(text):
        if sentences := _UP_TO_LAST_STOP.match(text, field.start(), field.end() + 1):
            in_sentence[sentences.start() : sentences.end()] = True
    name_starts = np.arange(len(text))
    for name in _NAME.finditer(text):
        name_starts[name.start() : name.end()] = name.start()
    return _Units(
        values=np.array(values, dtype=np.int64),
        tokens=np.append(np.searchsorted(ends_of_tokens, starts, side="right"), len(pieces)),
        names=name_starts[starts],
        is_word=is_word,
        is_content=is_word & ~is_filler,
        in_sentence=in_sentence[starts],
    )


def _fills(stale: Mask, thinking_steps: int, share: float) -> bool:
    """Whether stale tokens make up this share of the answer, or of its thinking."""
    parts = stale, stale[:thinking_steps]
    return any(np.count_nonzero(part) >= max(_FEWEST_STALE, len(part) * share) for part in parts)


def _periods(items: Ids, longest: int) -> list[int]:
    """The lengths of passage to try, up to `longest`."""
    periods = list(range(1, min(longest, _LONGEST_TRIED) + 1))
    if longest > _LONGEST_TRIED:
        first, third = _thrice(items, _PHRASE)
        gaps = (third - first) // 2
        gaps = gaps[(gaps > _LONGEST_TRIED) & (gaps <= longest)]
        if len(gaps):
            periods.append(int(np.bincount(gaps).argmax()))
    return periods


def _stretches(mask: Mask, shortest: int) -> list[list[int]]:
    """The [start, stop] of each stretch of True that is long enough."""
    if b"\1" * shortest not in mask.tobytes():  # much the quicker way to find none
        return []
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return list(edges[edges[:, 1] - edges[:, 0] >= shortest].tolist())


def _stale(items: Ids, length: int, within: int = _PLACE_BITS) -> Mask:
    """Which items belong to a phrase that has appeared twice, `within` so many items before it."""
    stale = np.zeros(len(items), dtype=bool)
    first, third = _thrice(items, length)
    if len(third):
        stale[third[third - first <= within, None] + np.arange(length)] = True
    return stale


def _thrice(items: Ids, length: int) -> tuple[Ids, Ids]:
    """Where the first and the third start, of each three successive appearances of a phrase."""
    if len(items) < length:
        return items[:0], items[:0]
    hashes = np.correlate(items, _HASH[:length])  # it wraps around, as a hash should
    # With its place in the low bits, a plain sort does the work of a far slower stable argsort.
    keys = np.sort((hashes & ~_PLACE_BITS) | np.arange(len(hashes)))
    same = np.flatnonzero((keys[2:] ^ keys[:-2]) & ~_PLACE_BITS == 0)
    return keys[same] & _PLACE_BITS, keys[same + 2] & _PLACE_BITS
