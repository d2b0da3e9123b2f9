"""Where the values of the JSON and the tool calls in an answer lie: all of them, or none.

A caller checks each value that it is given, so one that is left out would pass unchecked. If a
document is broken, or a piece of one lies in the prose around it, the answer has no values at all.
"""

from __future__ import annotations

from collections.abc import Iterator

import regex

from .bracketed import (
    CHARACTERS,
    FUNCTION,
    LITERAL,
    NUMBER,
    QUOTES,
    Document,
    Value,
    read_bracketed,
)
from .tagged_calls import ARGUMENT_END, CALL_OPENING, read_tagged_call

_WRAPPING = r"(?:\s|<[^<>\s=]{2,50}>)*+"  # <answer> and the like, but not <parameter=city>
_ALONE = regex.compile(
    rf'{_WRAPPING}(?:```json\s*+)?(?:"(?P<value>{CHARACTERS})"|(?P<value>{NUMBER}|true|false|null))'
    rf"[\s`]*+{_WRAPPING}",
    regex.DOTALL,
)
# Whatever may open a document. Prose, maths and code have brackets too, so some are dropped later.
_OPENING = regex.compile(
    rf"""(?P<object>\{{(?=\s*+(?:['}}]|/[/*]|\#[ ])|[^][{{}}();]{{0,200}}?[:"\u201c\u201d]))"""
    r"|(?P<array>(?<![A-Za-z0-9_\])])\[|\[(?=[\s[]{0,200}+\{))"
    rf"|(?=<)(?P<tagged>{CALL_OPENING})"
    rf"|\bcall:(?P<gemma>{FUNCTION})(?=\{{)"
    rf"|(?P<python>\((?=\s*+[^\W\d]\w*+\s*+=(?!=))(?<=(?:^|[>\f])[ \t]*(?P<name>[\w.]+)\())",
    regex.MULTILINE,
)
_AFTER_A_BREAK = r"(?<=(?:^|[:\uff1a`>\f])[ \t*]*)"
_EMPTY = r"(?:\{\s*+\}|\[[][{},\s]{0,200}\])"
# Without a string, these alone tell data from "as [1, 2] show", "- [ ] a task" and "p {top: 0}".
_PLAINLY_DATA = regex.compile(
    rf"{_AFTER_A_BREAK}(?!\[\d++\]|\{{\s*+\}})"
    rf"(?:\{{|\[[][,\s]{{0,200}}+(?:\{{|/[/*]|{FUNCTION}\(|{LITERAL}(?:\s*+(?:[],/]|\Z)|\s++\d)))"
    r"|(?<=(?:^|[>\f])[ \t]*)\[\d++\][ \t]*+(?:$|[<\f])"
    rf"|(?:{_AFTER_A_BREAK}|(?<=\p{{L}} )){_EMPTY}[ \t]*+(?:$|[.`*<\f\r])"
    rf"|(?<=\[ARGS\]){_EMPTY}"
    r"|\[(?=[][{},\s]{0,200}+\w)[][,\s]*+\{\}"
    rf"|\[(?:[[,\s]|{NUMBER}){{0,200}}+(?:true|false|null)\s*+[],]",
    regex.MULTILINE,
)

_QUOTED = rf"[{QUOTES}][^{QUOTES}\n]{{0,200}}[{QUOTES}]"
_STARTS_A_VALUE = rf"(?:[{QUOTES}[{{]|{LITERAL}(?!\w))"
_CLOSING_QUOTE = regex.compile(r'(?<=\S)"')
_SPARE_CLOSINGS = regex.compile(r"[]})\s]*+")
# A document that was closed too early is followed by more keys, items or calls.
_GOES_ON = regex.compile(
    rf'(?:,\s*+"|\w++"|(?:,\s*+\w++|{_QUOTED})\s*+[:=]\s*+{_STARTS_A_VALUE}'
    rf"|(?:(?:,\s*+)?{_QUOTED}|,\s*+{LITERAL})\s*+[],]|{FUNCTION}\({_STARTS_A_VALUE})"
)
# One whose outer bracket is missing, or was not recognised, follows a key or an item.
_BEGAN_EARLIER = regex.compile(
    rf"(?<=(?:(?:^|[,{{\f])\s*{_QUOTED}\s*:|(?:{_QUOTED}|[[,:]\s*{LITERAL})\s*,|[(,]\s*\w+=)\s*)",
    regex.MULTILINE,
)
# The end of an argument in tags, of an object, or of an array of strings.
_LOOSE_END = regex.compile(
    rf"{ARGUMENT_END}|{_QUOTED}\s*+:\s*+(?:{_QUOTED}|{LITERAL})\s*+\}}|,\s*+{_QUOTED}\s*+\](?!\()"
)
# Beside a call in Python's syntax, this is another one, which was taken for prose.
_CALL = regex.compile(rf"\w\((?:\s*+\w++\s*+=|{_STARTS_A_VALUE}|\))")
# An array may be one field of a record in YAML or XML, whose other fields are bare text.
_YAML_KEY = r"^[ \t-]*[a-z_]\w*: "
_AFTER_A_KEY = regex.compile(rf"(?<={_YAML_KEY}|<\w+>)\[", regex.MULTILINE)
_RECORD = regex.compile(rf"{_YAML_KEY}\S|<\w++>\s*+<\w++>", regex.MULTILINE)
_BRACKET = regex.compile(r"[][{}]")


def json_values(text: str) -> list[Value]:
    """Each value that holds no other, in order. The list is empty if any might be missing."""
    if alone := _ALONE.fullmatch(text):
        return [Value(alone.start("value"), alone.end("value"), ())]
    documents, any_is_certain = [], False
    for document, is_certain in _documents(text):
        if document.is_broken:
            return []
        documents.append(document)
        any_is_certain = any_is_certain or is_certain
    if not any_is_certain or _prose_has_pieces(text, documents):
        return []
    return [value for document in documents for value in document.values]


def _documents(text: str) -> Iterator[tuple[Document, bool]]:
    """Each document, and whether it is certainly one. `{a: 1}` amid a sentence is not."""
    at = 0
    while opening := _OPENING.search(text, at):
        start = opening.start()
        if opening["tagged"]:
            document = read_tagged_call(text, start)
            yield document, True
        elif opening["gemma"]:
            document = read_bracketed(text, opening.end(), ("arguments",))
            document.start = start
            document.values.insert(0, Value(opening.start("gemma"), opening.end(), ("name",)))
            yield document, True
        elif opening["python"] and opening.start("name") >= at:
            document = read_bracketed(text, opening.start("name"))
            yield document, True
        else:
            document = read_bracketed(text, start)
            is_certain = document.has_quotes or bool(_PLAINLY_DATA.match(text, start))
            # An array may break before its first string, if that lacks its opening quote.
            is_suspect = opening["object"] or _CLOSING_QUOTE.match(text, document.end)
            is_data = is_certain or document.has_keys or (document.is_broken and is_suspect)
            if is_data and not _is_link_or_interval(text, document):
                yield document, is_certain
        at = max(document.end, start + 1)


def _is_link_or_interval(text: str, document: Document) -> bool:
    """As in `["A title"](url)` and `[0, 1)`."""
    if document.has_keys or text[document.start] != "[":
        return False
    if document.is_broken:
        return text[document.end - 1] == ")" and not document.has_quotes
    return text.startswith("(", document.end) and len(document.values) == 1


def _prose_has_pieces(text: str, documents: list[Document]) -> bool:
    """Whether the text around the documents holds what should have been in one of them."""
    parts, at = [], 0
    for document in documents:
        parts.append(text[at : document.start])
        at = _SPARE_CLOSINGS.match(text, document.end).end()
    parts.append(text[at:])
    if any(_BEGAN_EARLIER.match(part, len(part)) for part in parts[:-1] if part):
        return True
    if any(_GOES_ON.match(part) for part in parts[1:] if part):
        return True
    prose = "\n".join(parts)
    if _CALL.search(prose) and any(_is_python_call(text, one) for one in documents):
        return True
    if any(_AFTER_A_KEY.match(text, one.start) for one in documents) and _RECORD.search(prose):
        return True
    return bool(_LOOSE_END.search(prose)) or _closes_what_it_never_opened(prose)


def _is_python_call(text: str, document: Document) -> bool:
    """Its first value is then the function's name."""
    return bool(document.values) and text.startswith("(", document.values[0].end)


def _closes_what_it_never_opened(prose: str) -> bool:
    """A square bracket counts only after a quote, since intervals such as (0, 1] end in one."""
    braces = squares = 0
    for bracket in _BRACKET.finditer(prose):
        if bracket[0] == "{":
            braces += 1
        elif bracket[0] == "[":
            squares += 1
        elif bracket[0] == "}":
            if not braces:
                return True
            braces -= 1
        elif squares:
            squares -= 1
        elif prose[max(bracket.start() - 20, 0) : bracket.start()].rstrip().endswith(tuple(QUOTES)):
            return True
    return False
