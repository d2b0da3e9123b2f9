"""From a run, or a table of labelled scores, to a policy."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path

from ..core.policy import Policy, why_never_accepted
from ..core.space import Space
from ..core.trace import READOUT_RULES
from ..fitting.cache import BUNDLED, cache_directory
from .labelled import read_labelled
from .report import counts_as_wrong
from .run_folder import RunFolder


@dataclass(frozen=True)
class Calibration:
    """A policy, with counts of what the source held."""

    policy: Policy
    answers: int
    questions: int
    unlabelled: int  # of the answers that the policy was fitted on; they count as wrong


def calibrate(
    source: Path,
    max_error: float,
    confidence: float,
    readout_at: str | None = None,
    space: Space | None = None,
) -> Calibration:
    """Fits a policy on one answer to each question. See `Policy.fit`.

    Args:
        source: A run's folder, or a table.
        max_error: The share of accepted answers that may be wrong.
        confidence: The chance that this bound holds.
        readout_at: Which answers to fit on, if some thought and some did not.
        space: The one behind the scores. By default the run's, or else a bundled or cached one.
    """
    labelled = read_labelled(source)
    # Answers to one question are not independent. The first is chosen without the labels.
    answers = firsts = list({answer.question: answer for answer in reversed(labelled)}.values())
    rules = {answer.readout_at for answer in answers if not why_never_accepted(answer, True)}
    if readout_at is not None:
        if not (answers := [answer for answer in answers if answer.readout_at == readout_at]):
            raise ValueError(f"No answer was read at {readout_at}.")
    elif rules >= set(READOUT_RULES):
        raise ValueError(
            "Some answers were read after their thinking and some had none, and a policy serves "
            "one rule. Choose with --readout-at think_end or --readout-at prompt_end."
        )
    if all(answer.wrong is None for answer in answers):
        raise ValueError(f"None of the {len(answers)} answers has a label.")
    wrong = list(map(counts_as_wrong, answers))
    policy = Policy.fit(answers, wrong, max_error=max_error, confidence=confidence)

    run = RunFolder.at(source)
    if space := space or (run and run.space) or _known_space(policy.space_id):
        if policy.space_id not in (None, space.id):
            raise ValueError(f"The scores are from space {policy.space_id}, and not {space.id}.")
        policy = dataclasses.replace(
            policy, space=space, space_id=space.id, space_sketch=space.sketch
        )
    usable = [answer for answer in answers if not why_never_accepted(answer, policy.allows_forced)]
    return Calibration(policy, len(labelled), len(firsts), sum(a.wrong is None for a in usable))


def _known_space(space_id: str | None) -> Space | None:
    for folder in (BUNDLED, cache_directory()) if space_id else ():
        for path in folder.glob("*.safetensors"):
            with contextlib.suppress(OSError, ValueError):
                if (space := Space.load(path)).id == space_id:
                    return space
    return None
