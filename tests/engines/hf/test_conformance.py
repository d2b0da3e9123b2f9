import re
from pathlib import Path

import pytest
import torch

from tests.support import scripted
from tests.support.conformance import Conformance
from tests.support.subjects import scripted_llama
from ulens_fast import Tracer, attach


class Transformers:
    def __init__(self, subject):
        space, further = scripted.spaces()
        self.subject, self.model = subject, scripted.model()
        options = {"space": space, "deepconf": True, "extra": {"more": further}}
        self.lens = attach(
            self.model, subject.tokenizer, grounding=subject.lens.grounding, **options
        )

    def ask(self, prompt, chat=False, stream=False, max_tokens=12, temperature=0, **asked):
        ids = torch.tensor([self.subject.prompt(prompt, chat)])
        options = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        options |= {"max_new_tokens": max_tokens, "do_sample": temperature > 0}
        if temperature:
            torch.manual_seed(asked["seed"])
            options["temperature"] = float(temperature)
        if "stop" in asked:
            options |= {"stop_strings": asked["stop"], "tokenizer": self.subject.tokenizer}
        if "frequency_penalty" in asked:  # transformers has only this kind
            options["repetition_penalty"] = 50.0
        if "logit_bias" in asked:
            options["sequence_bias"] = {(int(t),): float(b) for t, b in asked["logit_bias"].items()}
        list(self.lens.stream(**options)) if stream else self.model.generate(**options)
        [trace] = self.lens.last
        return [trace.summary() | {"trace": trace.to_dict()}]


class OwnLoop:
    """The loop of docs/own-decoder.md, as it stands there, with a sampler of its own."""

    def __init__(self, subject):
        guide = (Path(__file__).parents[3] / "docs" / "own-decoder.md").read_text("utf-8")
        blocks = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
        [self.code] = [block for block in blocks if "def answer" in block]
        self.subject, self.model = subject, scripted.model()

    def ask(self, prompt, chat=False, max_tokens=12, temperature=0, seed=0, stop=(), **asked):
        chosen, draws = [], torch.Generator().manual_seed(seed)

        def choose(logits):
            scores, processed = logits, []
            if "frequency_penalty" in asked:
                counts = torch.tensor(chosen, dtype=torch.long).bincount(minlength=len(logits[0]))
                processed.append(
                    ("penalty", scores := scores - asked["frequency_penalty"] * counts)
                )
            for token, bias in asked.get("logit_bias", {}).items():
                is_biased = torch.arange(len(logits[0])) == int(token)
                processed.append(("ban", scores := scores + bias * is_biased))
            if temperature:
                processed.append(("temperature", scores := scores / temperature))
            tokens = scores.argmax(1)
            if temperature:
                tokens = scores.softmax(1).multinomial(1, generator=draws)[0]
            chosen.append(int(tokens))
            return tokens, processed

        subject, (space, further) = self.subject, scripted.spaces()
        options = {"deepconf": True, "extra": {"more": further}, "checkpoint": subject.name}
        tracer = Tracer(space, subject.tokenizer, grounding=subject.lens.grounding, **options)
        names = {"torch": torch, "tracer": tracer, "model": self.model}
        exec(self.code, names := names | {"tokenizer": subject.tokenizer})
        trace = names["answer"](subject.prompt(prompt, chat), max_tokens, choose, stop)
        return [trace.summary() | {"trace": trace.to_dict()}]


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return scripted_llama(tmp_path_factory.mktemp("scripted"))


class TestTransformers(Conformance):
    reads_on = True

    @pytest.fixture(scope="class")
    def engine(self, subject):
        return Transformers(subject)


class TestOwnLoop(Conformance):
    @pytest.fixture(scope="class")
    def engine(self, subject):
        return OwnLoop(subject)

    def test_the_loop_has_at_most_twenty_lines(self, engine):
        assert len(engine.code.splitlines()) <= 20
