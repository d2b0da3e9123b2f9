"""The parts of an answer: where they lie, and whose doubt they have."""

import dataclasses
import itertools
import json
import math

import numpy as np
import pytest
import sentencex
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ulens_fast
from tests.support import FIXTURES, made_up, oracle, tiny
from tests.support.policies import served
from ulens_fast import Trace
from ulens_fast.core import spans
from ulens_fast.core.thinking import token_texts

SEEDED = settings(max_examples=150)
PIECES = [*'{}[]":,\\ \n.!a1é中。🙂', "👩‍👩‍👧", "🇫🇷", '{"k": ', '["', "null", " The", "```", "//"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), min_size=1, max_size=40)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS.map("".join)
KEYS = st.text('ab"\\\n:{中🙂', max_size=4)
NESTED = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8
)
DOCUMENTS = st.dictionaries(KEYS, NESTED, min_size=1, max_size=3)


def byte_trace(text):
    """A token for each byte, so that every wide character is split."""
    ids = tiny.ids(text)
    assert len(ids) == len(text.encode())
    return made_up.trace(token_texts(tiny.tokenizer(), ids))


def texts(text, by):
    return [span.text for span in made_up.trace(text).spans(by)]


def values(text):
    return [(span.path, span.text) for span in made_up.trace(text).spans("json")]


def leaves(value, path=()):
    if not isinstance(value, (dict, list)) or not value:
        return [(path, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, inner in items for leaf in leaves(inner, (*path, key))]


@SEEDED
@given(TEXTS.map("".join).filter(lambda text: "\ufffd" not in text))
def test_spans_lie_in_order_and_have_the_doubt_of_their_bytes(text):
    trace = byte_trace(text)
    assert "".join(trace.tokens) == text
    doubts = np.maximum(trace.entropy, -trace.logprob / 2)
    for by in ("sentence", "word", "json", [(i, i + 1) for i in range(len(text))]):
        spans = trace.spans(by)
        edges = [0, *(edge for span in spans for edge in (span.start, span.end)), len(text)]
        assert edges == sorted(edges)
        for span in spans:
            assert span.text == text[span.start : span.end]
            first, last = (len(text[:edge].encode()) for edge in (span.start, span.end))
            if span.text and (by != "sentence" or last - first <= 6):
                step = first + doubts[first:last].argmax()
                assert span.doubt == doubts[step]
                assert span.shares == dict(zip(trace.names, trace.shares[step], strict=True))


@SEEDED
@given(TEXTS.map("".join), st.sampled_from(["sentence", "word"]))
def test_no_letter_is_left_out(text, by):
    kept = "".join(texts(text, by))
    assert [c for c in kept if c.isalnum()] == [c for c in text if c.isalnum()]


@SEEDED
@given(
    DOCUMENTS | st.lists(DOCUMENTS, min_size=1, max_size=2),
    st.sampled_from([None, 2]),
    st.booleans(),
    st.sampled_from(["%s", "See [1]:\n```json\n%s\n```\nOk {x}", "<tool_call>%s</tool_call>"]),
    st.floats(0, 1),
)
def test_json_values_are_those_of_a_parser_even_when_cut_off(document, indent, escaped, frame, cut):
    text = frame % json.dumps(document, indent=indent, ensure_ascii=escaped)
    spans = made_up.trace(text).spans("json")
    quoted = [f'"{s.text}"' if text[s.start - 1] == '"' else s.text for s in spans]
    assert [(s.path, json.loads(q)) for s, q in zip(spans, quoted, strict=True)] == leaves(document)

    length = max(1, round(cut * len(text)))
    short = [(s.path, s.start) for s in made_up.trace(text[:length]).spans("json")]
    assert short == [(s.path, s.start) for s in spans[: len(short)]]
    assert len(short) >= sum(span.end < length for span in spans)


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ('{"a": "Jane Do', [(("a",), "Jane Do")]),
        ('{"a": 1, "b', [(("a",), "1")]),
        ('{"a": [1, 2,], "b": "",}', [(("a", 0), "1"), (("a", 1), "2"), (("b",), "")]),
        (
            '{ // "x": 0\n"a": 12 kg, // a "guess"\n"b": None}',
            [(("a",), "12 kg"), (("b",), "None")],
        ),
        ('{"u": http://a.b/c /* } */, "v": 1}', [(("u",), "http://a.b/c"), (("v",), "1")]),
        ('```\n{"a": 1\n```\nHere "b": 2, or {"c": 3}', [(("a",), "1"), (("c",), "3")]),
        ('<tool_call>{"a": 1</tool_call>{"a": 2}', [(("a",), "1"), (("a",), "2")]),
        ('[TOOL_CALLS][{"f": {"x": "</b>"}}]', [((0, "f", "x"), "</b>")]),
        ('{"\\q": 1, "\\u00e9": 2}', [(("\\q",), "1"), (("é",), "2")]),
        ('They are ["a", 2].', [((0,), "a"), ((1,), "2")]),
        ("Result: [[1], [2]]", [((0, 0), "1"), ((1, 0), "2")]),
        ("[7]", [((0,), "7")]),
        ("```json\n42\n```", [((), "42")]),
        ('是["a", "b', [((0,), "a"), ((1,), "b")]),
        ("**Answer:** [1, 2]", [((0,), "1"), ((1,), "2")]),
        ('[ // one\n{ /* c */ "a": {"b": 1}}]', [((0, "a", "b"), "1")]),
        (' "Paris"\n', [((), "Paris")]),
        ("[" * 150 + '{"a": 1}', [((0,) * 100, "1")]),
    ],
)
def test_json_as_models_write_it(text, want):
    assert values(text) == want


@pytest.mark.parametrize(
    "text",
    [
        "Paris is the capital [1], as [2, 3] and {others} show.",
        "[1] Smith (2020)\n- [ ] a task\n[a link](url)",
        'x = row["name"] + a[0]; d = {a: 1}; p {color: red}',
        'The set {1, 2} and \\boxed{"x"}, with "quotes": here',
        "Domain: [0, 1) and so, 5.\nRange: [0, \\infty), so\nSource: [1]",
        '["A title"](url) and [" ".join(w) for w in ws]',
    ],
)
def test_an_answer_without_json_has_no_such_spans(text):
    assert values(text) == []


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. K. Smith paid $3.50. ", 'He said "Go. Now." ', "Then he left 🙂"],
        ["东京是首都。", "它很大\uff01", "これはペンです。", "「はい。」", "そうです"],
        ["# Title\n", "1. It is big.\r\n", "12. It is old.\n\n", "- no full stop\n", "1997."],
        ["It is B\u202f. ", "So it is.\n", "∞"],
        ["**Mind this.** ", "**Paris** is big."],
        ["Kim et al.[1] say so. ", "[1, 2] is the interval."],
        ["东京是首都。\u30101\u3011", "\u3010标题\u3011很大。"],
        ["**It is old.**[1]\n", "[1] Smith, Bridges"],
    ],
)
def test_sentences(sentences):
    assert texts("".join(sentences), "sentence") == [sentence.strip() for sentence in sentences]


@pytest.mark.parametrize("space", ["", " "])
@pytest.mark.parametrize(
    "citation",
    [
        *(
            "[^a]",
            "[1]",
            "[1, 2]",
            "[1][2]",
            "[1], [2]",
            "[3-5]",
            "[[1]](http://a.b/c.d)",
            "[doc2]",
        ),
        *("\u30101\u3011", "\u30104:0†a.pdf\u3011", "(Smith et al., 2020)", "<sup>1</sup>", "¹²"),
    ],
)
def test_a_citation_ends_the_sentence_before_it(space, citation):
    want = [
        f"It opened in 1931.{space}{citation}",
        f"It has six lanes {citation}.",
        f'They ask "Why?"{space}{citation}',
    ]
    assert texts(" ".join(want * 60), "sentence") == want * 60  # more than one window


def test_a_sentences_opening_counts_half_unless_it_is_all_there_is():
    long = ["1", ".", " Well", " it", " is", " in", " Lyon", ".", "\n"]
    entropy = [9, 0, 4, 0, 0, 0, 1, 0, 0, 0, 0, 4, 0, 0, 0, 3, 0, 0, 4, 0]
    trace = made_up.trace([*long, *long, "Lyon", "."], entropy=entropy, logprob=[0] * 20)
    assert [span.doubt for span in trace.spans("sentence")] == [4.5, 3, 4]
    assert trace.spans("word")[1].doubt == 4


def test_words():
    want = ["It's", "-3.50", "<", "中", "文", "नमस्ते", "👩‍👩‍👧"]
    assert texts("It's (-3.50) < 中文。 नमस्ते 👩‍👩‍👧!", "word") == want


def test_a_long_line_is_split_in_windows_that_leave_no_mark(monkeypatch):
    sizes, split = [], sentencex.segment
    monkeypatch.setattr(sentencex, "segment", lambda *a: sizes.append(len(a[1])) or split(*a))
    want = [f"Sentence {n} has {'many ' * (n % 7)}words." for n in range(600)]
    text = " ".join(want)
    assert texts(text, "sentence") == want
    assert max(sizes) == spans.LONGEST_SEGMENT < sum(sizes) < 1.1 * len(text)
    assert texts(text, "word") == text.replace(".", "").split()
    assert "".join(texts("a" * 4500, "sentence")) == "a" * 4500


def answered(script, pieces=(), **options):
    tokenizer = tiny.tokenizer(pieces=pieces)
    with ulens_fast.attach(tiny.model(), tokenizer, space=tiny.space(), **options) as lens:
        ids = [
            tokenizer.convert_tokens_to_ids(p) if p in pieces else tokenizer.encode(p)
            for p in script
        ]
        return lens.score([tokenizer.encode("?")], [np.hstack(ids).tolist()])[0]


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (['<think>{"no": 0}</think>', '{"a": 1}<eos>'], {}),
        (["<think>\n\n</think>", '{"a": 1}<eos>'], {}),
        (['<think>Hm.</think><think>{"no": 0}</think>', '<response>{"a": 1}</response>'], {}),
        (["Hm.</hm", '>{"', 'a": 1}<eos>'], {"think_end": "</hm>", "pieces": ('>{"',)}),
    ],
)
def test_named_forms_cover_the_answer_alone_also_once_saved(script, options):
    trace = answered(script, **options)
    for one in (trace, Trace.from_dict(json.loads(json.dumps(trace.to_dict())))):
        assert [(span.path, span.text) for span in one.spans("json")] == [(("a",), "1")]
        assert [span.text for span in one.spans()] == ['{"a": 1}']
        assert one.spans([(0, 3)])[0].text == script[0][:3]


def test_what_cannot_be_judged_is_not():
    assert answered(['<think>{"a": 1}']).spans("json") == []
    trace = made_up.trace(["a", " b", "c"], entropy=[1, None, 2])
    assert [span.doubt == math.inf for span in trace.spans("word")] == [False, True]
    assert served(trace, spans="word")["spans"][1]["doubt"] is None
    assert dataclasses.replace(trace, flags=("padded",)).spans("word")[0].doubt == math.inf


@pytest.mark.parametrize(
    "call",
    ["<tool_call>", "<|end|><|channel|>commentary to=functions.f <|constrain|>json<|message|>"],
)
def test_a_tool_call_may_end_a_thinking(call):
    trace = answered([f'<think>{{"no": 0}}{call}{{"a": 1}}<eos>'])
    assert "unclosed_thinking" in trace.flags
    assert [(span.path, span.text) for span in trace.spans("json")] == [(("a",), "1")]


def test_gpt_osss_headers_are_in_no_sentence():
    call = "<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}"
    assert texts(f"I will look.<|end|>{call}", "sentence") == ["I will look."]


@pytest.mark.parametrize("by", ["sentence", "word", "json", [(0, 1)]])
def test_a_hidden_thinking_or_stop_string_lends_no_doubt(by):
    trace = made_up.trace(["", "", "7", "", ""], thinking=2, entropy=[9, 9, 1, 9, 9])
    trace = dataclasses.replace(trace, logprob=np.zeros(5, np.float32))
    assert [(span.text, span.doubt) for span in trace.spans(by)] == [("7", 1)]


@pytest.mark.parametrize("by", ["sentence", "word", "json"])
@pytest.mark.parametrize("thinking", [0, 2, 3])
def test_tokens_without_text_have_no_spans(by, thinking):
    assert made_up.trace([""] * 3, thinking=thinking).spans(by) == []


def test_a_panic_in_the_splitter_leaves_the_line_whole(monkeypatch):
    def panic(*_):
        raise type("PanicException", (BaseException,), {})

    monkeypatch.setattr(sentencex, "segment", panic)
    assert texts("One. Two.\nThree.", "sentence") == ["One. Two.", "Three."]


def test_a_greedy_answers_doubt_is_entropy_and_a_forced_tokens_is_half_its_surprise(model, lens):
    prompt = tiny.ids("Why?")
    model.generate(torch.tensor([prompt]), max_new_tokens=6)
    [trace] = lens.last
    want = oracle.steps(tiny.model(), tiny.space(), prompt, trace.token_ids.tolist())
    [span] = trace.spans([(0, len("".join(trace.tokens)))])
    assert span.doubt == pytest.approx(want["entropy"][:6].max(), abs=1e-3)
    assert made_up.trace("ab", entropy=[1, 0], logprob=[-1, -9]).spans()[0].doubt == 4.5


def test_ranges_of_ones_own():
    trace = made_up.trace(["ab", "cd", "ef"], entropy=[3, 1, 2], logprob=[None] * 3)
    pairs = itertools.chain([(2, 4), (3, 5), (0, 6), (2, 2), (6, 6)], np.array([[1, 2]]))
    assert [span.doubt for span in trace.spans(pairs)] == [1, 2, 3, 3, 2, 3]
    assert trace.spans([]) == []
    for by, error in (("line", "by must be"), ([(2, 1)], "does not lie"), ([(0, 7)], "6 char")):
        with pytest.raises(ValueError, match=error):
            trace.spans(by)
    for by in ((0, 2), [(0.5, 2)], [(0, 1, 2)]):
        with pytest.raises(TypeError, match="two whole numbers"):
            trace.spans(by)
    with pytest.raises(ValueError, match="no tokenizer"):
        Trace.from_dict(trace.to_dict() | {"tokens": None}).spans()


def test_version_4_traces_open_whole():
    saved = json.loads((FIXTURES / "trace-v4.json").read_text())
    trace = Trace.from_dict(saved)
    assert [(span.path, span.text) for span in trace.spans("json")] == [(("a",), "1")]
    assert trace.to_dict()["answer_start"] == saved["answer_start"] == [8, 2]
    for damage in ([1], [-1, 0], [99, 0], "ab", 3):
        with pytest.raises(ValueError, match="damaged"):
            Trace.from_dict(saved | {"answer_start": damage})
