"""Grading a response to a question with options."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence

from .words import NEGATIVE_QUESTION, Stance, after_retraction, mentions, spans, words

LETTERS = string.ascii_uppercase
_MOST_STATEMENTS = 50  # a response that loops can hold thousands

_WRAPPING = re.compile(r"(?:\\(?:text|textbf|mathrm|boxed)\{|[\s*_$\"'`(\[{]){0,20}")
_CLOSING = r"[*_$\"'`)\]}]{0,9}"
_STATED = re.compile(
    r"(?i)\b(?:answer(?: to (?:the|this|your) question)?"
    r"|(?:correct|right|best) (?:option|choice))\b[\s*\"]{0,9}"
    r"(?:is\b:?|(?:would|must|should|could) be\b|:)"
    r"(?: (?:either|both|probably|most likely|likely|clearly|definitely|therefore|actually))?"
    r"|\\boxed\{|\bI(?:'ll|'d| will| would)? (?:choose|pick|select|go with)\b"
    # A lone letter that ends the response.
    r"|(?:\n|\b(?:must be|should be|it's|it is|so|therefore|thus|hence),? )"
    r"(?=[(*]{0,3}(?-i:[A-Z])[).*]{0,4}\Z)"
)
_SUPPOSED = re.compile(r"(?i)(?:\b(?:if|whether|wrong|incorrect)|(?:not|n't) think)(?: the)? $")
_LETTER = re.compile(r"(?i:(?:option|choice) \(?)?([A-Z](?![\w'+-])|[a-z](?=\)|\W{0,9}$))")
_WORD_FOLLOWS = re.compile(r" (?!(?:because|since|is|as|or|and|but)\b)[^\W\d]")
_JOINED = re.compile(
    rf"{_CLOSING}[ ,.(]{{0,3}}(?:(?i:(or|/|(?:but it )?(?:could|might) also be))|and|&|,)"
    r"(?i: (?:maybe|perhaps|possibly|also))?"
)
_MARKED = re.compile(
    r"(?i:\b(?:option|choice) )\(?([A-Z])\b\)?|(?<!\w)\(([A-Z])\)|^\W{0,3}([A-Z])[.):](?=\s|$)"
    r"|(?<![\w-])([A-Z])(?=\** (?:is|(?:or|and) [A-Z]\b))|(?<=[Nn]ot )([A-Z])(?=[.,;]|$)",
    re.MULTILINE,
)
_PRAISED = re.compile(
    r"(?:is|would be|seems) (?:the )?(?:correct|right|best|answer|what we|1 we)\b|: correct\b"
)
_LISTED = re.compile(r"^\W{0,3}([A-Z])[.)]\s", re.MULTILINE)


def grade_choice(text: str, answer: str, choices: Sequence[str], question: str) -> bool | None:
    """Whether `text` settles on the letter `answer`, or None if it settles on nothing."""
    options = dict(zip(LETTERS, choices, strict=False))
    final = after_retraction(text)
    if final != text:
        final = re.sub(r"(?i)^it(?:'s| is| was| should be| must be)", "The answer is", final)
    negative = bool(NEGATIVE_QUESTION.search(question))

    chosen, end = _stated(final, options)
    # What follows a stated answer can only cast doubt on it. Without one, the rest has to decide.
    stances, praised = _survey(final[end:], options, negative)
    denied = {letter for letter, found in stances.items() if found[-1] == "denied"}
    if chosen:
        chosen |= praised
        if chosen & denied:
            return None
    else:
        chosen = praised or _opening(final, options, stances) - denied
    if not chosen:
        chosen = {
            letter
            for letter, found in stances.items()
            if letter not in denied and {"asserted", "hedged"} & set(found)
        }
        if not chosen:
            return False if answer in denied else None
        if len(chosen) > 1 and answer not in denied:  # a discussion, or a copy of the options
            return None
        if answer in chosen and "asserted" not in stances[answer]:
            return None
    if answer not in chosen:
        return False
    return True if len(chosen) == 1 else None


def _stated(text: str, options: dict[str, str]) -> tuple[set[str], int]:
    """The options in the last "The answer is ..." that names any, and where it ends."""
    for lead in reversed(list(_STATED.finditer(text))[-_MOST_STATEMENTS:]):
        if not _SUPPOSED.search(text[max(lead.start() - 20, 0) : lead.start()]):
            chosen, end = _run(text, lead.end(), options)
            if chosen:
                if re.search(r"\bor\W{1,4}$", text[max(lead.start() - 9, 0) : lead.start()]):
                    chosen |= _stated(text[max(lead.start() - 40, 0) : lead.start()], options)[0]
                return chosen, end
    return set(), 0


def _opening(text: str, options: dict[str, str], stances: dict[str, list[Stance]]) -> set[str]:
    """The option that the response opens with, unless it goes on to weigh others."""
    chosen, end = _run(text, 0, options)
    if not chosen or len(set(_LISTED.findall(text))) > 1:
        return set()
    if re.match(rf"{_CLOSING}(?:\.?(?:\n|$)|,? (?:because|since)\b)", text[end:]):
        return chosen
    marked = {"".join(groups) for groups in _MARKED.findall(text)} - chosen
    rivals = [letter for letter in marked if stances.get(letter, ["denied"])[-1] != "denied"]
    is_label = re.match(r"\W{0,9}(?i:option )?[A-Z][.):*\]]", text)
    is_clear = all(stances.get(letter, ["asserted"])[0] == "asserted" for letter in chosen)
    return chosen if is_label and is_clear and not rivals else set()


def _run(text: str, start: int, options: dict[str, str]) -> tuple[set[str], int]:
    """The options named from `start` on, as in "(A) or (B)", and where they end."""
    chosen, end = _named(text, start, options)
    for _ in options:
        if not chosen or not (joint := _JOINED.match(text, end)):
            break
        more, stop = _named(text, joint.end(), options)
        # In "(A), and (B) is wrong" the second letter begins a new clause.
        if not more or (not joint[1] and re.match(rf"{_CLOSING} (?!or|and)\w", text[stop:][:20])):
            break
        chosen, end = chosen | more, stop
    return chosen, end


def _named(text: str, start: int, options: dict[str, str]) -> tuple[set[str], int]:
    """The option named at `start`. A letter before the text of another option names both."""
    wrapping = _WRAPPING.match(text, start)
    inside = wrapping.end() if wrapping else start
    # The text comes first, since "B cells" and "E. coli" are not the letters B and E. A text may
    # open with a bracket of its own, as "(i) and (ii)" does.
    for place in range(start, inside + 1):
        if (by_text := _by_text(text, place, options))[0]:
            return by_text
    found = _LETTER.match(text, inside)
    if not found or (letter := found[1].upper()) not in options:
        return set(), start
    gap = re.match(rf"{_CLOSING}[.:]?(?: -(?! \d))? ", text[found.end() : found.end() + 20])
    also, end = _by_text(text, found.end() + gap.end(), options) if gap else (set(), 0)
    if letter in also:
        return {letter}, end
    may_be_word = letter in "AI" or any(o.startswith(f"{letter} ") for o in options.values())
    if may_be_word and len(found[0]) == 1 and _WORD_FOLLOWS.match(text, found.end()):
        return set(), start
    if also and re.match(r"[.*]{0,3}(?:\n|$)", text[end : end + 5]):
        return {letter} | also, end
    return {letter}, found.end()


def _is_letter(option: str) -> bool:
    """Such a text is no help, since a letter is read as a position."""
    return re.fullmatch(r"\W*[A-Za-z]?[).]*", option) is not None


def _by_text(text: str, start: int, options: dict[str, str]) -> tuple[set[str], int]:
    """The longest option whose own text stands at `start`."""
    found: list[tuple[int, bool, str]] = []
    for letter, option in options.items():
        name = " ".join(option.split()).rstrip(".")
        end = start + len(name)
        goes_on = re.match(r"[\w+-]|[.,/]\d| ?[x\u00d7*+=/] ?\d", text[end : end + 4])
        if text[start:end].lower() == name.lower() and not _is_letter(name) and not goes_on:
            found.append((end, text[start:end] == name, letter))
    best = max(found, default=(start, False, ""))
    return {letter for *rank, letter in found if tuple(rank) == best[:2]}, best[0]


def _survey(
    text: str, options: dict[str, str], negative: bool
) -> tuple[dict[str, list[Stance]], set[str]]:
    """The stances taken on each option that is mentioned, and the options called correct."""

    def label(match: re.Match[str]) -> str:
        if _by_text(text, match.start(), options)[1] > match.end():  # "E. coli"
            return match[0]
        return f" option{''.join(match.groups(''))} "

    said = words(_MARKED.sub(label, text))
    places = {
        letter: spans(said, f"option{letter}")
        + ([] if _is_letter(option) else spans(said, words(option)))
        for letter, option in options.items()
    }
    # "red" within "dark red" was not chosen.
    longest: dict[int, int] = {}
    for start, end in (place for found in places.values() for place in found):
        for position in range(start, end):
            longest[position] = max(longest.get(position, 0), end - start)
    stances: dict[str, list[Stance]] = {}
    praised = set()
    for letter, found in places.items():
        for mention in mentions(said, [(a, b) for a, b in found if longest[a] == b - a]):
            stance = mention.stance(negative)
            is_joined = mention.before.endswith(" and")
            if stance == "asserted" and not is_joined and _PRAISED.match(mention.after):
                praised.add(letter)
            elif stance == "asserted" and said.endswith(f"option{letter} is", 0, mention.end + 3):
                stance = "hedged"  # "(A) is a metal" weighs the option, and does not choose it
            stances.setdefault(letter, []).append(stance)
    return stances, praised
