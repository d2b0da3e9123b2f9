"""`vllm serve` on loopback, and the official client."""

import contextlib
import json
import shlex
import uuid
from dataclasses import dataclass

import openai

from benchmarks.serving.launch import VLLM, running
from tests.support.serving import Served

# Prompts of over 32 tokens are read in chunks.
OPTIONS = shlex.split(
    "--dtype float32 --max-model-len 128 --max-num-seqs 8 "
    "--max-num-batched-tokens 32 --block-size 32 --kv-cache-memory-bytes 67108864 "
    """--kernel-config '{"enable_jit_warmup": false}'"""
)
IN_PROCESS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
    "block_size": 32,
    "kv_cache_memory_bytes": 2**24,
    "kernel_config": {"enable_jit_warmup": False},
}


@dataclass
class Answer:
    prompt: list
    ids: list
    finish_reason: str | None = None
    ulens: dict | None = None
    text: str = ""
    reasoning: str = ""


class Server(Served):
    """It can also check an answer by the token ids that vLLM itself reports."""

    def request(self, prompt, extra=None, **options):
        return super().request(prompt, extra={"return_token_ids": True, **(extra or {})}, **options)

    def answers(self, prompt, **options):
        """Each choice, put together if it was streamed."""
        response = self.request(prompt, **{"max_tokens": 6, **options})
        answers, shared_prompt = {}, None
        for chunk in map(
            openai.BaseModel.model_dump, response if options.get("stream") else [response]
        ):
            shared_prompt = shared_prompt or chunk.get("prompt_token_ids")
            for choice in chunk["choices"]:
                answer = answers.setdefault(choice["index"], Answer(shared_prompt, []))
                assert answer.finish_reason is None
                assert choice["finish_reason"] or "ulens" not in choice
                answer.prompt = answer.prompt or choice.get("prompt_token_ids")
                answer.ids += choice.get("token_ids") or []
                answer.finish_reason, answer.ulens = choice["finish_reason"], choice.get("ulens")
                message = choice.get("message") or choice.get("delta") or {}
                answer.text += choice.get("text") or message.get("content") or ""
                answer.reasoning += message.get("reasoning") or ""
        return [answers[index] for index in range(len(answers))]

    def checked(self, prompt, **options):
        """The answers, once each has been compared with a teacher-forced pass."""
        answers = self.answers(prompt, **options)
        for answer in answers:
            self.subject.check(answer.ulens, answer.prompt, answer.ids, answer.finish_reason)
        return answers


@contextlib.contextmanager
def serve(subject, ulens, *options, compiled=False):
    """`ulens` is what to configure beside the space, or None to leave the plugin out."""
    arguments = [
        VLLM,
        "serve",
        subject.name,
        *OPTIONS,
        *options,
        *([] if compiled else ["--enforce-eager"]),
    ]
    if ulens is not None:
        arguments += [
            "--additional-config",
            json.dumps({"ulens": {"space": subject.space, **ulens}}),
        ]
    log = subject.folder / f"server-{uuid.uuid4().hex}.log"
    # VLLM_CPU_CI_ENV has Dynamo trace the model, and leaves Inductor out.
    variables = {"VLLM_CPU_CI_ENV": "1", "TORCH_LOGS": "graph_code"} if compiled else {}
    with running(arguments, log, variables) as url:
        yield Server(subject, url, log, "vllm_xargs", subject.name)
