"""An error is one line, which points to its traceback if it may be a bug."""

import numpy as np
import pytest
import torch

from ulens_fast.cli import doctor, main
from ulens_fast.extras import require_extra
from ulens_fast.files.text import parse_json
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.loading import room_after
from ulens_fast.models.tokenizer import text_tokenizer

BUGS = {
    "of Python": lambda: len(3),
    "of torch": lambda: torch.ones(2) @ torch.ones(3),
    "of numpy": lambda: np.ones(2) + np.ones(3),
    "in a line of ours": lambda: room_after(np.ones(2), 3, "A prompt"),
    "that a check of types finds": lambda: text_tokenizer(3),
}
REFUSALS = {
    "a missing extra": lambda: require_extra("eval", "no_such_module"),
    "a bad file": lambda: parse_json("{", "a.json"),
    "a missing file": lambda: open("/no/such/file").close(),
    "another kind of model": lambda: Anatomy.of(torch.nn.Linear(1, 1)),
}


@pytest.fixture
def said(monkeypatch, capsys):
    def of(fault, debug):
        monkeypatch.setenv("ULENS_FAST_DEBUG", debug)
        monkeypatch.setattr(doctor, "run", lambda arguments: fault())
        assert main(["doctor"]) == 1
        return capsys.readouterr().err

    return of


@pytest.mark.parametrize("name", [*BUGS, *REFUSALS])
def test_only_what_may_be_a_bug_names_the_variable_and_any_error_obeys_it(said, name):
    fault = (BUGS | REFUSALS)[name]
    for off in ("", "0"):
        [line] = said(fault, off).splitlines()
        assert ("ULENS_FAST_DEBUG=1" in line) == (name in BUGS)
    first, *frames, last = said(fault, "1").splitlines()
    assert first == "Traceback (most recent call last):"
    assert any(__file__ in frame for frame in frames)
    assert last.startswith("ulens-fast: ")
