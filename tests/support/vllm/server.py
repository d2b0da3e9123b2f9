"""`vllm serve` on loopback, and the official client."""

import contextlib
import json
import shlex
import urllib.request
import uuid
from dataclasses import dataclass
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving.launch import vllm_serve
from tests.support.vllm.subjects import Subject

# Prompts of over 32 tokens are read in chunks.
OPTIONS = shlex.split(
    "--dtype float32 --max-model-len 128 --max-num-seqs 8 "
    "--max-num-batched-tokens 32 --block-size 32 --kv-cache-memory-bytes 67108864 "
    """--kernel-config '{"enable_jit_warmup": false}'"""
)


@dataclass
class Answer:
    prompt: list
    ids: list
    finish_reason: str | None = None
    ulens: dict | None = None
    text: str = ""
    reasoning: str = ""


@dataclass
class Server:
    subject: Subject
    url: str
    log: Path

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def request(self, prompt, chat=False, extra=None, **options):
        options = {"model": self.subject.name, "max_tokens": 6, "temperature": 0, **options}
        options["extra_body"] = {"return_token_ids": True, **(extra or {})}
        if chat:
            messages = [{"role": "user", "content": prompt}]
            return self.client.chat.completions.create(messages=messages, **options)
        return self.client.completions.create(prompt=prompt, **options)

    def answers(self, prompt, **options):
        """Each choice, put together if it was streamed."""
        response = self.request(prompt, **options)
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

    def metric(self, name, **labels):
        with urllib.request.urlopen(f"{self.url}/metrics") as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


@contextlib.contextmanager
def serve(subject, ulens, *options, compiled=False):
    """`ulens` is what to configure beside the space, or None to leave the plugin out."""
    arguments = [subject.name, *OPTIONS, *options, *([] if compiled else ["--enforce-eager"])]
    if ulens is not None:
        arguments += [
            "--additional-config",
            json.dumps({"ulens": {"space": subject.space, **ulens}}),
        ]
    log = subject.folder / f"server-{uuid.uuid4().hex}.log"
    # VLLM_CPU_CI_ENV has Dynamo trace the model, and leaves Inductor out.
    variables = {"VLLM_CPU_CI_ENV": "1", "TORCH_LOGS": "graph_code"} if compiled else {}
    with vllm_serve(arguments, log, variables) as url:
        yield Server(subject, url, log)
