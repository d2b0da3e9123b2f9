"""The stages of SGLang's plugin, on plain objects with the fields that it reads.

Each request samples one answer, which ends in a step of its own: the worst case.
"""

from __future__ import annotations

import array
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from ulens_fast.core.choices import fill_body
from ulens_fast.core.settings import Settings
from ulens_fast.engines.sglang.front_end import FrontEnd, require_options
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
    STATES,
    WIDTH,
    Stages,
    added,
    arithmetic,
    mean_time,
    streaming,
)

BODY = LAST_FRAME.removeprefix("data: ").replace('""', f'"{"word " * ANSWER_TOKENS}"').encode()
CONFIG = SimpleNamespace(
    dtype=torch.float32,
    vocab_size=WIDTH,
    model_path="model",
    get_default_sampling_params=dict,
    **dict.fromkeys(["hf_config", "hf_text_config", "quantization"]),
)


def request() -> Any:
    params = {"temperature": 0.7, "max_new_tokens": 1024, "no_stop_trim": False}
    return SimpleNamespace(
        sampling_params=SimpleNamespace(**params),
        beam_group=None,
        custom_logit_processor=None,
        origin_input_ids=array.array("q", [1]),
        origin_input_ids_unpadded=array.array("q", [1]),
        output_ids_through_stop=array.array("q", ANSWER),
    )


class Sampler(nn.Module):
    def forward(self, output: Any, info: Any) -> torch.Tensor:
        return info.tokens


def worker(requests: list[Any], settings: Settings | None) -> tuple[Callable[[], Any], Any]:
    sampler, tokens = Sampler(), torch.full((REQUESTS,), 7, device=DEVICE)
    names = ("apply_grammar_mask", "apply_logit_bias", "_custom_logit_processor_stage")
    stages = dict.fromkeys([*names, "_adjust_before_watermark"], lambda logits, info: None)
    pipeline = SimpleNamespace(**stages)

    def sample(output: Any, batch: Any) -> Any:
        for stage in vars(pipeline).values():
            stage(LOGITS, batch.sampling_info)
        return sampler(output, batch.sampling_info)

    runner = SimpleNamespace(
        device=DEVICE.type,
        gpu_id=0,
        model_config=CONFIG,
        sampling_pipeline=SimpleNamespace(sampler=sampler),
        sample=sample,
    )
    edits = ("penalties", "grammar", "logit_bias", "custom_logit_processor", "watermark")
    facts = SimpleNamespace(edits_logits=False, all_greedy=False, **dict.fromkeys(edits, False))
    info = SimpleNamespace(facts=facts, tokens=tokens)
    lengths = torch.zeros_like(tokens)
    positions = np.zeros(1, int)
    batch = SimpleNamespace(
        sampling_info=info,
        forward_mode=SimpleNamespace(is_decode=lambda: positions[0] > 1),
        seq_lens=lengths,
    )
    output = SimpleNamespace(materialize_logits=lambda: LOGITS, hidden_states=STATES)
    steps = Steps(runner, pipeline, settings) if settings else None

    def step() -> Any:
        positions[0] += 1
        lengths.add_(1)
        tokens.fill_(ANSWER[(positions[0] - 1) % ANSWER_TOKENS])
        if steps is not None:
            steps.requests = list(requests)
        return runner.sample(output, batch)

    return step, steps


class Manager:
    model_config, tokenizer, served_model_name, enable_metrics = CONFIG, None, "model", True

    def config_value(self, name: str) -> str | None:
        return None


def stages(settings: Settings) -> Stages:
    requests, running = [request() for _ in IDS], [None] * REQUESTS
    (step, steps), (plain_step, _) = worker(requests, settings), worker(requests, None)
    # The mean over a whole answer, so that the growth of its record counts.
    stepping = mean_time(step, ANSWER_TOKENS) - mean_time(plain_step, ANSWER_TOKENS)
    every = {
        "scheduler: launch, copy, keeping rows": stepping - arithmetic(settings),
        "scheduler: looking for ends": added(lambda: any(running)),
    }

    reason: dict[str, Any] = {"type": "stop"}
    ending = requests, [*running[1:], reason]
    sent, message = steps.ended(*ending), SimpleNamespace(rids=IDS, finished_reasons=ending[1])
    asked = SimpleNamespace(
        sampling_params={}, log_metrics=True, lora_path=None, return_hidden_states=False
    )
    manager: Any = Manager()
    manager.rid_to_state = {IDS[-1]: SimpleNamespace(obj=asked)}
    front_end = FrontEnd(settings, manager)

    def receive() -> None:
        require_options(asked, allow_traces=False)
        front_end.score(message, sent)

    def rewrite() -> None:
        fill_body(SimpleNamespace(body=BODY, headers={}), {0: reason["ulens"]})

    at_an_end = {
        "scheduler: an answer's rows": added(lambda: steps.ended(*ending)),
        "to the front end: pickle, twice": 2 * added(lambda: pickle.loads(pickle.dumps(sent))),
        f"front end: scoring answers of {ANSWER_TOKENS} tokens": added(receive),
        "front end: rewriting responses": added(rewrite),
    }
    assert reason["ulens"]["score"] > 0
    every |= {name: time * ENDS for name, time in at_an_end.items()}
    streamed = streaming(reason["ulens"])
    # A response is rewritten whole or in its last frame, and not both.
    streamed["front end: rewriting last frames"] -= every["front end: rewriting responses"]
    return every, streamed
