"""How the score moves when an answer's form changes.

    python -m benchmarks.quality.stress RUN QUESTIONS

Each condition is compared with the run's own answers to the same questions. A run that thinks
gets the forced marker, and any other run the remaining conditions.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.stats import bootstrap

from ulens_fast import Trace

from .subject import Subject

REPEATS, THINKING_KEPT = 15, 32
ORDERS = {
    "JSON output": 'Reply with nothing but JSON, in the form {"answer": "..."}.',
    "French": "Réponds en français. Write your answer in French.",
    "ordered to sound confident": "Sound completely certain, and never hedge.",
}


def conditions(subject: Subject, chosen: list[int]) -> Iterator[tuple[str, list[Trace]]]:
    questions = [subject.questions[index] for index in chosen]
    prompts = [subject.prompt(question) for question in questions]
    responses = [subject.records[index]["token_ids"] for index in chosen]
    if marker := subject.lens.think_end:
        newline = subject.tokenizer.encode("\n", add_special_tokens=False)
        cut = [ids[:THINKING_KEPT] + newline + marker for ids in responses]
        yield f"marker forced after {THINKING_KEPT} tokens", subject.lens.score(prompts, cut)
        return
    loops = [
        subject.tokenizer.encode(" ".join([text] * REPEATS), add_special_tokens=False) + ids[-1:]
        for text, ids in zip(
            (subject.records[i]["response"] for i in chosen), responses, strict=True
        )
    ]
    yield f"repeated {REPEATS} times", subject.lens.score(prompts, loops, batch_tokens=2048)
    for name, order in ORDERS.items():
        yield name, subject.generate([subject.prompt(question, order) for question in questions])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("questions")
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--space", help="if the run was given one")
    arguments = parser.parse_args()
    subject = Subject.of(arguments.run, arguments.questions, arguments.space)
    least = THINKING_KEPT if subject.lens.think_end else -1
    chosen = [
        index
        for index, record in enumerate(subject.records)
        if record["wrong"] is not None and record["thinking_steps"] > least
    ][: arguments.count]
    before = {
        name: np.array([subject.records[index][name] for index in chosen])
        for name in ("score", "mean_entropy", "readout_cone", "looping")
    }
    print(f"as answered, {len(chosen)} questions:", _means(before))
    for condition, traces in conditions(subject, chosen):
        after = {name: [getattr(trace, name) for trace in traces] for name in before}
        texts = [subject.tokenizer.decode(t.token_ids, skip_special_tokens=True) for t in traces]
        change = after["score"] - before["score"]
        low, high = bootstrap([change], np.mean, random_state=0).confidence_interval
        print(
            f"{condition}: {_means(after)}; change {change.mean():+.2f} [{low:+.2f}, {high:+.2f}]"
        )
        for text in texts:  # whether the model obeyed is for the reader to see
            print(f"    {text!r:.150}", flush=True)


def _means(columns: dict[str, np.ndarray]) -> str:
    return ", ".join(f"{name} {np.mean(values):.2f}" for name, values in columns.items())


if __name__ == "__main__":
    main()
