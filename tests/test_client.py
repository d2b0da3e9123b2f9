"""`ulens_of`, on the forms of a reply. The engines' tests give it real clients' replies."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ulens_fast.client import ulens_of

FIRST, SECOND = {"score": 1}, {"score": 2}
CHAT = {"choices": [{"index": 1, "ulens": SECOND}, {"index": 0, "ulens": FIRST}]}


@pytest.mark.parametrize(
    "reply",
    [
        CHAT,
        json.dumps(CHAT),
        json.dumps(CHAT).encode(),
        {"custom_id": "a", "response": {"status_code": 200, "body": CHAT}},
        [{"choices": [choice]} for choice in CHAT["choices"]] + [{"choices": [], "usage": {}}],
        SimpleNamespace(outputs=[SimpleNamespace(**choice) for choice in CHAT["choices"]]),
    ],
)
def test_each_choice_is_found_by_its_index(reply):
    assert [ulens_of(reply, choice) for choice in range(3)] == [FIRST, SECOND, None]


@pytest.mark.parametrize("reply", [{"ulens": FIRST}, {"text": "a", "meta_info": {"ulens": FIRST}}])
def test_a_reply_with_no_choices_has_one_answer(reply):
    assert (ulens_of(reply), ulens_of(reply, 1)) == (FIRST, None)


@pytest.mark.parametrize(
    "reply", [None, [], {}, {"choices": [{"index": 0, "ulens": None}]}, {"response": "Paris"}]
)
def test_a_reply_without_it_gives_none(reply):
    assert ulens_of(reply) is None


@pytest.mark.launches
@pytest.mark.parametrize("module", ["client", "langchain"])
def test_importing_it_does_not_import_torch(module):
    code = f"import sys, ulens_fast.{module}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
