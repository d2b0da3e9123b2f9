"""How well each signal finds wrong answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulens_fast.core.signals import COMBINED, Combination, columns_of, features_of
from ulens_fast.evaluation import metrics
from ulens_fast.evaluation.ranking import compare, cross_validated
from ulens_fast.evaluation.report import METHOD_NAMES
from ulens_fast.view.report_text import estimate

from .runs import Rows, Run, at_random, spread
from .stored import RANDOM, Stored

_LABELS = 300


class Graded:
    """Some answers that have labels, with each single signal and the cross-validated one."""

    def __init__(self, answers: Sequence[Stored]) -> None:
        self.answers, self.groups = answers, [answer.group for answer in answers]
        self.wrong = np.array([answer.wrong for answer in answers], bool)
        self.singles = columns_of([answer.trace.signals for answer in answers])
        self.singles = {n: column for n, column in self.singles.items() if column.std()}
        self.features = columns_of([features_of(answer.trace) for answer in answers])
        self.combined = self.learned(self.features)

    @classmethod
    def of(cls, run: Run, *parts: str) -> Graded:
        """As many answers of each part, the first in the order in which they were asked."""
        graded = [[a for a in run.part(part) if a.wrong is not None] for part in parts]
        return cls([a for answers in graded for a in answers[: min(map(len, graded))]])

    def learned(self, features: dict[str, Any]) -> Any:
        return cross_validated(features, self.wrong, self.groups)

    def auroc(self, scores: Any, lengths: Any = None) -> float:
        return metrics(scores, self.wrong, lengths)["auroc"]

    def lead(self, ours: Any, theirs: Any, lengths: Any = None) -> str:
        found = compare({"ours": ours, "theirs": theirs}, self.wrong, self.groups, lengths)
        return estimate(*(found["theirs"]["auroc"][key] for key in ("lead", "lead_interval")), "+")

    def lead_over_the_best(self, lengths: Any = None) -> str:
        """The best single signal is chosen in hindsight, which favours it."""
        best = max(self.singles, key=lambda name: self.auroc(self.singles[name], lengths))
        return self.lead(self.combined, self.singles[best], lengths)


def _title(name: str) -> str:
    return METHOD_NAMES["ulens" if name == "score" else name]


def both_halves(run: Run) -> Rows:
    graded = Graded.of(run, "triviaqa", "test")
    yield "Answers", str(len(graded.wrong))
    yield "Wrong answers", str(graded.wrong.sum())
    scores = {COMBINED: graded.combined, **graded.singles}
    for name, found in compare(scores, graded.wrong, graded.groups).items():
        yield _title(name), estimate(found["auroc"]["value"], found["auroc"]["interval"])
    read = [[at_random(a, seed) for a in graded.answers] for seed in range(len(RANDOM))]
    yield "U-lens, random bases", spread([graded.auroc([t.score for t in ts]) for ts in read])
    learned = [graded.learned(columns_of([*map(features_of, traces)])) for traces in read]
    yield "combined, random bases", spread([*map(graded.auroc, learned)])
    lead = graded.lead(graded.singles["score"], graded.singles["entropy"])
    yield "The U-lens's lead over entropy alone", lead


def combined(run: Run) -> Rows:
    graded = Graded.of(run, "triviaqa", "test")
    yield "Both halves", graded.lead_over_the_best()
    yield "The same, length-controlled", graded.lead_over_the_best(graded.singles["length"])
    trivia = Graded.of(run, "triviaqa")
    yield "TriviaQA alone", trivia.lead_over_the_best()
    yield "Passages alone", Graded.of(run, "test").lead_over_the_best()
    if len(trivia.wrong) > 1.5 * _LABELS:
        taught = {name: column[:_LABELS] for name, column in trivia.features.items()}
        rest = Graded(trivia.answers[_LABELS:])
        rest.combined = Combination.fit(taught, trivia.wrong[:_LABELS])(rest.features)
        yield f"TriviaQA, {_LABELS} labels, on the other answers", rest.lead_over_the_best()
    further = {
        f"{block}.{kind}": column
        for block in ("lower", "upper")
        for kind, column in enumerate(np.array([a.others[block] for a in graded.answers]).T)
    }
    more = graded.learned(graded.features | further)
    yield "What two more blocks add, on both halves", graded.lead(more, graded.combined)
