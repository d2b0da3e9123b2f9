"""Answers some sets, and writes the label and signals of each answer or span to results/.

    python -m benchmarks.grounding.collect DATA WORK MODEL SET[:PASSAGES]... [--gguf FILE] [--dev]

DATA holds squad2.jsonl and nq.jsonl, whose rows have an id, a group (the passage's), the passage,
the question and a list of answers. SQuAD's have an article and a part, "dev" or "test", too.
The traces are kept in WORK, from which it resumes.
"""

from __future__ import annotations

import argparse
import datetime
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ulens_fast import Span, Trace
from ulens_fast.core.flags import WRAPPING_TAGS
from ulens_fast.core.spans import answer_range, answer_start, steps_of
from ulens_fast.evaluation.prompts import Prompter

from ..answering import traces_in, write_table
from .engines import LlamaCpp, Transformers
from .extraction import Extraction
from .figures import RESULTS
from .sets import SETS, Set, Task, label, words

_TODAY = datetime.date(2026, 12, 31)  # some templates print it
_SPECIAL_TOKEN = re.compile(r"<\|.*?\|>")
_NAME_OR_NUMBER = re.compile(r"(?<=\w )[A-Z]\w+|(?<=\w )\d[\d,]*")


def rivals(trace: Trace, steps: slice, prefix: str = "") -> dict[str, float]:
    """The signals that log-probabilities give for some steps."""
    entropy, surprise = trace.entropy[steps], -trace.logprob[steps]
    assert trace.top_logprob is not None
    signals = {
        "mean_entropy": entropy.mean(),
        "max_entropy": entropy.max(),
        "sum_entropy": entropy.sum(),
        "first_entropy": entropy[0],
        "mean_nll": surprise.mean(),
        "max_nll": surprise.max(),
        "sum_nll": surprise.sum(),
        "self_certainty": trace.self_certainty[steps].mean(),
        "deepconf": trace.top_logprob[steps].mean(),
        "length": len(entropy),
    }
    return {prefix + name: value for name, value in signals.items()}


def rows_of(task: Task, trace: Trace, how: Set) -> Iterator[dict[str, Any]]:
    """An answer with no text, or without a sentence for each question, gives none."""
    if isinstance(task, Extraction):
        for span in trace.spans("json"):
            key = next((key for key in span.path[::-1] if isinstance(key, str)), None)
            if (kind := task.label(key, span.text)) != "other key":
                claimed = "" if "null" in kind else span.text
                yield _of_span(task.name, kind, claimed, task.prompt, trace, span)
    elif how.together > 1:
        if len(spans := trace.spans("sentence")) == len(task.answers):
            for span, answers in zip(spans, task.answers, strict=True):
                kind, claimed = label(span.text, answers), _NAME_OR_NUMBER.findall(span.text)
                prompt = task.chat[-1]["content"]
                yield _of_span(task.group, kind, " ".join(claimed), prompt, trace, span)
    else:
        said = "".join(trace.tokens)[slice(*answer_range(trace))]
        said = WRAPPING_TAGS.sub("", _SPECIAL_TOKEN.sub("", said)).strip()
        if words(said):
            yield _of_answer(task.group, label(said, task.answers[0]), trace)


def _of_answer(group: str, kind: str, trace: Trace) -> dict[str, Any]:
    start = answer_start(trace)[0]
    row = {"group": group, "label": kind, "ungrounded": trace.ungrounded}
    row |= rivals(trace, slice(start, None))
    without_end = rivals(trace, slice(start, max(len(trace) - 1, start + 1)), "no_end_")
    row |= {name: value for name, value in without_end.items() if "mean" in name or "max" in name}
    return row | (rivals(trace, slice(None), "with_thinking_") if trace.thinking_steps else {})


def _of_span(
    group: str, kind: str, claimed: str, prompt: str, trace: Trace, span: Span
) -> dict[str, Any]:
    [steps] = steps_of(trace.tokens, [(span.start, span.end)])
    not_in_prompt = int(not set(words(claimed)) <= set(words(prompt)))
    ours = {"ungrounded": span.ungrounded, "doubt": span.doubt, "not_in_prompt": not_in_prompt}
    return {"group": group, "label": kind, **ours, **rivals(trace, steps)}


def collect(engine: Any, how: Set, groups: list[list[Task]], work: Path, table: Path) -> None:
    """`work` is the file of traces."""
    done, thinks = traces_in(work), dict.fromkeys(("thinking", "enable_thinking"), how.thinking)
    prompter = Prompter(engine.tokenizer, _TODAY, thinks)
    left = [{t.name: prompter.ids(t.chat) for t in group if t.name not in done} for group in groups]
    work.parent.mkdir(parents=True, exist_ok=True)
    with work.open("a") as file:
        answers = engine.answer(list(filter(None, left)), how)
        for name, trace in tqdm(answers, work.stem, sum(map(len, left)), mininterval=30):
            print(json.dumps([name, trace.to_dict()]), file=file, flush=True)
            done[name] = trace
    rows = [row for group in groups for t in group for row in rows_of(t, done[t.name], how)]
    write_table(table, [row for row in rows if row["ungrounded"] is not None])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("model")
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--gguf", help="a Q4_K_M file of the model, for llama.cpp")
    parser.add_argument("--dev", action="store_true", help="tables but declines' go to WORK")
    given = parser.parse_args()
    engine = LlamaCpp(given.model, given.gguf) if given.gguf else Transformers(given.model)
    model = re.sub("(?i)-instruct$", "", Path(given.model).name)
    for name, _, count in (one.partition(":") for one in given.sets):
        groups = list(SETS[name].groups(given.data, "dev" if given.dev else "test"))
        stem = f"{model}.{name}{'-gguf' if given.gguf else ''}{'-dev' if given.dev else ''}"
        table = (given.work if given.dev and name != "declines" else RESULTS) / f"{stem}.csv"
        chosen = groups[: int(count)] if count else groups
        collect(engine, SETS[name], chosen, given.work / f"{stem}.jsonl", table)


if __name__ == "__main__":
    main()
