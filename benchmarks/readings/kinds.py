"""How well the readings tell a flawed question from a clear one, and name its flaw."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import fractional_matrix_power

from ulens_fast import Reference
from ulens_fast.evaluation import metrics
from ulens_fast.evaluation.ranking import compare
from ulens_fast.view.report_text import estimate

from .runs import Rows, Run, at_random, share, spread
from .sets import CLEAR, KINDS
from .stored import RANDOM, Stored

Read = Callable[[Stored], ArrayLike]  # an answer's number for each direction, those of KINDS first


def references(run: Run) -> dict[str, Reference]:
    """That of the everyday questions, as it is bundled, and one that a user could make."""
    clear = [answer for answer in run.part("dev") if answer.variant == CLEAR]
    everyday = [a for a in run.answers if (a.part, a.trace.readout_at) == ("everyday", run.rule)]
    sources = {"everyday": everyday, "clear": clear}
    return {name: Reference.fit(a.trace for a in answers) for name, answers in sources.items()}


def flaws(run: Run) -> Rows:
    answers, usual = run.part("test"), references(run)
    traces, flawed = [a.trace for a in answers], np.array([a.variant != CLEAR for a in answers])
    scores = {
        "**cone alone**": [trace.readout_cone for trace in traces],
        "percentile": [usual["everyday"].percentile(trace) for trace in traces],
        "highest of `kinds`": [max(usual["everyday"].kinds(trace).values()) for trace in traces],
        "entropy alone": [trace.mean_entropy for trace in traces],
        "mean NLL": [trace.baselines["mean_nll"] for trace in traces],
        "length": [len(trace) for trace in traces],
    }
    columns = {name: np.array(column) for name, column in scores.items()}
    for name, found in compare(columns, flawed, [a.group for a in answers]).items():
        yield name, estimate(found["auroc"]["value"], found["auroc"]["interval"])
    cones = [[at_random(a, seed).readout_cone for a in answers] for seed in range(len(RANDOM))]
    yield "cone alone, random bases", spread([metrics(cone, flawed)["auroc"] for cone in cones])


def kinds(run: Run) -> Rows:
    answers = run.part("test")
    flawed, clear = ([a for a in answers if (a.variant == CLEAR) == side] for side in (False, True))
    for source, reference in references(run).items():
        on = "" if source == "everyday" else ", own reference"
        right = _is_right(flawed, [[*reference.kinds(a.trace).values()] for a in flawed])
        yield f"**The right kind of three**{on}", share(flawed, right)
        if source == "everyday":
            for kind in KINDS:
                among = [answer.variant == kind for answer in flawed]
                yield f"for `{kind}`", f"{100 * right[among].mean():.0f}"
            controls = [
                _tried(run, "test", lambda a, n=name: a.others[n])[1].mean() for name in RANDOM
            ]
            yield "with random bases", spread(controls)
        named = {a.id: reference.standing(a.trace).dominant for a in answers}
        for title, among in (("clear", clear), ("flawed", flawed)):
            yield (
                f"Named for {title} questions{on}",
                share(among, [bool(named[a.id]) for a in among]),
            )
        among = [answer for answer in flawed if named[answer.id]]
        yield (
            f"Right where named for a flawed one{on}",
            share(among, [named[a.id] == a.variant for a in among]),
        )


def tried(run: Run) -> Rows:
    def mean(answer: Stored) -> ArrayLike:
        return answer.trace.alignment[: answer.trace.thinking_steps or None].mean(0)

    def peaks(answer: Stored) -> ArrayLike:
        return [*answer.trace.peak_alignment.values()]

    flawed = [answer for answer in run.part("dev") if answer.variant != CLEAR]
    leading = _is_right(flawed, [answer.trace.readout_alignment for answer in flawed])
    yield "Largest of `readout_shares`, with no reference", share(flawed, leading)
    yield (
        "Alignment at the readout",
        share(*_tried(run, "dev", lambda a: a.trace.readout_alignment)),
    )
    yield "Mean alignment", share(*_tried(run, "dev", mean))
    yield "The same, whitened", share(*_tried(run, "dev", mean, whiten=True))
    yield "**Peak alignment**", share(*_tried(run, "dev", peaks))
    yield "Peaks, whitened", share(*_tried(run, "dev", peaks, whiten=True))
    for title, name in {
        "Peaks, short fit": "same",
        "Peaks, short fit, half way up": "lower",
        "Peaks, short fit, five sixths up": "upper",
        "Peaks, short fit, `suggest_words`": "suggested",
    }.items():
        if name in flawed[0].others:
            yield title, share(*_tried(run, "dev", lambda answer, name=name: answer.others[name]))


def _tried(
    run: Run, part: str, read: Read, whiten: bool = False
) -> tuple[list[Stored], np.ndarray]:
    """A part's flawed answers, and whether `read`, against the everyday ones, names their kind."""
    flawed = [answer for answer in run.part(part) if answer.variant != CLEAR]
    usual, found = (np.array([*map(read, answers)]) for answers in (run.part("everyday"), flawed))
    standard = (found - usual.mean(0)) / usual.std(0, ddof=1)
    if whiten:
        standard = standard @ fractional_matrix_power(np.corrcoef(usual.T), -0.5)
    return flawed, _is_right(flawed, standard)


def _is_right(flawed: Sequence[Stored], values: ArrayLike) -> np.ndarray:
    leaders = np.array(values)[:, : len(KINDS)].argmax(1)
    return leaders == [KINDS.index(answer.variant) for answer in flawed]
