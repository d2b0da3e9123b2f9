"""A model's usual answers, for its references: from questions, transcripts, logs or a run."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from tqdm.auto import tqdm

from ..core.grounding import Grounding
from ..core.identity import UNKNOWN_WEIGHTS, Identity, why_differ, without_cache
from ..core.reading import BATCH_TOKENS
from ..core.reference import FEWEST_ANSWERS, Reference
from ..core.space import Space
from ..core.summary import Judged, why_not_judged
from ..engines.hf.teacher_forcing import traces_of
from ..files.logs import read_log
from ..files.tables import Row
from ..files.text import read_lines
from ..fitting.corpus import DATA
from ..fitting.stored import stamped
from ..models.chat import can_chat
from ..models.conversations import report_unused
from ..models.transcripts import is_answered, read_transcripts, report_omissions
from .engines import local_engine
from .labelled import is_ours, read_labelled
from .opening import LocalModel, TransformersModel
from .questions import UNGRADED, Question, chat_for, read_questions
from .rescoring import checked_answers
from .run_folder import RunFolder

EVERYDAY = DATA / "everyday_questions.txt"
DEFAULT_LIMIT = 200

_TEXTS = ("question", "prompt", "messages", "response_ids")
_COLUMNS = (*_TEXTS, "score")
_Item = TypeVar("_Item")


class UsualAnswers:
    """Making it reads and checks the source, and loads no weights.

    Args:
        source: A run, or a table of scored answers, of answers to score, or of questions to ask.
            A .txt file has a question on each line.
        model: Its `limit` is the most answers to generate or score, as a fixed random sample.
    """

    def __init__(self, source: Path, model: LocalModel) -> None:
        self._model, self._run, self._everyday = model, RunFolder.at(source), source == EVERYDAY
        limit, marker = model.settings.limit or DEFAULT_LIMIT, model.marker
        self._scored: Sequence[Judged] = []
        self._transcripts, self._questions = [], []
        if source.suffix.lower() == ".txt":
            lines = _sample(list(dict.fromkeys(read_lines(source))), limit)
            self._questions = [Question(str(n), q, UNGRADED, None) for n, q in enumerate(lines, 1)]
        elif self._run or any(map(_is_scored, rows := read_log(source, _COLUMNS))):
            self._scored = read_labelled(source, needs_labels=False)
        elif any(map(is_answered, rows)):
            if not isinstance(model, TransformersModel):
                raise ValueError("llama.cpp scores only its own answers; give the questions alone.")
            transcripts = read_transcripts(rows, model.tokenizer, marker, raw=False)
            report_omissions(transcripts, copied=["id"])
            self._transcripts = _sample(transcripts, limit)
        else:
            self._questions = read_questions(str(source), "auto", limit, report_unused, keys=False)
        if (count := len(self._scored or self._transcripts or self._questions)) < FEWEST_ANSWERS:
            given = f"{count} under --limit" if count == limit else count
            raise ValueError(
                f"A reference takes {FEWEST_ANSWERS} answers or more, and {source} gives {given}."
            )

    def references(self, space: Space, grounding: Grounding | None = None) -> list[Reference]:
        """One for each readout rule that has enough answers, the commoner rule first.

        With a `grounding`, answers that have no scores yet get an `ungrounded`, to be ranked too.
        """
        model = self._model
        if isinstance(model, TransformersModel):
            space.require_match(model.anatomy.shape)
            name = str(model.anatomy.model.name_or_path)
        else:
            name = Path(model.source).name
        if self._scored:
            self._require_space(space)
            if grounding and not any(one.grounding_id == grounding.id for one in self._scored):
                raise ValueError(
                    f"The answers were scored without the grounding {grounding.id}, so their "
                    "reference could not rank `ungrounded`. Score them again with --grounding."
                )
            answers, identity = self._scored, self._identity_of_the_scored()
        else:
            answers = self._traces(space, grounding)
            identity = Identity.of(answers[0])
        rules = Counter(a.readout_at for a in answers if not why_not_judged(a, cut_off=True))
        groups = [
            [answer for answer in answers if answer.readout_at == rule]
            for rule, count in rules.most_common()
            if count >= FEWEST_ANSWERS
        ]
        if not groups:
            flags = dict(Counter(flag for answer in answers for flag in answer.flags))
            raise ValueError(
                f"A reference takes {FEWEST_ANSWERS} unflagged answers under one readout rule. "
                f"Of these {len(answers)}, {dict(rules)} can be used, and the flags are {flags}."
            )
        fitted = (stamped(Reference.fit(group), name, identity, space) for group in groups)
        return [dataclasses.replace(one, everyday=self._everyday) for one in fitted]

    def _identity_of_the_scored(self) -> Identity:
        """Answers that were scored elsewhere become this model's default, so they must be its."""
        own, earlier = self._model.identities()
        sources = set(map(Identity.of, self._scored))
        # Only the header of an earlier release's run says whose it is.
        if self._run is not None and self._run.model.weights not in earlier:
            sources.add(Identity(self._run.model.weights or UNKNOWN_WEIGHTS, own.quantization))
        for weights, quantization in sources:
            # A server may have quantized its cache, which the model that is loaded here cannot.
            if difference := why_differ(Identity(weights, without_cache(quantization)), own):
                raise ValueError(
                    f"The answers are from another model than this one: {difference}. Give the "
                    "--model that they came from."
                )
        recorded = (answer.quantization for answer in self._scored if answer.weights)
        return own._replace(quantization=next(recorded, own.quantization))

    def _require_space(self, space: Space) -> None:
        known = {None, space.id}
        if self._run and (own := self._run.space) and own.sketch.matches(space.sketch):
            known.add(own.id)
        if others := {answer.space_id for answer in self._scored} - known:
            raise ValueError(
                f"The answers are from space {others.pop()}, and not {space.id}. Give theirs as "
                "--space, or the --model, --words and --block that it was fitted with."
            )

    def _traces(self, space: Space, grounding: Grounding | None) -> Sequence[Judged]:
        """Scores the transcripts, or asks the questions."""
        model = self._model
        model.settings = dataclasses.replace(
            model.settings,
            space=space,
            reference=None,
            grounding=grounding or False,
            prompt_format=None if can_chat(model.tokenizer) else "{question}",
        )
        if self._transcripts and isinstance(model, TransformersModel):
            traced = model.traced()
            return traces_of(traced, checked_answers(traced, self._transcripts), BATCH_TOKENS)
        chats = {question.id: chat_for(question, "", None) for question in self._questions}
        with contextlib.closing(local_engine(model, chats, datetime.date.today())) as engine:
            outcomes = engine.answer([(name, 0) for name in chats], lambda tokens: None)
            return [one.trace for one in tqdm(outcomes, "Answering", len(chats), unit="answer")]


def _is_scored(row: Row) -> bool:
    """A "score" beside a prompt and its response, and nothing else of ours, is a judge's."""
    has_text = any(map(row.has, _TEXTS))
    return is_ours(row) or ("score" in row.fields and not has_text)


def _sample(items: list[_Item], limit: int) -> list[_Item]:
    return items if len(items) <= limit else random.Random(0).sample(items, limit)
