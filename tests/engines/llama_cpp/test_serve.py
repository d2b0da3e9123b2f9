"""`ulens-fast serve`, by each of the two ways to a block's output."""

import contextlib
import copy
import json
import re
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks.serving.launch import running
from tests.support.conformance import ServerConformance, checked
from tests.support.llama_cpp.convert import converted
from tests.support.serving import Served
from tests.support.subjects import everything, retrained_copy
from ulens_fast.cli import main

EXACT = ("--type_k", 0, "--type_v", 0)  # a cache in float32


class LlamaServed(Served):
    def request(self, prompt, extra=None, **options):
        """Its own default is a penalty of 1.1."""
        return super().request(prompt, extra={"repeat_penalty": 1, **(extra or {})}, **options)


@contextlib.contextmanager
def serve(subject, settings, *options, plugin=True):
    module = ["ulens_fast", "serve"] if plugin else ["llama_cpp.server"]
    command = [sys.executable, "-m", *module, "--model", subject.gguf, "--n_ctx", 128, *options]
    command += ["--n_threads", 1, "--n_threads_batch", 1]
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


def test_a_second_client_does_not_cut_a_stream_short(engine):
    with engine.request("4", stream=True, max_tokens=100) as stream, ThreadPoolExecutor(1) as pool:
        next(stream)
        second = pool.submit(engine.choices, "2")
        last = list(stream)[-1].choices[0]
    assert (last.finish_reason, last.ulens["baselines"]["length"]) == ("length", 100)
    assert second.result()[0]["text"] == "No, OK"


@pytest.mark.parametrize("stream", [False, True])
def test_an_empty_stop_string_leaves_an_empty_answer(engine, stream):
    [choice] = engine.choices("2", stop=[""], stream=stream)
    assert (choice["text"], choice["ulens"]["defer_reason"]) == ("", "empty")


def test_a_real_model_scores_as_in_transformers_and_says_the_same_without_the_lens(smol):
    asked = [{"chat": True}, {"stream": True, "temperature": 0.9, "seed": 3}]
    with serve(smol, {"space": smol.space, "allow_traces": True}, *EXACT) as served:
        for options in asked:
            checked(served, "Who wrote Middlemarch?", **options)
        with_it = [served.choices("Name a fruit.", **options)[0] for options in asked]
    with serve(smol, {}, *EXACT, plugin=False) as plain:
        without = [plain.choices("Name a fruit.", **options)[0] for options in asked]
    assert [{**choice, "ulens": None} for choice in with_it] == [
        c | {"ulens": None} for c in without
    ]
    assert "ulens" not in without[0]


def test_other_weights_are_served_only_by_name_and_traces_only_if_allowed(llama):
    settings = {"space": llama.space, "policy": llama.policy(1)[1]}
    retrained = copy.copy(llama)
    retrained.gguf = converted(retrained_copy(llama), llama.folder / "retrained.gguf", "f32")
    with (
        pytest.raises(RuntimeError, match="for another model") as refusal,
        serve(retrained, settings),
    ):
        pass
    weights = re.search(r"its weights are (\S+), and not", str(refusal.value))[1]
    with serve(retrained, {**settings, "allow_weights": weights}) as served:
        assert served.choices("2")[0]["ulens"]["decision"] == "accept"
        for option in ("ulens_trace", "ulens_space"):
            with pytest.raises(openai.BadRequestError, match="allow_traces"):
                served.request("2", ours={option: True})


def test_the_files_may_be_given_as_options(llama):
    files = everything(llama)
    options = [
        word for name in ("policy", "space", "grounding") for word in (f"--{name}", files[name])
    ]
    with serve(llama, {}, *options) as served:
        [choice] = served.choices("2")
    assert choice["ulens"]["decision"] == "accept"
    assert choice["ulens"]["grounding_id"] == llama.lens.grounding.id


def test_the_help_has_its_own_options_and_the_servers():
    command = [sys.executable, "-m", "ulens_fast", "serve", "--help"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(f"\n  --{name} " in said for name in ("policy", "space", "grounding", "n_ctx"))


def test_a_policy_of_another_quantization_stops_the_start(smol, smol_q8):
    settings, subject = {"space": smol.space, "policy": smol.policy(1)[1]}, copy.copy(smol)
    subject.gguf, message = smol_q8, "its quantization is gguf-Q8_0-8.51bpw, and not none"
    with pytest.raises(RuntimeError, match=message), serve(subject, settings):
        pass


@pytest.mark.parametrize(
    ("value", "message"),
    [("", "Give --policy FILE"), ("space", "must be like"), ('{"space": "x"}', "no space file")],
)
def test_a_bad_setting_stops_the_start(monkeypatch, capsys, value, message):
    monkeypatch.setenv("ULENS_FAST_SERVE", value)
    assert main(["serve", "--model", "model.gguf"]) == 1
    assert message in capsys.readouterr().err
