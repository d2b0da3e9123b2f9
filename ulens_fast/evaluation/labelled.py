"""Answers that have a score and perhaps a label: those of a run, or of any other source."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.flags import FLAGS
from ..core.reading import BASELINES, READOUT_RULES
from ..core.signals import COMBINED, UNGROUNDED
from ..core.summary import Summary
from ..core.trace import Trace
from ..extras import require_extra
from ..files.formats import digest, plain_values
from ..files.logs import read_log
from ..files.tables import Row
from ..files.text import Place
from ..models.chat import Message
from ..models.conversations import answer_in, conversation_in
from ..models.transcripts import finish_reason_in
from .run_folder import RunFolder

_TEXTS = ("question", "prompt", "messages")
_ONLY_OURS = {"space_id", "readout_at", "readout_cone", "peak_alignment"}
_NUMBERS = ("score", "readout_cone", "mean_entropy", "random_cone", UNGROUNDED, *BASELINES)
_NUMBERS += ("percentile", "seconds", "seed")
_NOT_SAVED = ("wrong", "correct", "ulens", "trace", "steps", "spans", "space", "state", "token_ids")
# A grader may leave this share of its labels blank. More are taken for answers that nobody saw.
_UNGRADABLE = 0.1
_BY_LUCK = 0.001  # a difference that is less likely than this shows a sample not to be random


@dataclass(frozen=True, kw_only=True)
class LabelledAnswer(Summary):
    """An answer's summary and label. Its `signals` are all the scores that rival its own."""

    question: str  # the same for all answers to one question
    is_draw: bool = True  # False if the file shows that it is only a further seed of another row
    wrong: bool | None  # None if it has no label
    has_key: bool  # whether it was meant to have one
    is_ours: bool  # whether anything shows that its score is the U-lens
    percentile: float | None
    dominant: str | None
    seconds: float | None
    row: Row = dataclasses.field(repr=False, compare=False)

    @property
    def is_graded(self) -> bool:
        """Whether it finished and has a label."""
        return self.finish_reason == "stop" and self.wrong is not None

    @property
    def counts_as_wrong(self) -> bool:
        """True unless it finished and is known to be right."""
        return self.finish_reason != "stop" or self.wrong is not False


def read_labelled(source: Path, needs_labels: bool = True) -> list[LabelledAnswer]:
    """Reads a run's folder or a table, which `needs_labels` or not. Its order does not matter.

    Answers are sorted by question and then by seed. Where neither tells two apart, their order is
    as good as random, and owes nothing to their labels.
    """
    if run := RunFolder.at(source):
        # Its ids tell its questions apart, and their text alone does not.
        rows = [Row(at, {"question_id": record["id"], **record}) for at, record in run.records()]
    else:
        rows = read_log(source, ("score", "wrong", "correct"))
        # A log of ours may well have no labels. Another table has more likely misnamed them.
        row = rows[0]
        if not any(is_ours(one) or "score" in one.fields for one in rows):
            row.refuse('there is no "score" or "ulens". `ulens-fast score` gives a log its scores')
        if needs_labels and not any(map(_has_key, rows)) and not all(map(is_ours, rows)):
            row.refuse(f'"wrong" or "correct" is missing; the fields are {[*row.fields]!r:.120}')
    if not rows:
        raise ValueError(f"{source} holds no answers.")
    rows = list(map(_flattened, rows))
    answers = list(map(_labelled, rows, _questions(rows)))
    if not any(row.has("predictive_entropy") for row in rows):  # a blank then shows no step's NaN
        answers = [dataclasses.replace(a, has_nan=not math.isfinite(a.score)) for a in answers]
    if needs_labels and not run:
        answers = _with_sample_marked(answers)
    for part in ("space", "grounding"):
        if len(ids := {getattr(answer, f"{part}_id") for answer in answers} - {None}) > 1:
            raise ValueError(f"{source} mixes scores from the {part}s {sorted(ids)!r:.80}.")
    if not answers[0].question:
        numbered = enumerate(sorted(answers, key=repr))
        return [dataclasses.replace(answer, question=f"{n:09}") for n, answer in numbered]
    keys = [
        (a.question, _seed(row), digest([_optional(row, "id"), a.score], {}), not a.wrong)
        for a, row in zip(answers, rows, strict=True)
    ]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return _with_draws([answers[place] for place in order], [rows[place] for place in order])


def labelled_sample(answers: Sequence[LabelledAnswer]) -> Sequence[LabelledAnswer]:
    """Those that were meant to have a label, or all if none was."""
    return [answer for answer in answers if answer.has_key] or answers


def _with_sample_marked(answers: list[LabelledAnswer]) -> list[LabelledAnswer]:
    """Settles whether the answers with no label were passed over at random, or count as wrong.

    To leave out those that were too hard to label, or that scored high, would break a certificate.
    """
    finished = [answer for answer in answers if answer.finish_reason == "stop"]
    labelled = [answer for answer in finished if answer.wrong is not None]
    others = [answer for answer in finished if answer.wrong is None]
    if not (labelled and others):
        return answers
    if not _score_alike(labelled, others):
        return [dataclasses.replace(answer, has_key=True) for answer in answers]
    if len(others) <= _UNGRADABLE * len(finished):
        return answers
    return [dataclasses.replace(answer, has_key=answer.wrong is not None) for answer in answers]


def _score_alike(*groups: Sequence[LabelledAnswer]) -> bool:
    require_extra("eval", "scipy")
    from scipy.stats import ks_2samp

    scores = [[answer.score for answer in group] for group in groups]
    ungrounded = [[answer.ungrounded or 0 for answer in group] for group in groups]
    tests = (ks_2samp(*map(np.nan_to_num, pair), method="asymp") for pair in (scores, ungrounded))
    with np.errstate(divide="ignore"):  # one answer against one
        return not any(test.pvalue < _BY_LUCK for test in tests)


def texts_of(answer: LabelledAnswer) -> tuple[str, str, str]:
    """Its whole prompt, its question alone and its response, as far as its row has them."""
    row = answer.row
    try:
        conversation = conversation_in(row)
        logged = answer_in(row, conversation)
    except ValueError:  # a table of scores need not hold a valid chat
        question, response = (str(row.fields.get(n) or "") for n in ("question", "response"))
        return question, question, response
    turns = [_as_text(turn) for turn in conversation.messages]
    if len(turns) > 1:
        roles = (turn["role"] for turn in conversation.messages)
        turns = [f"{role}: {text}" for role, text in zip(roles, turns, strict=True)]
    return "\n\n".join(turns), conversation.question, _as_text(logged.message) if logged else ""


def _as_text(message: Message) -> str:
    calls = [json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def plain_record(answer: LabelledAnswer) -> dict[str, object]:
    """Its row as JSON values, without its label and whatever is bulky."""
    row = answer.row
    fields = {name: value for name, value in row.fields.items() if name not in _NOT_SAVED}
    if row.decimal_comma:
        fields |= {name: row.number(name) for name in _NUMBERS if name in fields}
    return dict(plain_values(fields))


def _with_draws(answers: Sequence[LabelledAnswer], rows: Sequence[Row]) -> list[LabelledAnswer]:
    """Marks the further seeds, if every question was asked with the same seeds.

    Any other question that repeats may be a popular one, so each of its answers is a draw.
    """
    seeds: dict[str, set[int]] = {}
    for answer, row in zip(answers, rows, strict=True):
        seeds.setdefault(answer.question, set()).add(_seed(row))
    if len(set(map(frozenset, seeds.values()))) > 1:
        return list(answers)
    lowest = min(seeds[answers[0].question])
    return [
        dataclasses.replace(answer, is_draw=_seed(row) == lowest)
        for answer, row in zip(answers, rows, strict=True)
    ]


def _questions(rows: Sequence[Row]) -> list[str]:
    """What each row answers, or "" throughout if nothing says."""
    places: dict[object, Place] = {}
    for row in filter(lambda row: row.has("id"), rows):
        key = _optional(row, "question_id"), row.text("id"), _seed(row)
        if (first := places.setdefault(key, row.place)) is not row.place:
            row.refuse(
                f"the id {key[1]!r:.60} is also on {first.unit} {first.number}; delete a row that "
                'stands twice, or name the column "question_id" if it is that of the question'
            )
    return question_keys(rows) or [""] * len(rows)


def question_keys(rows: Sequence[Row]) -> list[str] | None:
    """For each row, a key that all answers to one question share, or None if no field shows it.

    An `id` that never repeats may be that of the answer, so the question's text goes before it.
    Taking two questions for one only weakens a certificate, and the reverse falsifies it.
    """
    ids = [row.text("id") for row in rows if row.has("id")]
    names = ("question_id", "id") if len(set(ids)) < len(ids) else ("question_id",)
    filled = [n for n in names if any(row.has(n) for row in rows)]
    filled += [n for n in _TEXTS if all(row.has(n) for row in rows)]
    filled += [n for n in ("id", *_TEXTS) if any(row.has(n) for row in rows)]
    if not filled:
        return None
    name = filled[0]
    if lacking := [row for row in rows if not row.has(name)]:
        lacking[0].refuse(f'either every row has its "{name}", or none does')
    return [_asked(row, name) if name in _TEXTS else row.text(name) for row in rows]


def _asked(row: Row, name: str) -> str:
    asked = row.nested(name) if name == "messages" else row.fields[name]
    if isinstance(asked, list) and asked and isinstance(asked[-1], dict):
        asked = asked[:-1] if asked[-1].get("role") == "assistant" else asked
    return digest(str(asked).split(), {})[:16]


def _flattened(row: Row) -> Row:
    """A response's "ulens" object, a saved trace and "baselines" all give plain fields."""
    fields = dict(row.fields)
    if "ulens" in fields and fields["ulens"] is None:  # the server could not score it
        fields["score"] = None
    if isinstance(fields.get("trace"), dict) and not fields.keys() >= {"score", "peak_alignment"}:
        try:
            summary = Trace.from_dict(fields["trace"]).summary()
        except ValueError as error:
            row.refuse(str(error).rstrip("."))
        # A record of an earlier release has its own summary, and lacks only the newer fields.
        earlier = fields.keys() >= {"score", "looping"}
        fields = summary | fields if earlier else fields | summary
    if isinstance(fields.get("ulens"), dict):
        fields |= fields["ulens"]  # a plain "score" beside it may be a judge's
    if isinstance(baselines := fields.get("baselines"), dict):
        if taken := [n for n in baselines if n.strip().lower() in ("score", "ulens", COMBINED)]:
            row.refuse(f"a baseline cannot be named {taken[0]!r}, as one of ours is; rename it")
        fields |= {name: baselines[name] for name in BASELINES if name in baselines}
    return dataclasses.replace(row, fields=fields)


def _optional(row: Row, name: str) -> str | None:
    return row.text(name) if row.has(name) else None


def _seed(row: Row) -> int:
    if not (seed := row.number("seed") if row.has("seed") else 0.0).is_integer():
        row.refuse(f'"seed" must be a whole number, not {seed}')
    return int(seed)


def is_ours(row: Row) -> bool:
    """Whether a row holds something that only this package writes."""
    trace, served = row.fields.get("trace"), row.fields.get("ulens", "")
    whole = isinstance(trace, dict) and "space_id" in trace
    return whole or isinstance(served, dict | None) or not _ONLY_OURS.isdisjoint(row.fields)


def _has_key(row: Row) -> bool:
    return not row.fields.keys().isdisjoint(("wrong", "correct"))


def _by_name(row: Row, name: str) -> dict[str, float]:
    if not isinstance(given := row.nested(name) if row.has(name) else {}, dict):
        row.refuse(f'"{name}" must map names to numbers, not {given!r:.60}')
    nested = dataclasses.replace(row, fields=given)
    return {key: nested.number(key) for key in given}


def _labelled(row: Row, question: str) -> LabelledAnswer:
    wrong, correct = row.truth("wrong"), row.truth("correct")
    if wrong is not None and wrong == correct:
        row.refuse('"wrong" and "correct" contradict each other')
    readout_at = row.text("readout_at").lower() if row.has("readout_at") else None
    if readout_at not in (None, *READOUT_RULES):
        row.refuse(f'"readout_at" must be one of {READOUT_RULES}, not {readout_at!r:.60}')
    flags = row.texts("flags") if row.has("flags") else []
    flags = re.findall(r"\w+", " ".join(flags).lower())
    if row.truth("looping"):
        flags.append("looping")
    overrides = row.texts("overrides") if row.has("overrides") else []
    referenced = row.has("kinds")  # without these, a "dominant" is only the largest share
    score, rivals = row.number("score"), _rivals(row)
    return LabelledAnswer(
        question=question,
        wrong=wrong if correct is None else not correct,
        score=score,
        has_nan=not math.isfinite(score + rivals.get("predictive_entropy", 0)),
        signals=rivals,
        peak_alignment=_by_name(row, "peak_alignment"),
        readout_shares=_by_name(row, "readout_shares"),
        has_key=_has_key(row),
        is_ours=is_ours(row),
        percentile=row.number("percentile") if referenced and row.has("percentile") else None,
        row=row,
        finish_reason=finish_reason_in(row.fields) or "stop",
        flags=tuple(sorted(FLAGS.keys() & flags)),
        space_id=_optional(row, "space_id"),
        grounding_id=_optional(row, "grounding_id"),
        overrides=tuple(sorted(filter(None, overrides))),
        weights=_optional(row, "weights") if is_ours(row) else None,
        quantization=_optional(row, "quantization"),
        readout_at=readout_at,
        dominant=_optional(row, "dominant") if referenced else None,
        seconds=row.number("seconds") if row.has("seconds") else None,
    )


def _rivals(row: Row) -> dict[str, float]:
    parts = {"cone": "readout_cone", "entropy": "mean_entropy", "random_cone": "random_cone"}
    rivals = {name: row.number(field) for name, field in parts.items() if field in row.fields}
    if rivals.keys() >= {"random_cone", "entropy"}:
        rivals["random_basis"] = rivals["random_cone"] * rivals["entropy"]
    if row.has(UNGROUNDED) or row.has("grounding_id"):  # with an id, a blank stands for NaN
        rivals[UNGROUNDED] = row.number(UNGROUNDED) if row.has(UNGROUNDED) else math.nan
    rivals |= {name: row.number(name) for name in BASELINES if name in row.fields}
    if isinstance(row.fields.get("baselines"), dict):
        rivals |= {n: value for n, value in _by_name(row, "baselines").items() if n not in rivals}
    # In a semicolon file, "1.400" is a thousands point.
    length = row.text("length") if "length" in rivals else "0"
    if not re.fullmatch(r"\d+([.,]0{1,2})?", length):
        row.refuse(f'"length" must be a count of tokens, not {length!r:.60}')
    return rivals
