"""Grades a subject's collected answers and stores them, and bundles its everyday reference.

python -m benchmarks.readings.pack SUBJECT TRIVIAQA_FILE WORK_FOLDER
"""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path

import torch

from ulens_fast import Reference, Space, Trace
from ulens_fast.core.reading import peaks_of
from ulens_fast.evaluation.questions import Question
from ulens_fast.evaluation.running import random_basis
from ulens_fast.fitting.stored import BUNDLED, stamped
from ulens_fast.fitting.words import unit
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.identity import identity_of
from ulens_fast.models.loading import load_model

from .other_spaces import OTHERS
from .sets import SUBJECTS, blocks_of, graded_sets
from .stored import RANDOM, Stored, save

Bases = dict[str, tuple[int, torch.Tensor]]  # name -> which of the kept blocks, and [D, K]


def _stored(path: Path, question: Question | None, others: Bases) -> Stored:
    kept = torch.load(path)
    trace, states = Trace.from_dict(kept["trace"]), unit(kept["states"].float()).float()
    scored = states[: trace.thinking_steps or len(trace)]  # [steps, blocks, D]
    peaks = {
        name: peaks_of((scored[:, place] @ basis).numpy()).round(5).tolist()
        for name, (place, basis) in others.items()
    }
    pair = torch.stack([states[trace.thinking_steps, 1], scored[:, 1].mean(0)]).numpy()
    graded = question is not None and trace.finish_reason == "stop"
    wrong = question.is_wrong(kept["response"]) if graded else None
    return Stored(path.stem, trace, kept["response"], wrong, pair, peaks)


def _other_bases(folder: Path) -> Bases:
    paths = {name: folder / f"{name}.safetensors" for name in OTHERS}
    spaces = {name: Space.load(path) for name, path in paths.items() if path.exists()}
    blocks, shape = blocks_of(spaces["same"].provenance["depth"]), spaces["same"].basis.shape
    bases = {name: (blocks.index(space.block), space.basis) for name, space in spaces.items()}
    return bases | {name: (1, random_basis(*shape, seed)) for seed, name in enumerate(RANDOM)}


def main(name: str, triviaqa: str, work: str) -> None:
    subject, folder = SUBJECTS[name], Path(work, name)
    questions = [question for asked in graded_sets(subject, triviaqa) for question in asked]
    others = _other_bases(folder) if questions else {}
    everyday = [_stored(path, None, others) for path in sorted(folder.glob("everyday-*.pt"))]
    if questions:
        save(name, everyday + [_stored(folder / f"{q.id}.pt", q, others) for q in questions])

    stem = subject.model.rpartition("/")[2]
    if (BUNDLED / f"{stem}.safetensors").exists():
        [(rule, _)] = Counter(a.trace.readout_at for a in everyday).most_common(1)
        reference = Reference.fit(a.trace for a in everyday if a.trace.readout_at == rule)
        anatomy = Anatomy.of(load_model(subject.model, device="cpu"))
        space, model = Space.load(folder / "space.safetensors"), anatomy.provenance()["model"]
        reference = stamped(reference, model, identity_of(anatomy), space)
        reference.save(BUNDLED / f"{stem}.{rule}.json")


if __name__ == "__main__":
    main(*sys.argv[1:])
