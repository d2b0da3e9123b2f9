"""No response makes a grader slow."""

import pytest

from tests.support.made_up import REPEATABLE
from ulens_fast.evaluation import grade


@pytest.mark.parametrize("unit", REPEATABLE)
def test_a_long_repetition(benchmark, report, unit):
    response = f"So {unit * 30_000} it"

    def with_every_grader():
        for answer in ("12", "Paris", "No"):
            grade(response, answer)
        grade(response, "A", options=["Paris", "Lyon"])

    benchmark.pedantic(with_every_grader, rounds=1)
    report("seconds", benchmark.stats.stats.max, at_most=4)
