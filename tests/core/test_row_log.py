"""Picking an answer's rows from all that a server sampled."""

import random

import numpy as np
import pytest

from ulens_fast.ops import kernels, no_extension

pytestmark = pytest.mark.parametrize(
    "native", [kernels.native, no_extension], ids=["C++", "Python"]
)
PROMPT = 5


def add(log, key, value, position, token=None):
    """As the middle row of a batch."""
    rows = np.array([[-2, -2], [value, -value], [-3, -3]], np.float32)
    tokens = None if token is None else np.full(3, token)
    log.add(rows, np.array([0, key, -key]), np.full(3, position), tokens)


def values(request, ids):
    rows = np.frombuffer(request.record(PROMPT, np.array(ids, np.int64)), np.float32)
    assert (rows[::2] == -rows[1::2]).all()
    return rows[::2].tolist()


@pytest.mark.parametrize("seed", range(50))
def test_chunks_overlap_and_retraction_leave_each_token_its_own_row(native, seed):
    draw, log = random.Random(seed), native.RowLog(2)
    whole, gapped = native.RequestRows(log, 7), native.RequestRows(log, 8)
    ids, rows = [draw.randrange(3) for _ in range(12)], [(-1, 3, 0)]  # a chunk of the prompt
    for step, token in enumerate(ids):
        if draw.random() < 0.3:  # a step that a retraction dropped, and a chunk of the new prefill
            rows.append((-1, PROMPT + step, draw.randrange(3)))
            earlier = draw.randrange(step + 1)
            rows.append((-1, PROMPT + earlier, (ids[earlier] + 1) % 3))
        rows.append((step, PROMPT + step, token))
    for row in [*rows, (-1, PROMPT + len(ids), 0)]:  # and one past the end
        add(log, 7, *row)
        if row[1] != PROMPT + 4:
            add(log, 8, *row)
    assert values(whole, ids) == list(range(len(ids)))
    assert values(gapped, ids) == [0, 1, 2, 3]


def test_a_rejected_draft_never_stands_in_for_a_token(native):
    log = native.RowLog(2)
    request = native.RequestRows(log, 7)
    for step, value in [(0, 10), (1, 11), (2, -1), (3, -1), (2, 12)]:
        add(log, 7, value, PROMPT + step)
    assert values(request, [0] * 4) == [10, 11, 12]


def test_a_key_that_is_used_again_belongs_to_the_later_request(native):
    log = native.RowLog(2)
    earlier, later = native.RequestRows(log, 7), native.RequestRows(log, 7)
    del earlier
    add(log, 7, 1, PROMPT)
    del log
    assert values(later, [0]) == [1]


def test_a_step_of_the_wrong_size_is_refused(native):
    with pytest.raises(ValueError, match="for each key"):
        native.RowLog(3).add(np.zeros((2, 2), np.float32), np.arange(2), np.arange(2), None)
