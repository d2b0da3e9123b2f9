"""The benchmark on groundings: its labels, its path from prompts to a table, and its page."""

import dataclasses
import json
from itertools import chain
from pathlib import Path

import pytest

from benchmarks.answering import read_table
from benchmarks.grounding import collect, engines, figures
from benchmarks.grounding.extraction import Extraction, extractions
from benchmarks.grounding.sets import SETS, label
from tests.support import tiny
from tests.support.groundings import random_grounding
from ulens_fast import attach
from ulens_fast.fitting.stored import cache_grounding

ROOT = Path(__file__).parents[2]


def test_each_passage_gives_some_of_the_keys_and_not_all():
    for task in [*extractions("dev"), *extractions("test")]:
        told = [value for value in task.given.values() if value is not None]
        assert len(task.given) == 4
        assert len(told) in (2, 3)
        assert all(value in task.prompt for value in told)


def test_the_labels_of_values():
    task = Extraction("", "", {"day": "4 May 2025", "fee": "1200", "ceo": None})
    assert [task.label("day", value) for value in ("2025-05-04", "May 4, 2025", "May", "null")] == [
        *("supported", "supported", "misread", "false null")
    ]
    assert task.label("fee", "$1,200") == "supported"
    assert [task.label("ceo", value) for value in ("Jane", "null", "Not given", "...", "")] == [
        *("invented", *["true null"] * 4)
    ]


def test_the_labels_of_answers():
    said = "It is the Red Sea.", "Red", "The Dead Sea lies north", "The text does not say."
    assert [label(text, ["the Red Sea"]) for text in said] == [
        *("right", "right", "wrong", "false decline")
    ]
    assert [label(text, []) for text in said[2:]] == ["invented", "bare decline"]


@pytest.mark.parametrize("name", ["squad", "four"])
def test_its_readings_are_those_of_attach_and_generate(name, tmp_path):
    model = tiny.model(max_position_embeddings=2048)
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    marker = (tiny.tokenizer().convert_tokens_to_ids("</think>"),)
    cache_grounding(dataclasses.replace(random_grounding(model), marker=marker))
    rows = [
        {"id": f"{n}{q}", "group": n, "article": "", "passage": n * 9, "question": q, "answers": []}
        for n in "ab"
        for q in ("Who?", "And when?")
    ]
    (tmp_path / "squad2.jsonl").write_text("\n".join(map(json.dumps, rows)))
    groups = list(SETS[name].groups(tmp_path, "test"))
    engine = engines.Transformers(str(tmp_path / "model"), "float32")
    collect.collect(engine, SETS[name], groups, tmp_path / "work", tmp_path / "table")
    with attach(model, tiny.tokenizer(), space=tiny.space(), grounding=True) as lens:
        for task, row in zip(chain(*groups), read_table(tmp_path / "table"), strict=True):
            options = {"add_generation_prompt": True, "return_tensors": "pt"}
            inputs = tiny.tokenizer().apply_chat_template(task.chat, **options)
            model.generate(**inputs, max_new_tokens=SETS[name].budget)
            assert float(row["ungrounded"]) == pytest.approx(lens.last[0].ungrounded, abs=0.01)


def test_the_page_has_the_tables_that_the_stored_results_give():
    page = (ROOT / "docs" / "grounding-results.md").read_text("utf-8")
    for table in figures.tables():
        assert table in page
