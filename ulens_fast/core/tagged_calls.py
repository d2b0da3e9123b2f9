"""Reads a tool call whose arguments stand in tags, as if it were {"name": …, "arguments": {…}}."""

from __future__ import annotations

import regex

from .bracketed import FUNCTION, Document, Path, Value, read_bracketed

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
_KEY = "|".join(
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

CALL_OPENING = f"{_NAME}|{_KEY}"
ARGUMENT_END = rf"</{_PREFIX}(?:parameter|arg_value){_SUFFIX}>|<\|close\|>argument<\|sep\|>"

_CALL_NAME = regex.compile(_NAME)
_ARGUMENT = regex.compile(rf"\s*+(?:{_KEY}|{_SHORT_KEY})")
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
