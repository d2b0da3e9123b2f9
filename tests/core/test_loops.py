"""A loop is content that repeats. Structure that repeats is none."""

import dataclasses
import json
import re
import zlib

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support import FIXTURES, tiny
from ulens_fast import Trace
from ulens_fast.core.loops import is_looping
from ulens_fast.core.thinking import token_texts

TOWNS = ["Ghent", "Porto", "Lyon", "Graz", "Turku", "Brno", "Leeds", "Split"]
ROUTES = [f"{one} to {other}" for one in TOWNS for other in TOWNS if one != other]
CHINESE = ["北京", "上海", "广州", "深圳", "成都", "杭州", "武汉", "西安"]
PRICES = np.random.default_rng(0).integers(100, 9999, 60) / 100
ENTITIES = [{"text": town, "type": "LOCATION"} for town in TOWNS[:7]]
LONG_KEYS = {f"Has the customer confirmed the {word} that we hold?": None for word in TOWNS}
SENTENCES = [
    "Wait, that is not right.",
    "Let me check the sum again.",
    "So x = 5 cannot be the answer.",
    "Hmm, I must have slipped.",
]
# Text in which no phrase comes twice.
PROSE = " ".join(map("".join, np.random.default_rng(0).choice(list("aeioubdgklmnprst"), (500, 6))))


def by_words(text):
    """As a tokenizer with a large vocabulary splits: a word or a number is one token."""
    pieces = re.findall(r" ?[^\W\d_]+|\d{1,3}| ?[^\w\s]{1,3}|\s+|_", text)
    return [zlib.crc32(piece.encode()) % 200_000 for piece in pieces], pieces


def by_bytes(text):
    ids = tiny.ids(text)
    return ids, token_texts(tiny.tokenizer(), ids)


def loops(split, answer, thinking="", end="<eos>"):
    (thought, said), (ids, pieces) = split(thinking), split(answer + end)
    return is_looping(np.array(thought + ids), len(thought), lambda: said + pieces)


def lines(template, values):
    return "".join(template.format(value) + "\n" for value in values)


def table(rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


SOUND = {
    "seven records": json.dumps(ENTITIES),
    "indented records": json.dumps(ENTITIES, indent=8),
    "yaml": yaml.safe_dump(ENTITIES),
    "many records": json.dumps([{"route": route, "mode": "train"} for route in ROUTES]),
    "invoice": json.dumps(
        [{"line": n, "quantity": 1, "price": p, "tax": 0.21} for n, p in enumerate(PRICES[:8])]
    ),
    "long keys": json.dumps([{"town": town, **LONG_KEYS} for town in TOWNS], indent=2),
    "the same remark": json.dumps(
        [{"town": t, "note": "No figures have been sent to us for this town yet."} for t in TOWNS]
    ),
    "real numbers": lines("boiler room,celsius,{},calibrated,in range", PRICES),
    "real numbers in even steps": lines('{{"sensor": "boiler", "level": {}.5}}', range(30)),
    "a times table": "".join(f"seven times {n} is equal to {7 * n}\n" for n in range(1, 13)),
    "counting": ", ".join(map(str, range(1, 300))),
    "labels": json.dumps(
        [{"id": n, "label": "spam" if p < 15 else "ham"} for n, p in enumerate(PRICES)]
    ),
    "rows that differ in a sign": table(
        [n, "check", "✓" if p < 50 else "✗"] for n, p in enumerate(PRICES)
    ),
    "table": table([["Town", "Kind"], ["---"] * 2, *([t, "place with a station"] for t in TOWNS)]),
    "wide table": table([TOWNS * 2, ["-" * 20] * 16, PRICES[:16]]),
    "rules of dashes": f"Report\n{'-' * 120}\nAll is well.\n{'=' * 120}\n",
    "html": lines("<tr><td>{}</td><td>N/A</td><td>N/A</td><td></td></tr>", TOWNS),
    "equal cells": f"<tr><td>{PROSE[:300]}</td>{'<td>Yes</td>' * 6}{'<td>N/A</td>' * 6}</tr>",
    "nulls and zeros": json.dumps({"a": [None] * 12, "b": [0] * 20, "c": [0.0] * 12}),
    "a few equal values": json.dumps({"stars": [5] * 8}),
    "a matrix of zeros": json.dumps([[0] * 6] * 6),
    "code": lines("def test_{0}(atlas):\n    assert atlas.find('{0}').has_station\n", TOWNS),
    "calls in json": lines(
        '<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{}"}}}}\n</tool_call>',
        TOWNS[:5],
    ),
    "calls in tags": lines(
        "<function=get_weather>\n<parameter=city>\n{}\n</parameter>\n</function>", TOWNS[:5]
    ),
    "calls for five years": lines('get_revenue(company="Acme", year={})', range(2019, 2024)),
    "chinese": json.dumps(
        [{"客户所在城市的完整名称": town, "类型": "地点"} for town in CHINESE], ensure_ascii=False
    ),
    "twelve equal answers": table([n, "Yes"] for n in range(1, 13)),
    "numbered files": json.dumps([f"images/img_{n}.png" for n in range(40)]),
    "numbered goods": json.dumps([{"sku": f"AB-{n}", "sold": True} for n in range(100, 112)]),
    "the days of a month": lines("2024-03-{:02},true", range(1, 32)),
    "sentences of one pattern": lines("The weather in {} is mild today.", TOWNS),
}
LOOPS = {
    "one record": json.dumps(ENTITIES[:1] * 20),
    "one indented record": json.dumps(ENTITIES[:1] * 20, indent=2),
    "one record after others": json.dumps(ENTITIES + ENTITIES[:1] * 5),
    "one row of numbers": "a,b,c\n" + "12,5.3,7\n" * 20,
    "two records in turn": json.dumps(ENTITIES[:2] * 10),
    "a running id": json.dumps([{"id": n, **ENTITIES[0]} for n in range(1, 21)]),
    "a running id in two records": json.dumps([{"id": n, **ENTITIES[n % 2]} for n in range(30)]),
    "a running id in long records": json.dumps(
        [{"id": n, **dict.fromkeys(ROUTES)} for n in range(12)]
    ),
    "a padded id": lines("INV-{:04},bolt,2,4.50", range(95, 115)),
    "a counter in calls": lines('search(query="Ghent", page={})', range(20)),
    "a counter in prose": lines("Step {}: I will check the answer again.", range(1, 16)),
    "five steps": lines("Step {}: Check the answer again.", range(1, 6)),
    "an id in tens": json.dumps([{"id": n, **ENTITIES[0]} for n in range(10, 210, 10)]),
    "every fourth year": lines("- {}: won the gold medal", range(1900, 2000, 4)),
    "a counter and one word": table([n, "Paris"] for n in range(1, 21)),
    "a countdown": lines("Trying again, {} tries left", range(20, 0, -1)),
    "a counter in tens": lines(
        "In {} the town grew quickly and became a centre of trade.", range(1800, 2000, 10)
    ),
    "a counter in letters": lines(
        "{}) The town is known for its canals and its castle.", "abcdefgh"
    ),
    "a numbered list": lines("{}. Apple", range(1, 31)),
    "five numbered items": lines("{}. The Bridge on the Drina (1945)", range(1, 6)),
    "ever deeper": "".join(f'{"  " * n}{{"name": "Rex", "pups": [\n' for n in range(12)),
    "shuffled sentences": " ".join(np.random.default_rng(1).choice(SENTENCES, 80)),
    "one word": "Paris. " * 15,
    "one number": " ".join(["1931"] * 15),
    "chinese": "好的。" + "我不知道答案是什么。" * 20,
    "a sentence in a long answer": f"{PROSE} {'The answer is in the post. ' * 6}Goodbye.",
    "a short record in a long answer": PROSE + json.dumps([{"town": "Ghent"}] * 20) + " Done.",
    "a long table, nearly four times": table((list(enumerate(ROUTES[:20])) * 4)[:76]),
    "white space": "{" + "\t\n-" * 300 + "}",
}
splits = pytest.mark.parametrize("split", [by_words, by_bytes])


@splits
@pytest.mark.parametrize("name", SOUND)
def test_structure_that_repeats_is_no_loop(split, name):
    assert not loops(split, SOUND[name])
    assert not loops(split, "Done.", thinking=f"<think>{SOUND[name]}</think>")


@splits
@pytest.mark.parametrize("name", LOOPS)
def test_content_that_repeats_is_a_loop_in_the_answer_or_in_the_thinking(split, name):
    assert loops(split, LOOPS[name])
    assert loops(split, PROSE, thinking=f"<think>\n{LOOPS[name]}\n</think>")


def test_an_endless_word_is_a_loop():
    assert loops(by_bytes, f"{PROSE[:300]} {'la' * 20} {PROSE[300:600]}")


def test_a_value_or_a_sign_that_runs_into_the_limit_is_a_loop():
    assert loops(by_bytes, f"{PROSE[:600]} [{'0, ' * 20}", end="")
    assert loops(by_bytes, "Sure" + "!" * 60, end="")
    assert not loops(by_bytes, f"{PROSE[:600]}\n{'-' * 80}", end="")


WRITERS = [
    json.dumps,
    lambda records: json.dumps(records, indent=4, ensure_ascii=False),
    lambda records: yaml.safe_dump(records, allow_unicode=True),
    lambda records: table(record.values() for record in records),
    lambda records: lines("save(**{})", records),
]


@given(st.sampled_from(WRITERS), st.integers(0, 8), st.integers(12, 56), st.randoms())
def test_records_loop_only_if_they_differ_in_nothing_but_an_id(write, constants, count, random):
    same = {f"key_{town}": f"{town} office" for town in TOWNS[:constants]}
    routes = random.sample(ROUTES, count)
    distinct = [{"id": n, "route": route, **same} for n, route in enumerate(routes)]
    assert not loops(by_words, write(distinct))
    assert loops(by_words, write([record | {"route": routes[0]} for record in distinct]))


def test_an_ordinary_answer_is_never_decoded():
    ids, _ = by_words(f"{SENTENCES[0]} {PROSE} {SENTENCES[0] * 3}")
    assert not is_looping(np.array(ids), 0, lambda: pytest.fail("the text was asked for"))


def test_without_text_ids_that_repeat_are_a_loop():
    for text, expected in ((LOOPS["a running id"], True), (SOUND["yaml"], True), (PROSE, False)):
        assert is_looping(np.array(tiny.ids(text)), 0, lambda: None) is expected


@given(st.lists(st.sampled_from(["", " ", "\n", "7", ".", "a", "٣", "9" * 5000]), max_size=4))
def test_any_text_gets_a_verdict(passage):
    pieces = ["<", *passage * 40, ">"]
    ids = np.array([zlib.crc32(piece.encode()) for piece in pieces])
    assert isinstance(is_looping(ids, 1, lambda: pieces), bool)


def test_a_trace_of_seven_records_has_no_flag_and_one_of_a_single_record_has():
    saved = Trace.from_dict(json.loads((FIXTURES / "trace-v1.json").read_text()))
    for records, flags in ((ENTITIES, ()), (ENTITIES[:1] * 20, ("looping",))):
        ids, pieces = by_bytes(json.dumps(records))
        trace = dataclasses.replace(saved, token_ids=np.array(ids), _texts=pieces.copy)
        assert trace.flags == flags
