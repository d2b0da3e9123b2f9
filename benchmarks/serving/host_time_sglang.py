"""Host time that SGLang's plugin adds to a step of 256 sampled requests.

    python -m benchmarks.serving.host_time_sglang

It is measured as in `host_time_vllm`, but on plain objects with the fields that the plugin reads,
so it needs no SGLang. Each answer is taken to end in a step of its own, which is the worst case.
"""

from __future__ import annotations

import array
import pickle
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from ulens_fast.core.serving.choices import fill_body
from ulens_fast.engines.sglang import hooks
from ulens_fast.engines.sglang.front_end import FrontEnd, require_options, watch
from ulens_fast.engines.sglang.worker import Steps

from .timing import (
    ANSWER,
    ANSWER_TOKENS,
    DEVICE,
    ENDS,
    IDS,
    LAST_FRAME,
    LOGITS,
    REQUESTS,
    SETTINGS,
    STATES,
    WIDTH,
    added,
    arithmetic,
    prepare,
    report,
    streaming,
)

CONFIG = SimpleNamespace(
    dtype=torch.float32,
    vocab_size=WIDTH,
    model_path="model",
    **dict.fromkeys(["hf_config", "hf_text_config", "quantization"]),
)


def request() -> Any:
    params = {"temperature": 0.7, "max_new_tokens": 1024, "no_stop_trim": False, "stop_strs": []}
    return SimpleNamespace(
        ulens_rows=bytearray(),
        sampling_params=SimpleNamespace(**params),
        finished_reason=None,
        beam_group=None,
        origin_input_ids=array.array("q", [1]),
        origin_input_ids_unpadded=array.array("q", [1]),
        output_ids_through_stop=array.array("q", ANSWER),
    )


class Sampler(nn.Module):
    def forward(self, output: Any, info: Any) -> torch.Tensor:
        return info.tokens


def worker(requests: list[Any], plugin: bool) -> tuple[Callable[[], Any], Any]:
    sampler, tokens = Sampler(), torch.full((REQUESTS,), 7, device=DEVICE)
    runner = SimpleNamespace(
        device=DEVICE.type,
        gpu_id=0,
        model_config=CONFIG,
        sampling_pipeline=SimpleNamespace(sampler=sampler),
        sample=lambda output, batch: sampler(output, batch.sampling_info),
    )
    facts = SimpleNamespace(edits_logits=False, all_greedy=False)
    info = SimpleNamespace(facts=facts, tokens=tokens)
    batch = SimpleNamespace(sampling_info=info, seq_lens=torch.ones_like(tokens))
    output = SimpleNamespace(materialize_logits=lambda: LOGITS, hidden_states=STATES)
    steps = Steps(runner, SETTINGS) if plugin else None

    def step() -> Any:
        if steps is not None:
            steps.requests = list(requests)
        return runner.sample(output, batch)

    return step, steps


class Manager:
    model_config, tokenizer, served_model_name, enable_metrics = CONFIG, None, "model", True

    def config_value(self, name: str) -> str | None:
        return {"model_path": "/"}.get(name)

    def update_request_meta_info(self, *_: Any) -> None:
        raise AssertionError("Nothing but the plugin's own was sent.")


def main() -> int:
    prepare()
    requests = [request() for _ in IDS]
    step, steps = worker(requests, True)
    every = {
        "scheduler: launch, copy, keeping rows": added(step, worker(requests, False)[0])
        - arithmetic()
    }
    every["scheduler: looking for ends"] = added(lambda: steps.ended(requests))

    steps.ended([last := request(), SimpleNamespace(finished_reason=True, beam_group=True)])
    rows = np.frombuffer(requests[0].ulens_rows, np.float32).reshape(-1, SETTINGS.columns.width + 2)
    rows = rows[:ANSWER_TOKENS].copy()
    rows[:, -2], rows[:, -1] = 1 + np.arange(ANSWER_TOKENS), ANSWER
    last.ulens_rows = bytearray(rows.tobytes())
    last.finished_reason = SimpleNamespace(to_json=lambda: {"type": "stop", "matched": 2})
    ending = [*requests[1:], last]
    sent = {"ulens": steps.ended(ending)}
    hooks.score_outputs(Manager)
    manager: Any = Manager()
    manager.ulens = FrontEnd(SETTINGS, manager)
    asked = SimpleNamespace(
        sampling_params={}, log_metrics=True, lora_path=None, return_hidden_states=False
    )
    state, about = SimpleNamespace(obj=asked), {"finish_reason": None}
    reasons = [one.finished_reason for one in ending]

    def receive() -> None:
        require_options(asked)
        for place, reason in enumerate(reasons):
            manager.update_request_meta_info(about, state, sent, place, reason)

    receive()
    assert about["ulens"]["score"] > 0
    body, results = LAST_FRAME.removeprefix("data: ").encode(), {0: about["ulens"]}
    at_an_end = {
        "scheduler: an answer's rows": added(
            lambda: steps.ended(ending), lambda: steps.ended(requests)
        ),
        "to the front end: pickle, twice": 2 * added(lambda: pickle.loads(pickle.dumps(sent))),
        f"front end: scoring answers of {ANSWER_TOKENS} tokens": added(receive),
        "front end: rewriting responses": added(
            lambda: fill_body(SimpleNamespace(body=body, headers={}), results)
        ),
    }
    every |= {name: time * ENDS for name, time in at_an_end.items()}
    streamed = streaming({"meta_info": about}, watch, about["ulens"])
    # A response is rewritten whole or in its last frame, and not both.
    streamed["front end: rewriting last frames"] -= every["front end: rewriting responses"]
    return report(every, streamed)


if __name__ == "__main__":
    sys.exit(main())
