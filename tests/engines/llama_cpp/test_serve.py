"""`ulens-fast serve`, by each of the two ways to a block's output."""

import contextlib
import copy
import json
import sys
import uuid

import openai
import pytest

from benchmarks.serving.launch import running
from tests.support.conformance import ServerConformance, checked
from tests.support.serving import Served
from tests.support.subjects import everything
from ulens_fast.cli import main
from ulens_fast.fitting.cache import BUNDLED

EXACT = ("--type_k", 0, "--type_v", 0)  # a cache in float32


class LlamaServed(Served):
    def request(self, prompt, extra=None, **options):
        """Its own default is a penalty of 1.1."""
        return super().request(prompt, extra={"repeat_penalty": 1, **(extra or {})}, **options)


@contextlib.contextmanager
def serve(subject, settings, *options, plugin=True):
    module = ["ulens_fast", "serve"] if plugin else ["llama_cpp.server"]
    command = [sys.executable, "-m", *module, "--model", subject.gguf, "--n_ctx", 128, *options]
    command += ["--n_threads", 1, "--n_threads_batch", 1, "--interrupt_requests", "false"]
    log = subject.folder / f"server-{uuid.uuid4().hex}.log"
    with running(command, log, {"ULENS_FAST_SERVE": json.dumps(settings)}, "/v1/models") as url:
        yield LlamaServed(subject, url, log, "custom_params", subject.gguf)


@pytest.fixture(scope="module", params=["llama", "smollm3"])
def engine(request):
    subject = request.getfixturevalue(request.param)
    with serve(subject, everything(subject), *EXACT) as served:
        yield served


class TestLlamaCpp(ServerConformance):
    reads_on = True


def test_eval_does_not_lose_the_options_of_a_chat_template_unseen(engine):
    with pytest.raises(openai.BadRequestError, match="only where it starts"):
        engine.ask("Hi", chat=True, extra={"chat_template_kwargs": {"enable_thinking": False}})


def test_a_real_model_scores_as_in_transformers_and_says_the_same_without_the_lens(smol):
    usual = BUNDLED / "SmolLM2-135M-Instruct.prompt_end.json"
    asked = [{"chat": True}, {"stream": True, "temperature": 0.9, "seed": 3}]
    with serve(smol, {"space": smol.space, "reference": str(usual)}) as served:
        for options in asked:
            checked(served, "Who wrote Middlemarch?", **options)
        with_it = [served.choices("Name a fruit.", **options)[0] for options in asked]
    with serve(smol, {}, plugin=False) as plain:
        without = [plain.choices("Name a fruit.", **options)[0] for options in asked]
    assert [{**choice, "ulens": None} for choice in with_it] == [
        c | {"ulens": None} for c in without
    ]
    assert "ulens" not in without[0]


def test_a_policy_of_another_quantization_stops_the_start(smol, smol_q8):
    settings, subject = {"space": smol.space, "policy": smol.policy(1)[1]}, copy.copy(smol)
    subject.gguf, message = smol_q8, "for the quantization none, and this model's is gguf-Q8_0"
    with pytest.raises(RuntimeError, match=message), serve(subject, settings):
        pass


@pytest.mark.parametrize(
    ("value", "message"),
    [("", "Set ULENS_FAST_SERVE"), ("space", "must be like"), ('{"space": "x"}', "no space file")],
)
def test_a_bad_setting_stops_the_start(monkeypatch, capsys, value, message):
    monkeypatch.setenv("ULENS_FAST_SERVE", value)
    assert main(["serve", "--model", "model.gguf"]) == 1
    assert message in capsys.readouterr().err
