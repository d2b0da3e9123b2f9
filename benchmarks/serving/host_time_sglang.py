"""The stages of SGLang's plugin, on plain objects with the fields that it reads.

Each request samples one answer, which ends in a step of its own: the worst case.
"""

from __future__ import annotations

import array
import pickle
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch

from ulens_fast.core.choices import Reply
from ulens_fast.core.settings import Settings
from ulens_fast.engines.parts import Part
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
    discard,
    mean_time,
    run,
    streaming,
)

BODY = LAST_FRAME.removeprefix("data: ").replace('""', f'"{"word " * ANSWER_TOKENS}"').encode()
WHOLE_RESPONSE = [
    {
        "type": "http.response.start",
        "status": 200,
        "headers": [(b"content-type", b"application/json")],
    },
    {"type": "http.response.body", "body": BODY},
]
CONFIG = SimpleNamespace(
    dtype=torch.float32,
    vocab_size=WIDTH,
    model_path="model",
    get_default_sampling_params=dict,
    **dict.fromkeys(["hf_config", "hf_text_config", "quantization"]),
)


class Request:
    def __init__(self) -> None:
        for number in range(150):  # SGLang's has too many fields for Python's fastest layout
            setattr(self, f"field_{number}", None)
        params = {"temperature": 0.7, "max_new_tokens": 1024, "no_stop_trim": False}
        self.sampling_params = SimpleNamespace(**params)
        self.beam_group = self.custom_logit_processor = self.finished_reason = None
        self.origin_input_ids = self.origin_input_ids_unpadded = array.array("q", [1])
        self.output_ids_through_stop = array.array("q", ANSWER)


class Pipeline:
    """SGLang's calls of its observer, and of the two functions that the plugin wraps."""

    def bias(self, logits: torch.Tensor, info: object) -> None:
        pass

    def last_stages(self, logits: torch.Tensor, info: object) -> None:
        pass

    def sample(self, steps: Steps | None, info: SimpleNamespace) -> None:
        state = steps.before_grammar(LOGITS, info) if steps and steps.is_active(info) else None
        self.bias(LOGITS, info)
        self.last_stages(LOGITS, info)
        if steps:
            steps.after_sample(state, info.tokens)


def worker(
    requests: list[Request], settings: Settings | None
) -> tuple[Callable[[], None], Steps | None]:
    pipeline, tokens = Pipeline(), torch.full((REQUESTS,), 7, device=DEVICE)
    runner = SimpleNamespace(device=DEVICE.type, gpu_id=0, model_config=CONFIG)
    edits = ("penalties", "grammar", "logit_bias", "custom_logit_processor", "watermark")
    facts = SimpleNamespace(edits_logits=False, all_greedy=False, **dict.fromkeys(edits, False))
    info = SimpleNamespace(facts=facts, tokens=tokens)
    lengths = torch.zeros_like(tokens)
    positions = np.zeros(1, int)
    batch = SimpleNamespace(
        reqs=requests,
        forward_mode=SimpleNamespace(is_decode=lambda: positions[0] > 1),
        seq_lens=lengths,
    )
    output = SimpleNamespace(next_token_logits=LOGITS, hidden_states=STATES)
    steps = Steps(runner, settings) if settings else None
    if steps:
        for name in ("bias", "last_stages"):
            part = Part(f"{__name__}:Pipeline.{name}", ("logits",))
            part.wrap(getattr(steps, f"around_{name}"), pipeline)

    def step() -> None:
        positions[0] += 1
        lengths.add_(1)
        tokens.fill_(ANSWER[(positions[0] - 1) % ANSWER_TOKENS])
        if steps:
            steps.after_forward(batch, batch, output, can_run_graph=False)
        pipeline.sample(steps, info)

    return step, steps


class Manager:
    model_config, tokenizer, served_model_name, enable_metrics = CONFIG, None, "model", True

    def config_value(self, name: str) -> str | None:
        return None

    def update_request_meta_info(self, *_: object) -> None:
        pass


def stages(settings: Settings) -> Stages:
    requests = [Request() for _ in IDS]
    (step, steps), (plain_step, _) = worker(requests, settings), worker(requests, None)
    # The mean over a whole answer, so that the growth of its record counts.
    stepping = mean_time(step, ANSWER_TOKENS) - mean_time(plain_step, ANSWER_TOKENS)
    every = {
        "scheduler: launch, copy, keeping rows": stepping - arithmetic(settings),
        "scheduler: looking for ends": added(lambda: steps.ended(requests)),
    }

    reason = requests[-1].finished_reason = {"type": "stop"}
    sent, meta_info = steps.ended(requests), {}
    asked = SimpleNamespace(
        sampling_params={}, log_metrics=True, lora_path=None, return_hidden_states=False
    )
    state, front_end = SimpleNamespace(obj=asked), FrontEnd(settings, Manager())

    def receive() -> None:
        require_options(asked, allow_traces=False)
        front_end.update_request_meta_info(meta_info, state, dict(sent), REQUESTS - 1, reason)

    def pass_the_others(carried: dict[str, object] | None) -> None:
        """A message holds every request that streams, and few of those that do not."""
        for index in range(REQUESTS - 1):
            if carried is not None:
                front_end.update_request_meta_info(meta_info, state, carried, index, None)

    def rewrite() -> None:
        run(Reply(discard, {0: meta_info["ulens"]}).send, WHOLE_RESPONSE)

    ending = added(lambda: steps.ended(requests)) - every["scheduler: looking for ends"]
    at_an_end = {
        "scheduler: an answer's rows": ending,
        "to the front end: pickle, twice": 2 * added(lambda: pickle.loads(pickle.dumps(sent))),
        f"front end: scoring answers of {ANSWER_TOKENS} tokens": added(receive),
        "front end: rewriting responses": added(rewrite),
    }
    assert meta_info["ulens"]["score"] > 0
    every |= {name: time * ENDS for name, time in at_an_end.items()}
    streamed = streaming(meta_info["ulens"])
    others = added(lambda: pass_the_others({}), lambda: pass_the_others(None))
    streamed["front end: the others in an end's message"] = others * ENDS
    # A response is rewritten whole or in its last frame, and not both.
    streamed["front end: rewriting last frames"] -= every["front end: rewriting responses"]
    return every, streamed
