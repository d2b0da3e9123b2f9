"""How far a decoded trace is from the teacher-forced one, in float32 and in bfloat16.

python -m benchmarks.drift
"""

import numpy as np
import torch

from ulens_fast import attach

from . import models

QUESTIONS = [
    "Why is the sky blue?",
    "Who wrote Middlemarch, and when?",
    "What is 17 times 23?",
    "How do vaccines work?",
    "Name three rivers in Peru.",
    "Write a short poem about rain.",
    "What caused the fall of the Western Roman Empire?",
    "Explain what a hash table is.",
    "Was Hamlet left-handed?",
    "Translate 'good morning' into French.",
    "How far is the Moon?",
    "Give me a recipe for pancakes.",
    "What is the capital of Burkina Faso?",
    "Is light a wave or a particle?",
    "Who won the 1954 World Cup?",
    "Describe the rules of chess.",
]


def main():
    for dtype in (torch.float32, torch.bfloat16):
        model, tokenizer = models.pretrained(dtype=dtype)
        tokenizer.padding_side = "left"
        inputs = tokenizer.apply_chat_template(
            [[{"role": "user", "content": question}] for question in QUESTIONS],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        prompts = [
            ids[mask.bool()]
            for ids, mask in zip(inputs.input_ids, inputs.attention_mask, strict=True)
        ]
        with attach(model, tokenizer) as lens:
            model.generate(**inputs, max_new_tokens=64, do_sample=False)
            forced = lens.score(prompts, [trace.token_ids for trace in lens.last])
        pairs = list(zip(lens.last, forced, strict=True))
        differences = {
            "a step's entropy, nats": np.concatenate([a.entropy - b.entropy for a, b in pairs]),
            "a step's cone": np.concatenate([a.cone - b.cone for a, b in pairs]),
            "score, percent": np.array([100 * (a.score / b.score - 1) for a, b in pairs]),
        }
        for name, values in differences.items():
            typical, largest = np.median(abs(values)), abs(values).max()
            print(f"{dtype}, {name}: median {typical:.2g}, largest {largest:.2g}, of {len(values)}")


if __name__ == "__main__":
    main()
