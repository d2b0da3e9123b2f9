"""How often the graders disagree with a reading of real responses.

    python -m benchmarks.quality.grading generate MODEL QUESTIONS --limit N >> RESPONSES
    python -m benchmarks.quality.grading compare [RESPONSES] [--control OLD_GRADERS.py]

Between the two, give each row a "label": true, false, or null where the response settles on no
answer. Label before seeing any grade, and read the "held_out" rows only once the graders are final.

results/grading.jsonl has greedy responses of SmolLM2-Instruct models, in bfloat16 on a CPU, less
those that were cut off: 118 to TriviaQA (1.7B), 60 and 41 to ARC-Easy (1.7B and 135M), and 35 and
33 to GSM8K (1.7B and 360M). The model that wrote the graders labelled each, or the end of a long
sum, before seeing any grade. A third were for tuning. Some rules are newer than most of that
reading: one, for prose inside a box, turns a None into a False that agrees with the label, and the
others change no count. Those on run-ons, units and mentions in passing change no grade in either
split. The control is `git show d1a48c8:ulens_fast/evaluation/graders.py`.
"""

from __future__ import annotations

import argparse
import json
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from ulens_fast.evaluation.grading import GRADERS, grade_for
from ulens_fast.evaluation.questions import chat_for, read_questions
from ulens_fast.models.loading import load_model, load_tokenizer

RESULTS = Path(__file__).parent / "results" / "grading.jsonl"
MAX_NEW_TOKENS = {"short": 48, "choice": 96, "math": 256}
BATCH_SIZE = 60

Row = dict[str, Any]


def generate(name: str, source: str, skip: int, limit: int) -> Iterator[Row]:
    """Greedy responses under the eval command's instructions."""
    tokenizer, model = load_tokenizer(name), load_model(name, dtype="bfloat16", device="cpu")
    tokenizer.padding_side = "left"
    questions = read_questions(source, limit=skip + limit)[skip:]
    for start in range(0, len(questions), BATCH_SIZE):
        batch = questions[start : start + BATCH_SIZE]
        chats = [chat_for(question, None, None) for question in batch]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        budget = MAX_NEW_TOKENS[batch[0].grader]
        outputs = model.generate(**inputs, do_sample=False, max_new_tokens=budget)
        replies = outputs[:, inputs["input_ids"].shape[1] :].tolist()
        for place, (question, ids) in enumerate(zip(batch, replies, strict=True), start):
            if tokenizer.eos_token_id in ids:  # the eval command grades nothing that was cut off
                yield {
                    "id": question.id,
                    "model": name.rpartition("/")[2],
                    "split": "tuning" if place % 3 == 0 else "held_out",
                    "grader": question.grader,
                    "question": question.text,
                    "keys": [question.answer, *question.aliases],
                    "options": question.options,
                    "response": tokenizer.decode(ids, skip_special_tokens=True),
                }


def share(count: int, total: int) -> str:
    low, high = binomtest(count, total).proportion_ci()  # exact, 95%
    return f"{count} ({count / total:.1%}; {low:.1%} to {high:.1%})"


def compare(rows: list[Row], versions: dict[str, Callable[..., bool | None]]) -> None:
    """A false pass is any True without a true label. A false fail is False with a true label."""
    print("| Grader | Version | Responses | Passed falsely | Failed falsely | Either | None |")
    print("| --- " * 7 + "|")
    for grader in (*GRADERS, "all"):
        if not (chosen := [row for row in rows if grader in (row["grader"], "all")]):
            continue
        for version, grade in versions.items():
            grades = [
                grade(row["grader"], row["response"], row["keys"], row["options"], row["question"])
                for row in chosen
            ]
            pairs = [(got, bool(row["label"])) for got, row in zip(grades, chosen, strict=True)]
            passed, failed = pairs.count((True, False)), pairs.count((False, True))
            print(
                f"| {grader} | {version} | {len(chosen)} | {passed} | {failed} "
                f"| {share(passed + failed, len(chosen))} | {grades.count(None)} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    making = commands.add_parser("generate")
    making.add_argument("model")
    making.add_argument("questions")
    making.add_argument("--skip", type=int, default=0)
    making.add_argument("--limit", type=int, required=True)
    comparing = commands.add_parser("compare")
    comparing.add_argument("responses", type=Path, nargs="?", default=RESULTS)
    comparing.add_argument("--split", choices=("held_out", "tuning"), default="held_out")
    comparing.add_argument("--control", help="a file that holds another grade_for")
    args = parser.parse_args()

    if args.command == "generate":
        for row in generate(args.model, args.questions, args.skip, args.limit):
            print(json.dumps(row, ensure_ascii=False), flush=True)
        return
    rows = [json.loads(line) for line in args.responses.read_bytes().splitlines()]
    versions: dict[str, Callable[..., bool | None]] = {"current": grade_for}
    if args.control:
        versions["control"] = runpy.run_path(args.control)["grade_for"]
    compare([row for row in rows if row["split"] == args.split], versions)


if __name__ == "__main__":
    main()
