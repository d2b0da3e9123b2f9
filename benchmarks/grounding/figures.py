"""Prints the tables of docs/grounding-results.md from results/. It needs no model.

python -m benchmarks.grounding.figures
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from ulens_fast.evaluation.ranking import compare
from ulens_fast.view.report_text import estimate

from ..answering import read_table

RESULTS = Path(__file__).parent / "results"
MODELS = ("SmolLM2-1.7B", "SmolLM2-360M", "granite-3.3-2b", "SmolLM3-3B")

_BAD = ("wrong", "invented", "misread", "false null")
_DECLINES = ("bare decline", "longer decline", "false decline")
_NOT_RIVALS = ("group", "label", "ungrounded", "doubt", "not_in_prompt")
_ANSWERS = {
    "squad": "SQuAD 2.0, one passage",
    "sure": "The half of those with the least entropy",
    "four": "The same questions, among four passages",
    "sampled": "One passage, sampled at temperature 0.7",
    "squad-gguf": "One passage, a Q4_K_M file in llama.cpp",
    "chat": "One passage, answered in sentences",
    "nq": "Natural Questions",
    "thinking": "SQuAD 2.0, with thinking",
}
_SPANS = {"json": "All JSON values", "sentences": "The sentences of a list of answers"}
_KINDS_OF_VALUE = ("invented", "misread", "false null", "supported", "true null")
_VALUE_LIMIT, _DOUBT_LIMIT = -2, 1.5  # chosen on the development part


@dataclass(frozen=True)
class Results:
    """The columns of one file, with a row for each answer or span."""

    columns: dict[str, Any]

    @classmethod
    def load(cls, model: str, name: str) -> Results | None:
        if name == "sure":
            return (whole := cls.load(model, "squad")) and whole.claims().surest_half()
        if not (path := RESULTS / f"{model}.{name}.csv").exists():
            return None
        rows = read_table(path)
        kinds = {key: str if key in ("group", "label") else float for key in rows[0]}
        return cls({key: np.array([row[key] for row in rows], kind) for key, kind in kinds.items()})

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    @property
    def bad(self) -> Any:
        return np.isin(self["label"], _BAD)

    def where(self, kept: Any) -> Results:
        return Results({name: column[kept] for name, column in self.columns.items()})

    def claims(self) -> Results:
        return self.where(~np.isin(self["label"], _DECLINES))

    def surest_half(self) -> Results:
        return self.where(self["mean_entropy"] <= np.median(self["mean_entropy"]))

    def against_the_best_rival(self) -> list[str]:
        """The cells of `_HEADINGS`. The rival is chosen in hindsight, on these very rows."""
        rivals = [name for name in self.columns if name not in _NOT_RIVALS]
        best = max(rivals, key=lambda name: roc_auc_score(self.bad, self[name]))
        signals = {name: self[name] for name in ("ungrounded", best)}
        ours, theirs = (one["auroc"] for one in compare(signals, self.bad, self["group"]).values())
        counts = [str(len(self.bad)), str(self.bad.sum())]
        aurocs = [f"{100 * one['value']:.1f}" for one in (ours, theirs)]
        return [*counts, *aurocs, estimate(theirs["lead"], theirs["lead_interval"], "+")]


_HEADINGS = ("Model", "Count", "Bad", "`ungrounded`", "Best rival", "Lead")


def _each(name: str) -> Iterator[tuple[str, Results]]:
    return ((model, found) for model in MODELS if (found := Results.load(model, name)))


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def leads(heading: str, titles: dict[str, str]) -> str:
    rows = [
        [title, model, *found.claims().against_the_best_rival()]
        for name, title in titles.items()
        for model, found in _each(name)
    ]
    return _table([heading, *_HEADINGS], rows)


def recipes() -> str:
    """The share of each kind of value that a rule holds back."""
    rows = []
    for model, found in _each("json"):
        over, absent = found["ungrounded"] > _VALUE_LIMIT, found["not_in_prompt"] > 0
        rules = {
            f"`ungrounded > {_VALUE_LIMIT}`": over,
            f"`doubt > {_DOUBT_LIMIT}`": found["doubt"] > _DOUBT_LIMIT,
            "Its words are not all in the prompt": absent,
            f"`ungrounded > {_VALUE_LIMIT}`, or words not in the prompt": over | absent,
        }
        kinds = [found["label"] == kind for kind in _KINDS_OF_VALUE] + [found.bad, ~found.bad]
        rows.append([model, "How many there are", *(str(kind.sum()) for kind in kinds)])
        for title, held in rules.items():
            rows.append([model, title, *(f"{held[kind].mean():.0%}" for kind in kinds)])
    kinds_of_value = map(str.capitalize, _KINDS_OF_VALUE)
    return _table(["Model", "Rule", *kinds_of_value, "All bad", "All good"], rows)


def span_rivals() -> str:
    """The AUROC of what else a span could be judged by."""
    rows = []
    for name, title in _SPANS.items():
        for model, every in _each(name):
            found = every.claims()
            ours, absent = found["ungrounded"], found["not_in_prompt"]
            signals = ours, found["doubt"], absent, ours + ours.std() * absent
            rows.append(
                [title, model, *(f"{100 * roc_auc_score(found.bad, s):.1f}" for s in signals)]
            )
    return _table(["Spans", "Model", "`ungrounded`", "`doubt`", "Not in the prompt", "Both"], rows)


def _held_back(found: Results, kinds: Sequence[str], usual: Results) -> Iterator[list[str]]:
    """Each kind's count, and its share over the median of the bad ones among the `usual`."""
    over = found["ungrounded"] > np.median(usual["ungrounded"][usual.bad])
    for kind in kinds:
        if (chosen := found["label"] == kind).any():
            yield [kind.capitalize(), str(chosen.sum()), f"{over[chosen].mean():.0%}"]


def declines() -> str:
    rows = [
        [model, *cells]
        for model, found in _each("declines-dev")
        for cells in _held_back(found, (*_DECLINES, "right"), found)
    ]
    return _table(["Model", "Answer", "Count", "Held back"], rows)


def longer_declines() -> str:
    usual = dict(_each("chat"))  # the same prompts, answered freely
    rows = [
        [model, *cells]
        for model, found in _each("longer-declines")
        for cells in _held_back(found, ("quoting remark", "remark", "guess"), usual[model])
    ]
    return _table(["Model", "After the decline", "Count", "Held back"], rows)


def tables() -> list[str]:
    return [
        leads("Questions", _ANSWERS),
        declines(),
        longer_declines(),
        leads("Spans", _SPANS),
        span_rivals(),
        recipes(),
    ]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
