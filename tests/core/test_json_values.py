"""Every value of an answer's JSON or tool calls has a span, or none has."""

import ast
import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import made_up

SEEDED = settings(max_examples=150)
PIECES = [*"{}[]()\"':,=\\ \n#a1é\x07\u201d", "<answer>", "</b>", "<|x|>", "```", "//", "null"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS
NESTED = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8
)
ARGUMENTS = st.dictionaries(st.sampled_from(["city", "n", "tags", "año"]), NESTED, min_size=1)


def spans_of(text):
    """Each tag is a single token, as it may be in a model's vocabulary."""
    return made_up.trace(re.findall(r"(?s)<[^<>\s]+>|.", text)).spans("json")


def values(text):
    return [(span.path, span.text) for span in spans_of(text)]


def parsed(text, parse):
    """The path of each span, and the value that `parse` finds in it and any quotes around it."""
    found = []
    for span in spans_of(text):
        quote = text[span.start - 1 : span.start]
        found.append((span.path, parse(quote + span.text + quote if quote in "\"'" else span.text)))
    return found


def leaves(value, path=()):
    if not isinstance(value, (dict, list, tuple)) or not value:
        return [(path, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, inner in items for leaf in leaves(inner, (*path, key))]


@SEEDED
@given(NESTED, st.sampled_from([None, 2]), st.sampled_from(["%s", "%s<eos>", "```json\n%s\n```"]))
def test_any_json_has_the_values_that_json_loads_finds(value, indent, frame):
    written = json.dumps(value, indent=indent, ensure_ascii=False)
    assert parsed(frame % written, json.loads) == leaves(json.loads(written))


@SEEDED
@given(st.lists(NESTED, max_size=3), st.dictionaries(TEXTS, NESTED, min_size=1, max_size=2))
def test_an_array_amid_prose_is_read_from_its_start(before, record):
    array = [*before, record]
    assert parsed(f"The result is {json.dumps(array)}.", json.loads) == leaves(array)


@SEEDED
@given(st.dictionaries(TEXTS, NESTED | st.tuples(NESTED) | st.just(())))
def test_a_python_literal_has_the_values_that_ast_finds(value):
    assert parsed(repr(value), ast.literal_eval) == leaves(ast.literal_eval(repr(value)))


@SEEDED
@given(st.lists(ARGUMENTS, min_size=1, max_size=2))
def test_python_calls_have_the_values_that_ast_finds(calls):
    written = [", ".join(f"{key}={value!r}" for key, value in call.items()) for call in calls]
    text = "[" + ", ".join(f"book({arguments})" for arguments in written) + "]"
    want = [
        {"name": c.func.id, "arguments": {k.arg: ast.literal_eval(k.value) for k in c.keywords}}
        for c in ast.parse(text, mode="eval").body.elts
    ]
    got = parsed(text, lambda part: part if part == "book" else ast.literal_eval(part))
    assert got == leaves(want)


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("[]", {(): "[]"}),
        ("{}", {(): "{}"}),
        ("[{}]", {(0,): "{}"}),
        ("The result is [].", {(): "[]"}),
        ("<answer>42</answer>", {(): "42"}),
        ('{"<answer>": "<think>"}', {("<answer>",): "<think>"}),
        ('The result is [true, {"a": 1}].', {(0,): "true", (1, "a"): "1"}),
        ("So it is [1, null].", {(0,): "1", (1,): "null"}),
        ('{a: "x", "b": 1}', {("a",): "x", ("b",): "1"}),
        ('{"a": "x", first name: "y"}', {("a",): "x", ("first name",): "y"}),
        ('{a: 1, "b": {"c": 2}}', {("a",): "1", ("b", "c"): "2"}),
        ("{\"a\": True, 'b': 'x, y'}", {("a",): "True", ("b",): "x, y"}),
        ('{"a": "x" "b": 2\nc: 3}', {("a",): "x", ("b",): "2", ("c",): "3"}),
        ("{\u201ca\u201d: \u201cx\u201d}", {("a",): "x"}),
        ('{"a": 10:30, # a guess\n"b": #fff}', {("a",): "10:30", ("b",): "#fff"}),
        ('{"a": (555) 0100, "b": O\'Brien}', {("a",): "(555) 0100", ("b",): "O'Brien"}),
        ('{"a": 1, "b": //c.d/e, "f": 2}', {("a",): "1", ("b",): "//c.d/e", ("f",): "2"}),
        ('{"a": 1}\nand {b: 2}', {("a",): "1", ("b",): "2"}),
    ],
)
def test_every_value_has_a_span(text, want):
    assert values(text) == list(want.items())


@pytest.mark.parametrize(
    "broken",
    [
        '{"screen": "27" wide", "ceo": "John Doe"}',
        '{"screen": "27"", "ceo": "John Doe"}',
        '{"name": "Kestrel\u201d, "ceo": "John Doe"}',
        '{"a": 1, "name": "Kestrel\u201d, \u201cceo\u201d: \u201cJohn Doe\u201d}',
        '{"a": 1, "ceo: John Doe}',
        '{"a": 1, "ceo" "John Doe"}',
        '{"a": 1, {"ceo": "John Doe"}, "b": 3}',
        '{"a": 1 ceo: John Doe}',
        '{"a": 1}, "ceo": "John Doe"}',
        '{"a": "x"} y", "ceo": "John Doe"}',
        '{"a": <b>x</b>, "ceo": "John Doe"}',
        '{"a": 1, <|x|> "ceo": "John Doe"}',
        '{"a": [1, 2}, "ceo": "John Doe"}',
        '{ceo "John Doe", "a": {"b": 1}}',
        '"ceo": "John Doe", "a": {"b": 1}',
        '"John Doe", {"a": 1}]',
        '["a"], "John Doe"]',
        '["27" wide", "John Doe"]',
        '[John Doe", "a"]',
        '{[ceo": "John Doe", "a": "b"}',
        "[1 2 3]",
        'book("John Doe", where={"a": 1})',
        '[book(screen="27" wide", ceo="John Doe")]',
        'book(city="Ghent"), pay(amount=900)',
        'book(city="Ghent"); pay(900)',
        '[book(city="Ghent")]\nx = weather(city="Paris")',
        'book(city="Ghent")\ncancel_all()',
        "name: Kestrel\nceo: John Doe\ntags: []",
        '<book><ceo>John Doe</ceo><tags>["a"]</tags></book>',
        '<book><tags>["a"]</tags><ceo>John Doe</ceo></book>',
        "<function=f><parameter=a>1</parameter><parameter ceo>John Doe</function>",
        "<function=f><parameter=a>1</parameter></function>John Doe</parameter>x",
        '<invoke name="f"><ceo>John Doe</ceo></invoke>',
    ],
)
def test_where_a_value_might_be_missed_none_has_a_span(broken):
    assert values(broken) == []
    assert values(f'{{"sound": 1}}\n\nOr else:\n{broken}') == []


@pytest.mark.parametrize(
    "frame",
    [
        'Here is the JSON for "Kestrel": %s',
        '%s\n\n- "a": the only key, as "a": "x" shows.',
        "As [1], [2, 3] and [a link](url) say, x lies in (0, 1] or\n[0, 1):\n%s",
        'See ["A title"](url).\n- [ ] check {this} and [{that}]\n%s',
        "\\boxed{%s}",
        "%s}",
        "thought: I know this.\nanswer: %s",
        "<reply><why>It is plain.</why><answer>%s</answer></reply>",
        "[INFO] %s [Note: it is a guess]",
        '```json\n%s\n```\n```js\nfunction f() { return g("a")["b"]; }\n```',
        "%s\n```python\nprint(f\"{row['a']} of {n}\")\n```",
    ],
)
def test_ordinary_prose_costs_no_value_its_span(frame):
    assert values(frame % '{"a": "x"}') == [(("a",), "x")]


def test_no_slip_of_the_pen_leaves_one_value_out():
    """Each value is a word of its own, v0 to v6, so it can be looked for in the damaged text."""
    record = {"a": "v0", "b": ["v1", {"c": "v2"}], "d": {"e": "v3", "f": ["v4", "v5"]}, "g": "v6"}
    rng, with_spans = random.Random(0), 0
    for _ in range(1500):
        text = json.dumps(record, indent=rng.choice([None, 1]))
        at = rng.choice([m.start() for m in re.finditer(r"[^\w\s]", text)])
        slip = rng.choice(["", *"\"'\u201d{}[],:\\"])
        text = text[:at] + slip + text[at + rng.randint(0, 1) :]
        text = rng.choice(["%s", '{"sound": 1}\n%s', '%s\n{"sound": 1}']) % text
        if spans := spans_of(text):
            with_spans += 1
            assert re.findall(r"v\d", " ".join(s.text for s in spans)) == re.findall(r"v\d", text)
    assert with_spans > 200


CALLS = {
    "Qwen3-Coder": "<tool_call>\n<function=book>\n<parameter=city>\nGhent\n</parameter>\n"
    '<parameter=tags>\n["a", 2]\n</parameter>\n</function>\n</tool_call>',
    "Seed": "<seed:tool_call><function=book><parameter=city>Ghent</parameter>"
    "<parameter=tags>['a', 2]</parameter></function></seed:tool_call>",
    "GLM": "<tool_call>book\n<arg_key>city</arg_key>\n<arg_value>Ghent</arg_value>\n"
    '<arg_key>tags</arg_key><arg_value>["a", 2]</arg_value></tool_call>',
    "Hunyuan": "<tool_call:x>book<tool_sep:x>\n<arg_key:x>city</arg_key:x><arg_value:x>Ghent"
    '</arg_value:x><arg_key:x>tags</arg_key:x><arg_value:x>["a", 2]</arg_value:x></tool_call:x>',
    "MiniMax": '<minimax:tool_call><invoke name="book"><parameter name="city">Ghent</parameter>\n'
    '<parameter name="tags">["a", 2]</parameter></invoke></minimax:tool_call>',
    "DeepSeek": '<¦DSML¦invoke name="book"><¦DSML¦parameter name="city" string="true">Ghent'
    '</¦DSML¦parameter><¦DSML¦parameter name="tags" string="false">["a", 2]</¦DSML¦parameter>'
    "</¦DSML¦invoke>",
    "MiniCPM": '<function name="book"><param name="city">Ghent</param>'
    "<param name=\"tags\">['a', 2]</param></function>",
    "Kimi K3": '<|open|>call tool="book" index="1"<|sep|><|open|>argument key="city" type="string"'
    '<|sep|>Ghent<|close|>argument<|sep|><|open|>argument key="tags" type="array"<|sep|>["a", 2]'
    "<|close|>argument<|sep|><|close|>call<|sep|>",
    "Gemma 4": '<|tool_call>call:book{city:<|"|>Ghent<|"|>,tags:[<|"|>a<|"|>,2]}<tool_call|>',
    "FunctionGemma": "<start_function_call>call:book{city:<escape>Ghent<escape>,"
    "tags:[<escape>a<escape>,2]}<end_function_call>",
    "Python": '<function_calls>book(city="Ghent", tags=["a", 2])</function_calls>',
    "no closing tags": '<function=book><parameter=city>Ghent\n<parameter=tags>["a", 2]</function>',
}


@pytest.mark.parametrize("family", CALLS)
def test_a_call_in_any_syntax_has_the_spans_that_it_would_have_in_json(family):
    call = CALLS[family].replace("¦", "\uff5c")
    want = values('{"name": "book", "arguments": {"city": "Ghent", "tags": ["a", 2]}}')
    assert len(want) == 4
    assert values(call) == want
    assert values(f"I will book it.\n{call}\n{call}<eos>") == want * 2
    assert values(call[: call.index("Ghent") + 3]) == [want[0], (("arguments", "city"), "Ghe")]


@pytest.mark.parametrize(
    "written", ["", "[draft]", '{"a": "27" wide"}', '["a"] or so', "x </parameter> <b>y</b>\nz"]
)
def test_an_argument_in_tags_that_is_not_json_is_one_value(written):
    text = f"<function=f><parameter=a>{written}</parameter><parameter=b>1</parameter></function>"
    assert values(text)[1:] == [(("arguments", "a"), written), (("arguments", "b"), "1")]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("[now()]", {(0, "name"): "now", (0, "arguments"): "()"}),
        ("<tool_call>now</tool_call>", {("name",): "now"}),
        ("<function=f><parameter=a>1</parameter>", {("name",): "f", ("arguments", "a"): "1"}),
        ("[TOOL_CALLS]now[ARGS]{}", {(): "{}"}),
        ('<function=book>{"city": "Ghent"}</function>', {("city",): "Ghent"}),
        ("<arg_key>a</arg_key><arg_value></arg_value>", {("arguments", "a"): ""}),
        (
            '<invoke name="f"><parameter name="a" string="true">[1]</parameter>',
            {("name",): "f", ("arguments", "a"): "[1]"},
        ),
        (
            '[a.b(7, c=r"""x"y""")]',
            {(0, "name"): "a.b", (0, "arguments", 0): "7", (0, "arguments", "c"): 'x"y'},
        ),
        ('/// <param name="city">The city.</param>', {}),
    ],
)
def test_calls_of_other_shapes(text, want):
    assert values(text) == list(want.items())


def test_an_argument_has_the_doubt_of_its_own_tokens():
    tokens = [
        "<tool_call>",
        "f",
        "<arg_key>",
        "a",
        "</arg_key>",
        "<arg_value>",
        "x",
        "</arg_value>",
    ]
    trace = made_up.trace(tokens, entropy=[9, 1, 9, 9, 9, 9, 2, 9], logprob=[0] * 8)
    assert [span.doubt for span in trace.spans("json")] == [1, 2]
