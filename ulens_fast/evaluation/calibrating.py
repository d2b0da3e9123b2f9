"""From a run, or a table of labelled scores, to a policy."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..core.grounding import Grounding
from ..core.policy import Policy, fitted_fields
from ..core.reading import READOUT_RULES, Decision
from ..core.signals import COMBINED, reads_grounding
from ..core.space import Space
from ..core.summary import why_not_judged
from ..fitting.references import BUNDLED, cache_directory
from ..fitting.stored import stored_groundings
from .labelled import LabelledAnswer, labelled_sample, read_labelled
from .run_folder import RunFolder


class Aim(NamedTuple):
    """What a policy is fitted for. The fields are keywords of `Policy.fit`."""

    max_error: float | None = None
    confidence: float = 0.9
    signal: str | None = None
    defer: float | None = None


class Outcome(NamedTuple):
    """What a policy does with some answers."""

    answers: int
    served: int
    held_back: dict[str, int]  # by reason, the commonest first
    labelled: int
    wrong: int
    served_labelled: int
    served_wrong: int

    @classmethod
    def of(cls, answers: Sequence[LabelledAnswer], decisions: Sequence[Decision]) -> Outcome:
        """Counts the answers by their `decisions_on`."""
        labels = Counter(answer.wrong for answer in answers)
        served = Counter(
            a.wrong for a, accepted in zip(answers, decisions, strict=True) if accepted
        )
        reasons = Counter(sorted(decision.reason for decision in decisions if decision.reason))
        return cls(
            answers=len(answers),
            served=served.total(),
            held_back=dict(reasons.most_common()),
            labelled=labels[True] + labels[False],
            wrong=labels[True],
            served_labelled=served[True] + served[False],
            served_wrong=served[True],
        )


def decisions_on(policy: Policy, answers: Sequence[LabelledAnswer]) -> list[Decision]:
    """Where a table does not say how its answers were read, they are taken to suit the policy."""
    policy = dataclasses.replace(policy, signal=policy.signal or "score")
    space_id = next(filter(None, (answer.space_id for answer in answers)), policy.space_id)
    space = None if space_id == policy.space_id else _known_space(space_id)  # perhaps a refit
    return [
        policy.decide(
            dataclasses.replace(
                answer,
                space_id=space_id,
                space_sketch=None if space is None else space.sketch,
                grounding_id=answer.grounding_id or policy.grounding_id,
                readout_at=answer.readout_at or policy.readout_at,
            )
        )
        for answer in answers
    ]


@dataclass(frozen=True)
class Calibration:
    """A policy, with counts of what the source held."""

    policy: Policy
    answers: int
    questions: int
    sampled_again: int  # answers that are left out, as further seeds of one draw
    other_rule: int  # answers that are left out, as read by the other readout rule
    unlabelled: int  # of the answers that the policy was fitted on; they count as wrong
    not_sampled: int  # answers that are left out, as passed over by whoever labelled the rest
    outcome: Outcome  # for all but the further seeds


def calibration_of(
    source: Path, aim: Aim, readout_at: str | None, space: Space | None, grounding: Grounding | None
) -> Calibration:
    """Fits a policy on the answers of `calibration_set`.

    Args:
        source: A run's folder, or a table.
        aim: What the policy is to do.
        readout_at: Which answers to fit on, if some thought and some did not.
        space: The one behind the scores. By default the run's, or else a bundled or cached one.
        grounding: Likewise, that behind `ungrounded`.
    """
    labelled = read_labelled(source, needs_labels=aim.defer is None)
    of_the_rule = calibration_set(labelled, readout_at)
    answers = labelled_sample(of_the_rule) if aim.defer is None else of_the_rule
    if space:
        answers = [dataclasses.replace(answer, is_ours=True) for answer in answers]
    policy = policy_for(answers, aim)
    if not (aim.signal or all(answer.is_ours for answer in answers)):
        policy = dataclasses.replace(policy, signal=None)  # the column may hold anyone's score

    run = RunFolder.at(source)
    if space is None and run is not None:
        space = run.space
    if space := space or _known_space(policy.space_id):
        if policy.space_id not in (None, space.id):
            raise ValueError(f"The scores are from space {policy.space_id}, and not {space.id}.")
        policy = dataclasses.replace(
            policy, space=space, space_id=space.id, space_sketch=space.sketch
        )
    if reads_grounding(policy.signal, policy.combination):
        policy = _carrying(policy, grounding or (run.grounding if run else None))
    usable = [answer for answer in answers if not why_not_judged(answer, policy.overrides)]
    unlabelled = sum(answer.wrong is None for answer in usable) if policy.defer is None else 0
    draws = [answer for answer in labelled if answer.is_draw]
    return Calibration(
        policy,
        answers=len(labelled),
        questions=len({answer.question for answer in labelled}),
        sampled_again=len(labelled) - len(draws),
        other_rule=len(draws) - len(of_the_rule),
        unlabelled=unlabelled,
        not_sampled=len(of_the_rule) - len(answers),
        outcome=Outcome.of(draws, decisions_on(policy, draws)),
    )


def calibration_set(
    labelled: Sequence[LabelledAnswer], readout_at: str | None
) -> list[LabelledAnswer]:
    """One answer for each time that a question was drawn, all under one readout rule."""
    answers = [answer for answer in labelled if answer.is_draw]
    if readout_at is not None:
        if not (answers := [answer for answer in answers if answer.readout_at == readout_at]):
            raise ValueError(f"No answer was read at {readout_at}.")
    elif set(rules_of(answers)) >= set(READOUT_RULES):
        raise ValueError(
            "Some answers were read after their thinking and some had none, and a policy serves "
            "one rule. Choose with --readout-at think_end or --readout-at prompt_end."
        )
    return answers


def rules_of(answers: Sequence[LabelledAnswer]) -> list[str | None]:
    """The readout rule of each answer that a policy could accept."""
    return [answer.readout_at for answer in answers if not why_not_judged(answer)]


def policy_for(answers: Sequence[LabelledAnswer], aim: Aim) -> Policy:
    """As `Policy.fit` on a calibration set, but the caller says if it accepts nothing.

    An answer with no label counts as wrong.
    """
    if aim.defer is not None:
        return Policy(**fitted_fields(answers, None, None, *aim))
    if aim.signal == COMBINED and not all(answer.is_ours for answer in answers):
        raise ValueError(
            "The combined signal is computed from traces, and nothing shows that these scores came "
            "from any. If they are the U-lens's, give --space or a space_id column."
        )
    if all(answer.wrong is None for answer in answers):
        raise ValueError(f"None of the {len(answers)} answers has a label; --defer needs none.")
    wrong = [answer.counts_as_wrong for answer in answers]
    return Policy(**fitted_fields(answers, wrong, [answer.question for answer in answers], *aim))


def share_of(policy: Policy, accepted: int) -> float:
    """The share of all answers that `accepted` of those that set the threshold stand for."""
    counts = policy.calibration
    judged = (counts["usable"] + counts["trained"]) / counts["answers"]
    return float(judged * accepted / counts["usable"])


def shares_accepted(policy: Policy) -> dict[float, float]:
    """Error rate -> the share of answers that a fresh fit with labels could accept at it."""
    return {rate: share_of(policy, count) for count, rate in policy.calibration["candidates"]}


def _carrying(policy: Policy, grounding: Grounding | None) -> Policy:
    known = (one for one in stored_groundings() if one.id == policy.grounding_id)
    if (grounding := grounding or next(known, None)) is None:
        return policy
    if policy.grounding_id is None:
        return dataclasses.replace(policy, grounding=grounding, grounding_id=grounding.id)
    if policy.grounding_id != grounding.id:
        raise ValueError(
            f"The answers are from grounding {policy.grounding_id}, and not {grounding.id}."
        )
    # The answers show that it was used for their weights, which may be a quantized copy's.
    return dataclasses.replace(policy, grounding=grounding.for_weights(policy.weights))


def _known_space(space_id: str | None) -> Space | None:
    for folder in (BUNDLED, cache_directory()) if space_id else ():
        for path in folder.glob("*.safetensors"):
            with contextlib.suppress(OSError, ValueError):
                if (space := Space.load(path)).id == space_id:
                    return space
    return None
