"""Running an evaluation: this process's share of the questions, asked, graded and stored."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import json
import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from ..core.reader import project
from ..engines import is_llama
from ..extras import require_extra
from ..files.formats import pack_floats, plain_values, write_atomically
from ..files.text import read_text
from ..fitting.words import lowdin
from ..models.anatomy import Anatomy
from ..models.conversations import report_unused
from ..models.loading import is_gguf, this_process
from . import grading
from .engines import Chats, Engine, Outcome, Refusal, local_engine
from .opening import open_model
from .questions import INSTRUCTIONS, UNGRADED, Question, chat_for, digest_of, read_questions
from .report import report_for
from .run_folder import Key, RunFolder
from .server import Address, ServerEngine, is_url
from .settings import Settings

if TYPE_CHECKING:
    from llama_cpp import Llama
    from transformers import PreTrainedTokenizerBase

DEFAULT_FOLDER = Path("ulens-eval")

# The settings that decide a run's answers, and so must not change when it resumes.
_DECISIVE = (
    "revision",
    "seeds",
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "chat_template_kwargs",
    "prompt_format",
    "think_end",
    "block",
    "grader",
    "trace",
    "dtype",
)
_GRADED = {
    "choice": "graded as multiple choice",
    "short": "graded as short answers",
    "math": "graded as maths",
    UNGRADED: 'with no "answer" to grade by',
}


def run(
    model: str | os.PathLike[str] | torch.nn.Module | Llama,
    data: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    **settings: object,
) -> dict[str, Any] | None:
    """Asks a model some questions, grades its answers, and reports how well scores rank them.

    This is `ulens-fast eval`. Each answer is stored as it ends, and the same call resumes.

    Args:
        model: A Hub name, a folder, a .gguf file, a loaded model of transformers or llama.cpp, or
            the URL of a server that has the plugin.
        data: A file of questions, or a benchmark's name such as "triviaqa".
        output: The run's folder. By default, ulens-eval/MODEL-DATA.
        tokenizer: By default the model's own.
        **settings: The command's options, such as `limit=200` or `max_new_tokens=64`.

    Returns:
        The report. Under a launcher, only the process that finishes last gets it.

    Example:
        report = evaluation.run("HuggingFaceTB/SmolLM2-360M-Instruct", "questions.csv", "run")
        print(report["verdict"]["best"], report["left_out"]["raw"]["ulens"]["auroc"])
    """
    evaluation = Evaluation(model, os.fspath(data), Settings.of(settings), output, tokenizer)
    return evaluation.report() if evaluation.answer() else None


class Evaluation:
    """One model on one set of questions. Making it checks the questions, and loads no model."""

    def __init__(
        self,
        model: str | os.PathLike[str] | torch.nn.Module | Llama,
        data: str,
        settings: Settings,
        output: str | os.PathLike[str] | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        parent: Path = DEFAULT_FOLDER,
    ) -> None:
        """Without an `output`, the run's folder is named after the model and data, in `parent`."""
        require_extra("eval", "scipy")
        self._model: str | Llama = os.fspath(model) if isinstance(model, os.PathLike) else model
        self._tokenizer, self._settings, self._unused = tokenizer, settings, list[str]()
        loading = settings.revision, settings.dtype, settings.device
        if not isinstance(self._model, str) and loading != (None, "auto", None):
            raise ValueError("revision, dtype and device are for a model that is given by name.")
        self._name = _name_of(self._model)
        short = self._name.partition("//")[2] if is_url(self._model) else Path(self._name).name
        default = re.sub(r"[^\w.-]", "_", f"{short or 'model'}-{Path(data).stem}")
        self.folder = parent / default if output is None else Path(output)
        found = read_questions(data, settings.grader, settings.limit, self._unused.extend)
        self._questions = {question.id: question for question in found}
        if any(question.grader in ("short", "math") for question in found):
            require_extra("eval", "math_verify")

    def answer(self) -> bool:
        """Answers this process's share. Returns whether it falls to this process to report."""
        stored, process, system = RunFolder(self.folder), this_process(), self._system_prompt()
        if process.rank == 0:
            self._describe()
        settings, given = self._resuming(stored), self._given_settings(system)
        given["space"] = settings.space.id if settings.space and self._settings.space else None
        stored.require_settings(given)
        work = [(name, seed) for seed in self._settings.seeds for name in self._questions]
        done = stored.done()
        mine = [key for key in work[process.rank :: process.world_size] if key not in done]
        finished = len(done) == len(work)
        if not mine and not (finished and process.rank == 0):
            return False

        instruction, today = settings.instruction, stored.started
        chats = {name: chat_for(q, instruction, system) for name, q in self._questions.items()}
        try:
            engine = self._engine(settings, chats, today)
        except OSError:
            if not finished:
                raise
            note = f"{self._name!r} cannot be loaded, so this reports on the model as it was."
            print(note, file=sys.stderr)
            return True
        with contextlib.closing(engine):
            # For a finished run too, since the weights under its model's name may be new.
            identity = {**given, **engine.identity, "space_id": engine.space.id}
            stored.begin(identity, len(work), today, engine.space, engine.grounding)
            return finished or self._fill(stored, engine, mine, chats, len(work))

    def report(self) -> dict[str, Any]:
        """The finished run's report, which is also saved. Labels of one class raise ValueError."""
        report = report_for(self.folder)
        write_atomically(self.folder / "report.json", f"{json.dumps(report, indent=1)}\n".encode())
        return report

    def _fill(
        self, stored: RunFolder, engine: Engine, keys: list[Key], chats: Chats, total: int
    ) -> bool:
        # A question that stands twice in the file is one question to every statistic.
        firsts: dict[str, str] = {}
        same_as = {name: firsts.setdefault(repr(chat), name) for name, chat in chats.items()}
        completed = False
        with _Progress(total, len(stored.done()), shown=this_process().rank == 0) as progress:
            for outcome in engine.answer(keys, progress.add_tokens):
                question = self._questions[outcome.key[0]]
                if isinstance(outcome, Refusal):
                    note = f"Stored as unfinished, with no score: {outcome.reason!r}"
                    progress.write(note, file=sys.stderr)
                record = _record_of(question, outcome, self._settings.trace)
                completed |= stored.add({**record, "question_id": same_as[question.id]})
                progress.update(len(stored.done()) - progress.n)
        return completed

    def _resuming(self, stored: RunFolder) -> Settings:
        """They take the run's own space and grounding, so that no refit keeps it from resuming."""
        space, grounding, kept = self._settings.space, self._settings.grounding, stored.space
        if space is None or (kept and kept.sketch.matches(space.sketch)):
            space = kept
        if grounding is True:
            grounding = stored.grounding or True
        return dataclasses.replace(self._settings, space=space, grounding=grounding)

    def _engine(self, settings: Settings, chats: Chats, today: datetime.date) -> Engine:
        if is_url(self._model):
            return ServerEngine(Address.of(self._model), self._settings, chats)
        if settings.extra_body:
            raise ValueError("extra_body goes in a server's requests, and this model is no server.")
        return local_engine(open_model(self._model, settings, self._tokenizer), chats, today)

    def _given_settings(self, system: str | None) -> dict[str, object]:
        """The settings that are known before the model loads."""
        questions, instruction = list(self._questions.values()), self._settings.instruction
        return {
            # A server names its own model, and may have moved when a run resumes.
            **({} if is_url(self._model) else {"model": self._name}),
            **{name: getattr(self._settings, name) for name in _DECISIVE},
            "system": system,
            "instructions": {
                grader: INSTRUCTIONS[grader] if instruction is None else instruction
                for grader in sorted({question.grader for question in questions})
            },
            "grader_version": grading.VERSION,
            "question_count": len(questions),
            "questions": digest_of(questions),
        }

    def _system_prompt(self) -> str | None:
        if (name := self._settings.system_file) is None:
            return self._settings.system
        if not (os.path.exists(name) or is_url(self._model) or is_gguf(self._name)):
            from transformers.utils import cached_file

            name = cached_file(self._name, name, revision=self._settings.revision)
        return read_text(Path(name))

    def _describe(self) -> None:
        questions = self._questions.values()
        counts = Counter(_GRADED[UNGRADED if q.answer is None else q.grader] for q in questions)
        graded = ", ".join(f"{count} {treatment}" for treatment, count in counts.items())
        print(f"Questions: {graded}. Answers go to {str(self.folder)!r}.", file=sys.stderr)
        report_unused(self._unused)


def _name_of(model: str | Llama) -> str:
    """What messages call a model, a file or a server. It holds no password."""
    if isinstance(model, str):
        return Address.of(model).shown if is_url(model) else model
    return str(model.model_path if is_llama(model) else Anatomy.of(model).model.name_or_path)


def _record_of(question: Question, outcome: Outcome | Refusal, traced: bool) -> dict[str, object]:
    """The answer as plain JSON values, graded if it has a key, and with its trace if `traced`."""
    record: dict[str, object] = {
        "id": question.id,
        "seed": outcome.key[1],
        "question": question.text,
        "answer": question.answer,
        "response": "",
    }
    if question.answer is not None:
        record["wrong"] = None
    if isinstance(outcome, Refusal):  # it stands as an unfinished answer with no token or score
        nothing = {"score": None, "finish_reason": "aborted", "baselines": {"length": 0}}
        return {**record, **nothing, "refused": outcome.reason}
    trace, record["response"] = outcome.trace, outcome.response
    if question.answer is not None and trace.finish_reason == "stop":
        record["wrong"] = question.is_wrong(outcome.response)
    record |= {**trace.summary(), "token_ids": trace.token_ids.tolist()}
    if (state := outcome.state) is not None:
        control = project(torch.tensor(state)[None], random_basis(len(state), len(trace.names)))
        record |= {"random_cone": plain_values(control.cone.item()), "state": pack_floats(state)}
    record |= {"prompt_tokens": outcome.prompt_tokens, "seconds": round(outcome.seconds, 4)}
    if traced:
        record["trace"] = trace.to_dict()
    return record


@functools.cache
def random_basis(width: int, directions: int, seed: int = 0) -> torch.Tensor:
    """[D, K], uniform over orthonormal bases."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randn(directions, width, generator=generator)
    return lowdin(drawn, ["random"] * directions).contiguous()


class _Progress(tqdm):
    """Counts tokens too, since a batch that thinks may take long to finish its first answer."""

    def __init__(self, total: int, done: int, shown: bool) -> None:
        self._tokens = 0
        options = {"unit": "answer", "smoothing": 0, "mininterval": 1, "miniters": 0}
        super().__init__(desc="Answering", total=total, initial=done, disable=not shown, **options)

    def add_tokens(self, count: int) -> None:
        self._tokens += count
        self.set_postfix_str(f"{self._tokens:,} tokens", refresh=False)
        self.update(0)
