"""How the time of `Trace.spans` grows with the answer."""

import time

import pytest

from tests.support import made_up
from ulens_fast.core.spans import FORMS

_AWKWARD = [
    *("[", "[ ", "[1", "[1,", "[[1] ", ": [", "{}", '{"', '{"a', '{"a":', '["', '"', "\\", '\\"'),
    *("/*", "//", "{ //", "<", "<a", "<|a", "<think", "中。", "🇫🇷", "«a. ", "`", ".*", "\t"),
]


def _seconds(tokens, by):
    trace, start = made_up.trace(tokens), time.process_time()
    trace.spans(by)
    return time.process_time() - start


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
    for opening in ("", '{"a": ', '{"a": x'):
        for piece in (*_AWKWARD, *made_up.REPEATABLE):
            short, long = (_seconds([opening, *[piece * 8] * n], by) for n in (500, 2000))
            growth[opening, piece] = long / max(short, 0.01)
    worst = max(growth, key=growth.get)
    report(f"times as long for four times the text, at worst {worst}", growth[worst], at_most=8)
