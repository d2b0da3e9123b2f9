"""The page of a set of scored answers: what a policy does, labelling, and each signal's merit."""

from __future__ import annotations

import dataclasses
import json
import random
from collections.abc import Mapping, Sequence

import numpy as np

from ..core.policy import Policy
from ..evaluation.calibrating import Outcome, decisions_on
from ..evaluation.labelled import LabelledAnswer, labelled_sample, plain_record, texts_of
from ..evaluation.ranking import Labels, Values, errors_among_lowest, length_bins, weighted_metrics
from ..evaluation.report import View, labels_of, report_on, rivals_of, scores_of
from ..files.formats import plain_values
from .captions import printable, why_held_back
from .pages import page
from .report_text import flag_counts, method_name, promise_of, served_lines, verdict_lines

_MOST_EXAMPLES, _SHOWN_CHARACTERS = 1000, 300
_EXAMPLES_OF_A_DECISION = 4
_MOST_SAMPLED_BYTES = 16 * 2**20


def evaluation_page(
    title: str, answers: Sequence[LabelledAnswer], policy: Policy | None = None
) -> str:
    """The page's HTML."""
    draws = [answer for answer in answers if answer.is_draw]
    shuffled = random.Random(0).sample(draws, len(draws))
    data = {**_signals(answers), "sample": _sample(shuffled)}
    deployed = None if policy is None else _deployed(policy, shuffled)
    return page("evaluation", ["evaluation", "labelling"], title, data, deployed=deployed)


def _deployed(policy: Policy, answers: Sequence[LabelledAnswer]) -> dict[str, object]:
    decisions = decisions_on(policy, answers)
    outcome = Outcome.of(answers, decisions)
    examples: dict[bool, list[dict[str, object]]] = {True: [], False: []}
    for answer, decision in zip(answers, decisions, strict=True):
        if len(listed := examples[decision.accept]) < _EXAMPLES_OF_A_DECISION:
            listed.append({"texts": _excerpts(answer), "notes": _label(answer)})
    reasons = [
        (f"{count:,}", printable(why_held_back(reason, policy.signal)))
        for reason, count in outcome.held_back.items()
    ]
    return {
        "lines": served_lines(outcome),
        "promise": promise_of(policy),
        "share": outcome.served / outcome.answers,
        "reasons": reasons,
        "examples": {"Some that are served": examples[True], "Some held back": examples[False]},
    }


def _sample(shuffled: Sequence[LabelledAnswer]) -> list[dict[str, object]]:
    """The first answers, whole, each with the record that is saved beside its label."""
    sample: list[dict[str, object]] = []
    size = 0
    for answer in shuffled[:_MOST_EXAMPLES]:
        prompt, _, response = texts_of(answer)
        if not (sample or prompt or response):
            break  # a table of scores has nothing to judge them by
        record = json.dumps(plain_record(answer))  # as text, so that no long number is rounded
        size += 2 * len(record)
        if sample and size > _MOST_SAMPLED_BYTES:
            break
        texts = [printable(prompt), printable(response)]
        sample.append({"texts": texts, "record": record, "wrong": answer.wrong})
    return sample


def _signals(everything: Sequence[LabelledAnswer]) -> dict[str, object]:
    """How well each signal ranks the answers that have labels, if those are of both kinds."""
    answers, verdict = labelled_sample(everything), None
    graded = [answer for answer in answers if answer.is_graded]
    if len({answer.wrong for answer in graded}) < 2:
        if graded:
            alike = f"All {len(graded):,} labelled answers are {_label(graded[0])}."
            verdict = alike, "So nothing shows which signal finds wrong answers best."
        answers = [dataclasses.replace(answer, has_key=False) for answer in everything]
    report, rivals = report_on(answers), rivals_of(answers)
    views = {"counted wrong": (answers, report["counted_wrong"])}
    if report["left_out"] and report["left_out"]["answers"] < len(answers):
        views = {"left out": (graded, report["left_out"]), **views}
    return {
        "verdict": [*map(printable, verdict or verdict_lines(report))],
        "best": printable(method_name(report["verdict"]["best"] if report["verdict"] else "ulens")),
        "counts": f"{len(answers):,} answers to {report['questions']:,} questions, with "
        f"{report['cut_off']:,} cut off and {report['ungradable']:,} ungradable. "
        + printable(flag_counts(report)),
        "excludes": len(views) > 1,
        "views": [
            {"label": label, **_view(shown, scores_of(shown, rivals), reported)}
            for label, (shown, reported) in views.items()
            if reported is None or reported["raw"]
        ],
    }


def _view(
    answers: Sequence[LabelledAnswer],
    scores: Mapping[str, Values],
    reported: View | None,
) -> dict[str, object]:
    """With no labels nothing is `reported`, and there is only the slider with its examples."""
    kept = len(answers) - np.arange(100) * len(answers) // 100  # with 0% to 99% deferred
    spaced = range(0, len(answers), 1 + len(answers) // _MOST_EXAMPLES)
    shown = [place for place in spaced if any(_excerpts(answers[place]))]
    methods: list[dict[str, object]] = [
        {
            "name": printable(method_name(name)),
            "threshold": plain_values(np.sort(column)[kept - 1]),
            "ranks": column.argsort(kind="stable").argsort()[shown].tolist(),
        }
        for name, column in scores.items()
    ]
    view = {"kept": kept.tolist(), "examples": [_example(answers[place]) for place in shown]}
    if reported is None or reported["raw"] is None:
        return {**view, "methods": methods}
    wrong = labels_of(answers)
    controlled = reported["length_controlled"] or {}
    bins = length_bins(scores["length"]) if controlled else []
    lengths = [scores["length"][rows] for rows in bins]
    for method, (name, column) in zip(methods, scores.items(), strict=True):
        method["risk"] = (errors_among_lowest(column, wrong, kept) / kept).tolist()
        method["by_bin"] = plain_values([_auroc(column[rows], wrong[rows]) for rows in bins])
        method["auroc"] = reported["raw"][name]["auroc"]
        method["controlled"] = controlled[name]["auroc"] if controlled else None
    return {
        **view,
        "methods": methods,
        "note": reported["note"],
        "bins": [{"size": len(part), "lengths": [part.min(), part.max()]} for part in lengths],
        "best": (np.maximum(kept - (~wrong).sum(), 0) / kept).tolist(),
    }


def _label(answer: LabelledAnswer) -> str:
    if answer.finish_reason != "stop":
        return "cut off"
    return {True: "wrong", False: "right", None: "no label" if answer.has_key else ""}[answer.wrong]


def _excerpts(answer: LabelledAnswer) -> list[str]:
    """The end of its question, where a long one asks, and the start of its response."""
    _, question, response = texts_of(answer)
    if len(question) > _SHOWN_CHARACTERS:
        question = f"…{question[-_SHOWN_CHARACTERS:]}"
    if len(response) > _SHOWN_CHARACTERS:
        response = f"{response[:_SHOWN_CHARACTERS]}…"
    return [printable(question), printable(response)]


def _example(answer: LabelledAnswer) -> dict[str, object]:
    notes = [
        "" if answer.percentile is None else f"percentile {100 * answer.percentile:.0f}",
        _label(answer),
        answer.dominant or "",
        *answer.flags,
    ]
    return {"texts": _excerpts(answer), "notes": printable(", ".join(filter(None, notes)))}


def _auroc(scores: Values, wrong: Labels) -> float:
    return float(weighted_metrics(scores, wrong, np.ones((1, len(scores)), np.intp))[0, 0])
