"""Scoring a file of answers that already exist, into records that `calibrate` can read."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm.auto import tqdm

from ..core.rule import Answer
from ..core.spans import plain_spans
from ..engines.hf.given_answers import check_answer, end_tokens
from ..engines.hf.scored_model import ScoredModel
from ..engines.hf.teacher_forcing import traces_of
from ..files.formats import plain_values
from ..models.answer_text import AnswerText
from ..models.answer_tokens import AnswerTokenizer
from ..models.batches import checked_ids
from ..models.transcripts import Transcript
from .labelled import question_keys

# Records come out in the file's order, so answers are sorted by length this many batches at a time.
_BATCHES_PER_GROUP = 16
_LABELS = ("seed", "wrong", "correct")
COPIED_COLUMNS = ("id", "question_id", *_LABELS)


def scored_records(
    scored: ScoredModel,
    transcripts: Sequence[Transcript],
    batch_tokens: int,
    whole_trace: bool,
    spans: str | None,
) -> Iterator[dict[str, Any]]:
    """Yields a record for each transcript in turn. All are checked before any is scored."""
    answers = checked_answers(scored, transcripts)
    carried = list(_carried_over(transcripts))
    sizes = [len(answer.prompt) + len(answer.token_ids) for answer in answers]
    with tqdm(desc="Scoring", total=sum(sizes), unit="token") as bar:
        start = tokens = 0
        for end, size in enumerate(sizes, 1):
            tokens += size
            if tokens < _BATCHES_PER_GROUP * batch_tokens and end < len(sizes):
                continue
            traces = traces_of(scored, answers[start:end], batch_tokens)
            for index, trace in enumerate(traces, start):
                whole = {"trace": trace.to_dict()} if whole_trace else {}
                yield {**carried[index], **trace.summary(), **plain_spans(trace, spans), **whole}
            bar.update(tokens)
            start, tokens = end, 0


def checked_answers(scored: ScoredModel, transcripts: Sequence[Transcript]) -> list[Answer]:
    """The transcripts as answers that this model can read. Errors name the row."""
    anatomy, padding = scored.anatomy, scored.rule.padding
    tokenizer = AnswerTokenizer(scored.rule.tokenizer, end_tokens(anatomy), padding.pads)
    answers = []
    for logged in transcripts:
        name, reason = str(logged.row.place), logged.finish_reason
        stops = [] if logged.stop_string is None else [logged.stop_string]
        if isinstance(logged.response, AnswerText):
            ids = tokenizer.ids(logged.prompt, logged.response, reason == "stop" and not stops)
        else:
            ids = checked_ids(logged.response, f"The response of {name}", anatomy.vocabulary)
            ids = tokenizer.without_padding(ids)
        answer = check_answer(anatomy, padding, logged.prompt, ids, reason, name)
        answers.append(dataclasses.replace(answer, stop_strings=stops))
    return answers


def _carried_over(transcripts: Sequence[Transcript]) -> Iterator[dict[str, Any]]:
    """Each row's labels, and what shows which answers are to the same question."""
    rows = []
    for logged in transcripts:
        fields = {**logged.row.fields, "prompt": str(logged.prompt)}
        if "question" in logged.columns:  # the whole prompt has its context and history too
            del fields["question"]
        rows.append(dataclasses.replace(logged.row, fields=fields))
    for row, question in zip(rows, question_keys(rows) or (), strict=True):
        fields = {"line": row.place.number, "id": row.fields["id"] if row.has("id") else None}
        fields |= {name: row.fields[name] for name in _LABELS if name in row.fields}
        yield plain_values({**fields, "question_id": question})
