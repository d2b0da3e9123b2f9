"""How the time of `Trace.spans` grows with the answer."""

import timeit

import pytest
from transformers import AutoTokenizer

from tests.support import made_up
from ulens_fast.core.spans import FORMS
from ulens_fast.core.thinking import token_texts

_AWKWARD = [
    *("[", "[ ", "[1", "[1,", "[[1] ", ": [", "{}", '{"', '{"a', '{"a":', '["', '"', "\\", '\\"'),
    *("/*", "//", "{ //", "<", "<a", "<|a", "<think", "中。", "🇫🇷", "«a. ", "`", ".*", "\t"),
    *("'", "['", "{'a", "{a:", "{a", "[a", "[f(", "f(a=", "\nf(a=1)", "(a=", "call:", "call:f{"),
    *("<function=f>", "<parameter=a>", "</parameter>", "<arg_key>", "<tool_call>", "<tool_call>f"),
    *(
        '<|"|>',
        "<escape>",
        "<a>",
        "{}\n",
        "[1]",
        ".[1]",
        ". [",
        ".\u3010",
        "]",
        "}",
        "# ",
        ",",
        ">",
    ),
    *("<|channel|>", "<|start|>assistant", " to=", "[//", "[/*", "\u201c", "[\u201c", '["a"] '),
]


def _seconds(tokens, by):
    """With no garbage collection, of which one round can outlast the call."""
    trace = made_up.trace(tokens)
    return timeit.timeit(lambda: trace.spans(by), number=1)


@pytest.mark.parametrize("by", FORMS)
def test_time_is_in_proportion_to_the_answer(by, report):
    record = [
        '{"',
        "name",
        '":',
        ' "',
        "Jane",
        " Doe",
        ".",
        " She",
        " is",
        " here",
        '",',
        ' "',
        "age",
        '":',
        " 4",
        "2",
        "}",
        "\n",
    ]
    _seconds(record, by)
    report("µs a token", 1e6 * _seconds(record * 4000, by) / (len(record) * 4000))
    growth = {}
    for opening in ("", '{"a": ', '{"a": x', '{"a": 1}', "<parameter=a>"):
        for piece in (*_AWKWARD, *made_up.REPEATABLE):
            short, long = (_seconds([opening, *[piece * 8] * n], by) for n in (500, 2000))
            growth[opening, piece] = long / max(short, 0.01)
    worst = max(growth, key=growth.get)
    report(f"times as long for four times the text, at worst {worst}", growth[worst], at_most=8)


def test_decoding_the_tokens_first(report):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = tokenizer.encode("The shop opens at nine. " * 1000)
    seconds = timeit.timeit(lambda: token_texts(tokenizer, ids), number=1)
    report("µs a token", 1e6 * seconds / len(ids))
