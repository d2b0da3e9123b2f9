"""Picking an answer's rows from all that were sampled for its request."""

import random

import numpy as np
import pytest

from ulens_fast.engines.sglang.worker import rows_of_answer


@pytest.mark.parametrize("seed", range(50))
def test_chunks_overlap_and_retraction_leave_each_token_its_own_row(seed):
    draw, prompt = random.Random(seed), 5
    ids, rows = [draw.randrange(3) for _ in range(12)], [[-1, 3, 0]]  # a chunk of the prompt
    for step, token in enumerate(ids):
        if draw.random() < 0.3:  # a step that a retraction dropped, and a chunk of the new prefill
            rows.append([-1, prompt + step, draw.randrange(3)])
            earlier = draw.randrange(step + 1)
            rows.append([-1, prompt + earlier, (ids[earlier] + 1) % 3])
        rows.append([step, prompt + step, token])
    ids = np.array(ids)
    rows = np.array([*rows, [-1, prompt + len(ids), 0]], np.float32)  # and one past the end
    assert rows_of_answer(rows, prompt, ids)[:, 0].tolist() == list(range(len(ids)))
    assert len(rows_of_answer(rows[rows[:, 1] != prompt + 4], prompt, ids)) == len(ids) - 1
