"""Where the values of the JSON and the tool calls in an answer lie: all of them, or none.

Parsers give no positions, and stop at the first fault. This reader goes on wherever the meaning is
plain, as after a stray comma or at an unquoted key. Where it is not, the reader stops and says so.
It never skips anything but white space, commas, comments and keys.

A caller checks each value that it is given, so one that is left out would pass unchecked. If a
document is broken, or a piece of one lies in the prose around it, the answer has no values at all.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

Path = tuple[str | int, ...]

LONGEST_PATH = 100

NUMBER = r"-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?"
LITERAL = rf"(?:{NUMBER}|true|false|null|True|False|None|NaN|-?Infinity)"
CHARACTERS = r'(?:[^"\\]++|\\.)*+'
FUNCTION = r"[^\W\d][\w.-]{0,200}+"
QUOTES = "\"'\u201c\u201d\u2018\u2019"

# Each kind of string, as its opening quote, its characters and its closing quote.
_STRINGS = (
    ('"""', r'(?:[^"\\]++|\\.|"(?!""))*+', '"""'),
    ('"', CHARACTERS, '"'),
    ("'''", r"(?:[^'\\]++|\\.|'(?!''))*+", "'''"),
    ("'", r"(?:[^'\\]++|\\.)*+", "'"),
    ("\u201c", '[^"\u201c\u201d]*+', "\u201d"),
    (r'<\|"\|>', r'(?:[^<]++|<(?!\|"\|>))*+', r'<\|"\|>'),  # Gemma 4
    ("<escape>", r"(?:[^<]++|<(?!escape>))*+", "<escape>"),  # FunctionGemma
)
_STRING = "|".join(
    rf"{opening}(?P<string>{characters})(?:{closing}|(?P<cut_off>\\?\Z))"
    for opening, characters, closing in _STRINGS
)
# A comment on the last line must not swallow the end of the document.
_COMMENT = r"(?://|\#[ ])(?:[^\n]{0,500}+(?=\n)|[^\n\]}]{0,500}+\Z)|/\*.{0,500}?\*/"
_SPACE = rf"(?:[^\S\f]++|{_COMMENT})*+"
# What ends a document whose brackets are still open: a code fence, a tag or a control token.
_END = r"```|</\w|</?tool_call>|<[|\uff5c]\w|<\w++\|>|\f|\Z"
# An unquoted value has a colon only as an address or a time does, since any other follows a key.
_BARE_PART = (
    rf'(?!{_END})(?:[^][{{}}(),:"\u201c\u201d\s]|:(?=/)|(?<=\d):(?=\d)|\([^][(){{}}"\n]{{1,200}}\))'
)
_BARE = (
    rf"(?![{QUOTES}]){_BARE_PART}"
    rf"(?:{_BARE_PART}|[ \t]++(?!/[/*]|\#[ ]|\w++=|'){_BARE_PART})*+"
)

_BETWEEN = regex.compile(
    rf"{_SPACE}(?:(?P<comma>,){_SPACE})*+(?:(?P<closing>[]}})])|(?P<end>(?={_END})))?", regex.DOTALL
)
_KEY = regex.compile(
    rf"(?:{_STRING}|(?P<bare>[\w$@][\w$@. -]{{0,200}}+)){_SPACE}(?:(?P<colon>:)|(?={_END}))",
    regex.DOTALL,
)
_KEYWORD = regex.compile(r"([^\W\d][\w-]{0,200}+)\s*+=(?!=)")
_VALUE = regex.compile(
    rf"{_SPACE}(?:[rRbBuUfF]{{0,2}}(?:{_STRING})"
    rf"|(?P<opening>[[{{]|\((?![^][(){{}},{QUOTES}]{{1,200}}\)))"  # "(1)" is no tuple
    rf"|(?P<function>{FUNCTION})\("
    rf"|(?P<bare>{LITERAL}(?=[ \t]++{LITERAL}(?![\w:]))|{_BARE})"
    rf"|(?={_END}))",
    regex.DOTALL,
)
_WRONG_CLOSING_QUOTE = regex.compile(rf"(?<!\\)[{QUOTES}]\s*+[]}}),:]")
_PYTHON_ESCAPE = regex.compile(r'\\x(?P<byte>\w\w)|\\(?P<quote>\')|\\.|(?P<quote>")', regex.DOTALL)
_CLOSING = {"{": "}", "[": "]", "(": ")"}


class Value(NamedTuple):
    """Where a value that holds no other lies. A string's quotes are left out."""

    start: int
    end: int
    path: Path


@dataclass
class Document:
    """What was read from one opening bracket, or from one tool call.

    Attributes:
        start: Its first character.
        end: The character after its last, or the one at which it broke.
        values: Those found, in order.
        is_broken: Whether there was a fault past which values cannot be told from keys.
        is_closed: Whether every bracket was closed.
        has_keys: Whether it has a key, or a keyword argument.
        has_quotes: Whether it has a string, or a key in quotes.
    """

    start: int
    end: int
    values: list[Value] = field(default_factory=list)
    is_broken: bool = False
    is_closed: bool = False
    has_keys: bool = False
    has_quotes: bool = False


def read_bracketed(text: str, start: int, path: Path = ()) -> Document:
    """Reads the object, array or call that opens at `start`, and whose own path is `path`."""
    reader = _Reader(text, start)
    try:
        reader.read(path)
    except _FaultError:
        reader.document.is_broken = True
    return reader.document


class _FaultError(Exception):
    """The text cannot be read any further."""


@dataclass
class _Open:
    """A bracket that has not been closed, and the number of items that it has so far."""

    start: int
    path: Path
    is_call: bool = False
    items: int = 0


class _Reader:
    """Reads one document. The document's `end` is the position that it has reached."""

    def __init__(self, text: str, start: int) -> None:
        self.document = Document(start, start)
        self._text = text
        self._stack: list[_Open] = []

    def read(self, path: Path) -> None:
        self._read_value(path)
        while self._stack:
            between = _BETWEEN.match(self._text, self.document.end)
            self.document.end = between.end()
            if between["closing"]:
                self._close(between["closing"])
            elif between["end"] is not None:
                return
            else:
                self._read_item(between)
        self.document.is_closed = True

    def _close(self, bracket: str) -> None:
        closed = self._stack.pop()
        if bracket != _CLOSING[self._text[closed.start]]:
            raise _FaultError
        if not closed.items:
            self._add((closed.start, self.document.end), closed.path)

    def _read_item(self, between: regex.Match[str]) -> None:
        inside, at = self._stack[-1], self.document.end
        is_object = self._text[inside.start] == "{"
        if inside.items and not between["comma"]:
            # Anything else that follows a value is likely the rest of a string with a quote in it.
            is_quoted_key = is_object and self._text[at] in QUOTES
            if not is_quoted_key and "\n" not in between[0]:
                raise _FaultError
        key: str | int | None = inside.items
        if is_object:
            key = self._read_key()
        elif inside.is_call and (keyword := _KEYWORD.match(self._text, at)):
            key = keyword[1]
            self.document.end, self.document.has_keys = keyword.end(), True
        inside.items += 1
        if key is not None:
            self._read_value((*inside.path, key)[:LONGEST_PATH])

    def _read_key(self) -> str | None:
        """The key, or None if the document ends before its colon."""
        if self._text[self.document.end] in QUOTES + "<":
            self.document.has_quotes = True
        key = _KEY.match(self._text, self.document.end)
        if key is None:
            raise _FaultError
        self.document.end = key.end()
        if key["colon"]:
            self.document.has_keys = True
            return key["bare"].rstrip() if key["bare"] else _unescaped(key["string"])
        if any(mark in key[0].rstrip() for mark in "]}\n"):  # it has swallowed what came after it
            raise _FaultError
        return None

    def _read_value(self, path: Path) -> None:
        value = _VALUE.match(self._text, self.document.end)
        if value is None:
            raise _FaultError
        self.document.end = value.end()
        if value["string"] is not None:
            self.document.has_quotes = True
            if value["cut_off"] is not None and _WRONG_CLOSING_QUOTE.search(value["string"]):
                raise _FaultError
            self._add(value.span("string"), path)
        elif value["bare"]:
            self._add(value.span("bare"), path)
        elif value["opening"]:
            self._stack.append(_Open(value.end() - 1, path))
        elif value["function"]:
            self._add(value.span("function"), (*path, "name"))
            self._stack.append(_Open(value.end() - 1, (*path, "arguments"), is_call=True))

    def _add(self, place: tuple[int, int], path: Path) -> None:
        self.document.values.append(Value(*place, path[:LONGEST_PATH]))


def _unescaped(key: str) -> str:
    if "\\" not in key:
        return key
    try:
        return str(json.loads(f'"{_PYTHON_ESCAPE.sub(_in_json, key)}"', strict=False))
    except ValueError:  # an escape that neither JSON nor Python has
        return key


def _in_json(escape: regex.Match[str]) -> str:
    if escape["byte"]:
        return f"\\u00{escape['byte']}"
    if escape["quote"]:
        return json.dumps(escape["quote"])[1:-1]
    return str(escape[0])


# Some families mark their tags, as in <atem:invoke> and <arg_key:opensource>.
_PREFIX, _SUFFIX = r"(?:[\w|\uff5c]{1,20}[:|\uff5c] ?)?", r"(?::\w{1,20})?"
_WORD = r"""[^<>"'\n]{1,200}+"""
_ATTRIBUTES = r"(?P<attributes>[^<>]{0,200}+)"

_NAME = "|".join(
    (
        rf"""<function=["']?(?P<name>{_WORD})["']?>(?!\s*+\{{)""",  # Qwen3-Coder; Llama's has JSON
        rf"""<{_PREFIX}(?:invoke|function) name=["'](?P<name>{_WORD})["']>(?!\s*+\{{)""",  # MiniMax
        rf"<{_PREFIX}tool_call{_SUFFIX}>\s*+(?P<name>{FUNCTION})(?:<tool_sep{_SUFFIX}>)?"
        rf"(?=\s*+(?:</?{_PREFIX}(?:arg_|tool_call)|\Z))",  # GLM
        rf'<\|open\|>call tool="(?P<name>{_WORD})"{_ATTRIBUTES}<\|sep\|>',  # Kimi K3
    )
)
_TAGGED_KEY = "|".join(
    (
        rf"""<parameter=["']?(?P<key>{_WORD})["']?>""",
        rf"""<{_PREFIX}parameter name=["'](?P<key>{_WORD})["']{_ATTRIBUTES}>""",
        rf"<{_PREFIX}arg_key{_SUFFIX}>\s*+(?P<key>{_WORD})\s*+</{_PREFIX}arg_key{_SUFFIX}>"
        rf"\s*+<{_PREFIX}arg_value{_SUFFIX}>",
        rf'<\|open\|>argument key="(?P<key>{_WORD})"{_ATTRIBUTES}<\|sep\|>',
    )
)
# C#'s comments have this tag too, so it counts only after the name of a call.
_SHORT_KEY = rf"""<param name=["'](?P<key>{_WORD})["']>"""

CALL_OPENING = f"{_NAME}|{_TAGGED_KEY}"
ARGUMENT_END = rf"</{_PREFIX}(?:parameter|arg_value){_SUFFIX}>|<\|close\|>argument<\|sep\|>"

_CALL_NAME = regex.compile(_NAME)
_ARGUMENT = regex.compile(rf"\s*+(?:{_TAGGED_KEY}|{_SHORT_KEY})")
_NEXT_OPENING = regex.compile(rf"{CALL_OPENING}|{_SHORT_KEY}|\Z")
_LAST_ARGUMENT_END = regex.compile(f"{ARGUMENT_END}|</param>", regex.REVERSE)
_CALL_END = rf"</{_PREFIX}(?:function|invoke|tool_call){_SUFFIX}>|<\|close\|>call"
_UNCLOSED_VALUE_END = regex.compile(rf"{_CALL_END}|\Z")
# After the last argument the call ends, or the next begins, or the answer is cut off amid its tags.
_AFTER_ARGUMENTS = regex.compile(
    rf"\s*+(?:{_CALL_END}|{_NAME}|<{_PREFIX}tool_call|\Z|<[^<>]{{0,200}}+\Z"
    rf"|<{_PREFIX}arg_key{_SUFFIX}>[^<]{{0,200}}+(?:</[^<>]++>\s*+)?(?:<[^<>]*+)?\Z)"
)
_IS_TEXT = regex.compile('string="true"|type="string"')
_LIKE_JSON = regex.compile(r"""[[{][\s[]*+(?:[]{}"'\d-]|[Tt]rue|[Ff]alse|null|None)""")


def read_tagged_call(text: str, start: int) -> Document:
    """Reads the call at `start`, where `CALL_OPENING` matches."""
    call = Document(start, start)
    if name := _CALL_NAME.match(text, start):
        call.values.append(Value(name.start("name"), name.end("name"), ("name",)))
        call.end = name.end()
    while argument := _ARGUMENT.match(text, call.end):
        # A value is not escaped, so it may hold its own closing tag. The last one counts.
        limit = _NEXT_OPENING.search(text, argument.end()).start()
        if closing := _LAST_ARGUMENT_END.search(text, argument.end(), limit):
            end, call.end = closing.span()
        else:
            end = call.end = _UNCLOSED_VALUE_END.search(text, argument.end(), limit).start()
        path = ("arguments", argument["key"].strip())
        is_text = bool(_IS_TEXT.search(argument["attributes"] or ""))
        call.values += _values(text[argument.end() : end], argument.end(), path, is_text)
    call.is_broken = not _AFTER_ARGUMENTS.match(text, call.end)
    return call


def _values(written: str, offset: int, path: Path, is_text: bool) -> list[Value]:
    """The values in an argument that is an array or an object, or else the argument as one."""
    offset += len(written) - len(written.lstrip())
    written = written.strip()
    if not is_text and _LIKE_JSON.match(written):
        inner = read_bracketed(written, 0, path)
        if inner.is_closed and inner.end == len(written):
            return [Value(offset + v.start, offset + v.end, v.path) for v in inner.values]
    return [Value(offset, offset + len(written), path)]


_WRAPPING = r"(?:\s|<[^<>\s=]{2,50}>)*+"  # <answer> and the like, but not <parameter=city>
_LEAD = regex.compile(rf"{_WRAPPING}(?:```(?:json)?\s*+)?")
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


def holds_data(text: str) -> bool:
    """Whether a text has JSON or a tool call, even a broken one. A list amid prose is neither."""
    return any(
        document.has_keys or text[document.start] == "<" or _LEAD.fullmatch(text, 0, document.start)
        for document, is_certain in _documents(text)
        if is_certain
    )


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
