"""Any server that has the plugin, through the official client."""

import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai

from tests.support.subjects import Subject

MADE_UP_PACKAGES = Path(__file__).with_name("made_up_packages")  # for a server's PYTHONPATH


@dataclass
class Served:
    """`options_field` is where a request's options go, and `model` is the name that it serves."""

    subject: Subject
    url: str
    log: Path
    options_field: str
    model: str

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def request(self, prompt, chat=False, ours=None, extra=None, **options):
        options = {"model": self.model, "max_tokens": 12, "temperature": 0, **options}
        options["extra_body"] = {self.options_field: ours or {}, **(extra or {})}
        if chat:
            messages = [{"role": "user", "content": prompt}]
            return self.client.chat.completions.create(messages=messages, **options)
        return self.client.completions.create(prompt=prompt, **options)

    def choices(self, prompt, **options):
        """Each choice's last piece, with all of its "text"."""
        response, ended, texts = self.request(prompt, **options), {}, {}
        for chunk in response if options.get("stream") else [response]:
            for choice in chunk.model_dump()["choices"]:
                index, message = choice["index"], choice.get("message") or choice.get("delta") or {}
                assert index not in ended
                assert choice["finish_reason"] or "ulens" not in choice
                text = choice.get("text") or message.get("content") or ""
                texts[index] = texts.get(index, "") + text
                if choice["finish_reason"]:
                    ended[index] = choice | {"text": texts[index]}
        return [ended[index] for index in range(len(texts))]

    def ask(self, prompt, ours=None, **options):
        """Each choice's `ulens` object, with its trace."""
        choices = self.choices(prompt, ours={"ulens_trace": True, **(ours or {})}, **options)
        return [choice["ulens"] for choice in choices]

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        with urllib.request.urlopen(f"{self.url}/metrics") as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())
