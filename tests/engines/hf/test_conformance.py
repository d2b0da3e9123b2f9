import pytest
import torch

from tests.support import scripted
from tests.support.conformance import Conformance
from tests.support.subjects import scripted_llama
from ulens_fast import attach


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


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Transformers(scripted_llama(tmp_path_factory.mktemp("scripted")))


class TestTransformers(Conformance):
    reads_on = True
