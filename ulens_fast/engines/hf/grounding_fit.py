"""Fitting a grounding: a transformers model answers the corpus, and its mistakes are learned."""

from __future__ import annotations

import logging
from typing import Any

import torch

from ...core.grounding import Grounding
from ...core.marker import MarkerLike, find_marker
from ...fitting.cache import lock
from ...fitting.grounding.examples import Example
from ...fitting.grounding.findings import finding, is_a_clear_gain
from ...fitting.grounding.progress import Progress
from ...fitting.grounding.regression import learn, space_and_probes
from ...fitting.grounding.stored import cache_grounding, entry_of, stored_grounding
from ...models.anatomy import Anatomy
from ...models.identity import identity_of
from ...models.tokenizer import text_tokenizer

_log = logging.getLogger("ulens_fast")


def grounding_for(model: Any, tokenizer: Any, think_end: MarkerLike) -> Grounding:
    """See `Grounding.fit`."""
    anatomy, tokenizer = Anatomy.of(model), text_tokenizer(tokenizer)
    marker = find_marker(think_end, tokenizer, anatomy.vocabulary)
    weights = str(identity_of(anatomy).weights)
    if grounding := stored_grounding(weights, marker):
        return grounding
    entry = entry_of(weights, None if marker is None else marker.ids)
    with lock(entry.with_suffix(".lock"), "grounding"), torch.device("cpu"):
        if grounding := stored_grounding(weights, marker):  # another process was first
            return grounding
        progress = Progress(entry.with_suffix(".partial"))
        grounding = _fit(anatomy, tokenizer, think_end, weights, progress)
        cache_grounding(grounding)
        progress.remove()
    return grounding


def _fit(
    anatomy: Anatomy, tokenizer: Any, think_end: MarkerLike, weights: str, progress: Progress
) -> Grounding:
    from .quiz import Quiz  # it imports transformers, which is slow

    quiz = Quiz(anatomy, tokenizer, think_end, progress)
    lessons, report = {}, {}
    earlier: list[Example] = []  # the answers without thinking, which are many, come first
    for rule in quiz.rules():
        examples, forward_tokens = quiz.ask(rule)
        lesson, found = learn(examples, earlier)
        earlier = examples
        report[rule] = {**found, "forward_tokens": forward_tokens}
        if lesson is not None:
            lessons[rule] = lesson
    if not lessons:
        findings = " ".join(finding(rule, found) for rule, found in report.items())
        raise ValueError(f"No grounding can be fitted for this model. {findings}")
    for rule, found in report.items():
        if not is_a_clear_gain(found):
            _log.warning("%s", finding(rule, found))
    shape = {"architecture": anatomy.shape.architecture, "depth": anatomy.depth}
    space, probes = space_and_probes(lessons, quiz.block, shape)
    return Grounding(space, probes, weights, report, quiz.marker_ids)
