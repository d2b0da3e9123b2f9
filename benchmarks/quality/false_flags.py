"""How often plain sampling is flagged: python -m benchmarks.quality.false_flags MODEL QUESTIONS

Answers are sampled at temperature 1 from the whole vocabulary. With no processor, nothing is
judged, so one that changes nothing is added and every step goes through the test for "forced". The
control bans the model's first choice at the third step. Granite's row in the manual takes
--count 24 --batch-size 24 --max-new-tokens 1024 --chat-template-kwargs '{"thinking": true}'.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from typing import Any

import torch
from scipy.stats import binomtest

from ulens_fast import Trace, attach
from ulens_fast.evaluation.questions import chat_for, read_questions
from ulens_fast.models.loading import load_model, load_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("questions")
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=50)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--chat-template-kwargs", type=json.loads, default={})
    arguments = parser.parse_args()
    model, tokenizer = load_model(arguments.model), load_tokenizer(arguments.model)
    tokenizer.padding_side = "left"
    chats = [
        chat_for(q, None, None) for q in read_questions(arguments.questions)[: arguments.count]
    ]
    traces: list[Trace] = []
    attach(model, on_trace=traces.append)

    def sample(budget: int, ban_at: int | None) -> None:
        traces.clear()
        torch.manual_seed(0)
        for start in range(0, len(chats), arguments.batch_size):
            inputs = tokenizer.apply_chat_template(
                chats[start : start + arguments.batch_size],
                add_generation_prompt=True,
                padding=True,
                return_tensors="pt",
                **arguments.chat_template_kwargs,
            )

            def process(ids: Any, scores: Any, length: int = inputs["input_ids"].shape[1]) -> Any:
                if ids.shape[1] - length != ban_at:
                    return scores
                return scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf)

            plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
            model.generate(**inputs, **plain, max_new_tokens=budget, logits_processor=[process])

    for name, budget, ban_at in (("plain", arguments.max_new_tokens, None), ("control", 3, 2)):
        sample(budget, ban_at)
        forced = sum("forced" in trace.flags for trace in traces)
        low, high = binomtest(forced, len(traces)).proportion_ci()
        print(
            f"{name}: {forced} of {len(traces)} forced [{low:.1%}, {high:.1%}], over "
            f"{sum(map(len, traces))} steps; longest {max(map(len, traces))}; "
            f"{dict(Counter(t.readout_at for t in traces))}; "
            f"{dict(Counter(t.finish_reason for t in traces))}; "
            f"flags {dict(Counter(flag for t in traces for flag in t.flags))}",
            flush=True,
        )


if __name__ == "__main__":
    main()
