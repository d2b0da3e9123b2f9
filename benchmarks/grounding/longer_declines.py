"""Declines that go on, either to a remark on the text or to a guess. It writes to results/.

    python -m benchmarks.grounding.longer_declines DATA MODEL PASSAGES

Small models seldom write either. So for one question on each passage that the passage does not
answer, the model is made to open in each way, and then finishes the sentence itself.
"""

from __future__ import annotations

import itertools
import sys
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from ulens_fast import attach
from ulens_fast.models.loading import load_model, load_tokenizer

from ..answering import write_table
from .figures import RESULTS
from .sets import SETS, Asked, words

_DECLINE = "The text does not say."
_OPENINGS = {"remark": " It only says that", "guess": " However, the answer is"}
_MOST_TOKENS = 50


class Opening:
    """A logits processor that forces an opening, and ends the answer with its sentence."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, text: str, prompt_length: int) -> None:
        self._tokenizer, self._start = tokenizer, prompt_length
        self._forced = tokenizer.encode(text)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if (step := ids.shape[1] - self._start) < len(self._forced):
            scores[:, self._forced[step]] = 1e9
        elif self._tokenizer.decode(ids[0, -1]).strip().endswith((".", '."')):
            scores[:, self._tokenizer.eos_token_id] = 1e9
        return scores


def main(data: str, name: str, passages: str) -> None:
    tokenizer, model = load_tokenizer(name), load_model(name, dtype="float32")
    lens, rows = attach(model, tokenizer, grounding=True), []
    for group in itertools.islice(SETS["chat"].groups(Path(data), "test"), int(passages)):
        task = next(task for task in group if isinstance(task, Asked) and not task.answers[0])
        inputs = tokenizer.apply_chat_template(
            task.chat, add_generation_prompt=True, return_tensors="pt"
        )
        passage = task.chat[-1]["content"].rpartition("\n\n")[0]
        for kind, opening in _OPENINGS.items():
            forcing = Opening(tokenizer, _DECLINE + opening, inputs["input_ids"].shape[1])
            model.generate(**inputs, max_new_tokens=_MOST_TOKENS, logits_processor=[forcing])
            [trace] = lens.last
            said = tokenizer.decode(trace.token_ids, skip_special_tokens=True)
            long_words = {word for word in words(said.partition(opening)[2]) if len(word) > 3}
            quotes = kind == "remark" and long_words <= set(words(passage))
            label = "quoting remark" if quotes else kind
            rows.append({"group": task.group, "label": label, "ungrounded": trace.ungrounded})
    model_name = Path(name).name.removesuffix("-Instruct")
    write_table(RESULTS / f"{model_name}.longer-declines.csv", rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
