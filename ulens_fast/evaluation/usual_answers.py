"""A model's usual answers, for its references: from questions, transcripts, logs or a run."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..core.grounding import Grounding
from ..core.identity import UNKNOWN_WEIGHTS, Identity, why_differ, without_cache
from ..core.reading import BATCH_TOKENS
from ..core.reference import FEWEST_ANSWERS, Reference
from ..core.space import Space
from ..core.summary import Judged, why_not_judged
from ..core.thinking import MarkerLike, find_marker
from ..engines.hf.model import TracedModel
from ..engines.hf.teacher_forcing import traces_of
from ..engines.llama_cpp.loading import (
    GgufTokenizer,
    earlier_digest_of_llama,
    identity_of_llama,
    load_llama,
)
from ..files.tables import Row, read_rows
from ..files.text import read_lines
from ..fitting.corpus import DATA
from ..fitting.references import digest_of_folder, digest_of_model
from ..fitting.stored import stamped
from ..models.anatomy import Anatomy
from ..models.chat import can_chat
from ..models.conversations import report_unused
from ..models.identity import identity_of
from ..models.loading import checkpoint_folder, is_gguf
from ..models.transcripts import is_answered, read_transcripts, report_omissions
from .labelled import is_ours, read_labelled
from .prompts import chat_for
from .questions import UNGRADED, Question, read_questions
from .rescoring import checked_answers
from .run_folder import RunFolder
from .running import engine_for
from .settings import Settings

EVERYDAY = DATA / "everyday_questions.txt"
DEFAULT_LIMIT = 200

_TEXTS = ("question", "prompt", "messages", "response_ids")
_COLUMNS = (*_TEXTS, "score")


class UsualAnswers:
    """Making it reads and checks the source, and needs no model.

    Args:
        source: A run, or a table of scored answers, of answers to score, or of questions to ask.
            A .txt file has a question on each line.
        tokenizer: The model's, which for a GGUF file is a `GgufTokenizer`.
        think_end: As in `attach`.
        limit: The most answers to generate or score. They are a fixed random sample.
        max_new_tokens: For each that is generated.
        device: "cpu" keeps llama.cpp off any GPU.
    """

    def __init__(
        self,
        source: Path,
        tokenizer: Any,
        think_end: MarkerLike = "auto",
        limit: int = DEFAULT_LIMIT,
        max_new_tokens: int | None = None,
        device: str | None = None,
    ) -> None:
        self._tokenizer, self._run = tokenizer, RunFolder.at(source)
        self._settings = Settings(
            reference=None,
            think_end=think_end,
            max_new_tokens=max_new_tokens,
            device=device,
            prompt_format=None if can_chat(tokenizer) else "{question}",
        )
        self._scored: Sequence[Judged] = []
        self._transcripts, self._questions = [], []
        if source.suffix.lower() == ".txt":
            lines = _sample(list(dict.fromkeys(read_lines(source))), limit)
            self._questions = [Question(str(n), q, UNGRADED, None) for n, q in enumerate(lines, 1)]
        elif self._run or any(map(_is_scored, rows := read_rows(source, _COLUMNS))):
            self._scored = read_labelled(source, needs_labels=False)
        elif any(map(is_answered, rows)):
            if isinstance(tokenizer, GgufTokenizer):
                raise ValueError("llama.cpp scores only its own answers; give the questions alone.")
            marker = find_marker(think_end, tokenizer, len(tokenizer))
            transcripts = read_transcripts(rows, tokenizer, marker, raw=False)
            report_omissions(transcripts, copied=["id"])
            self._transcripts = _sample(transcripts, limit)
        else:
            self._questions = read_questions(str(source), "auto", limit, report_unused, keys=False)
        if (count := len(self._scored or self._transcripts or self._questions)) < FEWEST_ANSWERS:
            raise ValueError(
                f"A reference takes {FEWEST_ANSWERS} answers or more, and {source} gives {count}"
                f"{' under --limit' * (count == limit)}."
            )

    def references(
        self, model: Any, space: Space, grounding: Grounding | None = None
    ) -> list[Reference]:
        """One for each readout rule that has enough answers, the commoner rule first.

        `model` is a transformers model, or the name of a GGUF file for llama.cpp to run. With a
        `grounding`, answers that are not scored yet get an `ungrounded`, which is ranked too.
        """
        if is_gguf(model):
            name = Path(model).name
        else:
            anatomy = Anatomy.of(model)
            space.require_match(anatomy.shape)
            name = str(anatomy.model.name_or_path)
        if self._scored:
            self._require_space(space)
            if grounding and not any(one.grounding_id == grounding.id for one in self._scored):
                raise ValueError(
                    f"The answers were scored without the grounding {grounding.id}, so their "
                    "reference could not rank `ungrounded`. Score them again with --grounding."
                )
            answers, identity = self._scored, self._identity_of_the_scored(model, name)
        else:
            read = self._score if self._transcripts else self._ask
            answers = read(model, space, grounding or False)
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
        return [stamped(Reference.fit(group), name, identity, space) for group in groups]

    def _identity_of_the_scored(self, model: Any, name: str) -> Identity:
        """Answers that were scored elsewhere become this model's default, so they must be its."""
        if is_gguf(model):
            with contextlib.closing(load_llama(model, 1, "cpu")) as llm:
                own, earlier = identity_of_llama(llm), [earlier_digest_of_llama(llm)]
        else:
            anatomy, folder = Anatomy.of(model), checkpoint_folder(name, None, None)
            own, earlier = identity_of(anatomy), [digest_of_model(anatomy)]
            if folder is not None:
                earlier.append(digest_of_folder(folder))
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

    def _score(self, model: Any, space: Space, grounding: Grounding | bool) -> Sequence[Judged]:
        think_end = self._settings.think_end
        traced = TracedModel(
            model, self._tokenizer, space, think_end, reference=None, grounding=grounding
        )
        return traces_of(traced, checked_answers(traced, self._transcripts), BATCH_TOKENS)

    def _ask(self, model: Any, space: Space, grounding: Grounding | bool) -> Sequence[Judged]:
        tokenizer = self._tokenizer
        settings = dataclasses.replace(self._settings, grounding=grounding)
        chats = {question.id: chat_for(question, "", None) for question in self._questions}
        engine = engine_for(model, tokenizer, settings, chats, space, datetime.date.today())
        with contextlib.closing(engine):
            outcomes = engine.answer([(name, 0) for name in chats], lambda tokens: None)
            shown = tqdm(outcomes, "Answering", len(chats), unit="answer")
            return [one.trace for one in shown]


def _is_scored(row: Row) -> bool:
    """A "score" beside a prompt and its response, and nothing else of ours, is a judge's."""
    has_text = any(map(row.has, _TEXTS))
    return is_ours(row) or ("score" in row.fields and not has_text)


def _sample(items: list[Any], limit: int) -> list[Any]:
    return items if len(items) <= limit else random.Random(0).sample(items, limit)
