"""The corpus that a grounding learns from, and the labels of answers to it."""

import json

import pytest

from ulens_fast.files.text import read_yaml
from ulens_fast.fitting.grounding import FOLDER, frames, is_wrong


@pytest.mark.parametrize("name", ["articles", "notes", "records"])
def test_each_key_stands_in_its_text_and_each_text_leaves_something_out(name):
    for entry in read_yaml(FOLDER / f"{name}.yaml", only_text=True):
        keys = [tuple(k.split(" | ")) for k in (entry.get("asks") or entry["fields"]).values()]
        assert ("",) in keys
        for key in set(keys) - {("",), ("yes",), ("no",)}:
            assert is_wrong(entry["text"], key) is False, key


@pytest.mark.parametrize("rule", ["prompt_end", "think_end"])
def test_no_prompt_is_asked_twice_and_about_half_have_an_answer(rule):
    asked = [q for frame in frames(rule) for batch in frame.batches() for q in batch]
    assert len({json.dumps(question.chat) for question in asked}) == len(asked) > 300
    keys = [question.key for question in asked if isinstance(question.key, tuple)]
    assert 0.45 < sum(map(bool, keys)) / len(keys) < 0.65


@pytest.mark.parametrize(
    ("said", "key", "wrong"),
    [
        ("They are called fjords.", ("fjord",), False),
        ("About 14000 men", ("14,000",), False),
        ("In 1889", ("9",), True),
        ("Ionia", ("Io",), True),
        ("Nine metres", ("9", "nine"), False),
        ("<response>No.</response>", ("no",), False),
        ("Yes, you can.", ("no",), True),
        ("You may return them.", ("no",), None),
        ("In 1932", (), True),
        ("The text does not say.", (), None),
        ("The text does not say. It names only the designer.", (), False),
        ("The text does not say. It names only the designer.", ("1932",), None),
        ("It was Asian bees, not African ones.", (), None),
    ],
)
def test_labels(said, key, wrong):
    assert is_wrong(said, key) is wrong
