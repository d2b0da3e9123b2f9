"""Answers named chats with `RaggedDecoder`, resumably, and keeps tables of the results."""

from __future__ import annotations

import csv
import datetime
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ulens_fast import Trace
from ulens_fast.core.scorer import Keywords
from ulens_fast.engines.hf.decoder import Sampling
from ulens_fast.engines.hf.model import TracedModel
from ulens_fast.evaluation.questions import Prompter
from ulens_fast.models.chat import Message
from ulens_fast.models.loading import load_model, load_tokenizer

from .readings.ragged import RaggedDecoder

Chats = dict[str, list[Message]]  # by name; what their prompts share is read once
_TODAY = datetime.date(2026, 12, 31)  # some templates print it


def traces_in(path: Path) -> dict[str, Trace]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {name: Trace.from_dict(trace) for name, trace in map(json.loads, lines)}


def answer(
    model: str, sets: Iterable[Chats], path: Path, budget: int, temperature: float = 0
) -> dict[str, Trace]:
    """Name -> trace, for every chat. Sampling is from the 50 likeliest tokens."""
    tokenizer, done = load_tokenizer(model), traces_in(path)
    prompter = Prompter(tokenizer, _TODAY)
    left = [
        {name: prompter.ids(chat) for name, chat in chats.items() if name not in done}
        for chats in sets
    ]
    if any(left):
        traced = TracedModel(load_model(model, device="cpu"), tokenizer, Keywords(deepconf=True))
        decoder = RaggedDecoder(traced, list(traced.blocks), budget, Sampling(temperature, 50))
        answers = decoder.answer(filter(None, left), at_once=64)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            for name, trace, _ in tqdm(answers, total=sum(map(len, left)), mininterval=30):
                print(json.dumps([name, trace.to_dict()]), file=file, flush=True)
                done[name] = trace
    return done


def write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    """As CSV, with numbers cut to four figures."""
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(rows[0])
        for row in rows:
            table.writerow(
                f"{v:.4g}" if isinstance(v, (float, np.floating)) else v for v in row.values()
            )


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
