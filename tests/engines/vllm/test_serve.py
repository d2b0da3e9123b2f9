"""SmolLM2-135M behind `vllm serve`, with a policy, and so little cache that it preempts."""

import json
import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import openai
import pytest

from tests.support import clients
from tests.support.vllm.server import serve
from ulens_fast.cli import main
from ulens_fast.client import ulens_of

LONG = "The quick brown fox jumps over the lazy dog, and then it runs far away. " * 4
SAMPLED = {"temperature": 1.2, "seed": 7, "frequency_penalty": 0.5, "extra": {"top_k": 20}}


@pytest.fixture(scope="module")
def policy(smol):
    return smol.policy(2)[0]


@pytest.fixture(scope="module")
def server(smol, policy):
    options = ("--num-gpu-blocks-override", 6, "--enable-prompt-tokens-details")
    with serve(smol, {"policy": str(smol.folder / "policy.json")}, *options) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("chat", [False, True], ids=["completion", "chat"])
def test_each_of_several_sampled_choices_has_its_own_score(server, chat, stream):
    prompts = "Name a fruit." if chat else ["A fruit:", "A city:"]
    answers = server.checked(prompts, chat=chat, stream=stream, n=2, max_tokens=4, **SAMPLED)
    assert len({answer.ulens["score"] for answer in answers}) == len(answers) == (2 if chat else 4)
    assert "steps" not in answers[0].ulens


def test_the_manuals_example(server, smol, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "serving.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    code = "\n".join(block for block in blocks if "localhost" in block)
    names = {"MODEL": smol.name}
    for name, value in clients.OFFLINE.items():
        monkeypatch.setenv(name, value)
    exec(code.replace("http://localhost:8000", server.url), names)
    assert names["ulens"]["score"] > 0
    assert 0 <= ulens_of(names["message"])["percentile"] <= 1  # from the bundled reference
    sample = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    assert ulens_of(sample).keys() == names["ulens"].keys()


def test_readings_for_each_token_on_request(server, smol):
    [answer] = server.checked("Once upon", extra={"vllm_xargs": {"ulens_steps": True}})
    want = smol.trace(answer.prompt, answer.ids)
    assert answer.ulens["steps"].keys() == {"entropy", "cone", "alignment", "shares"}
    for name, values in answer.ulens["steps"].items():
        np.testing.assert_allclose(values, getattr(want, name), 1e-3, 1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_spans_on_request(server, smol, stream):
    extra = {"vllm_xargs": {"ulens_spans": "word"}}
    [answer] = server.checked("Once upon", extra=extra, stream=stream, temperature=0)
    want = smol.trace(answer.prompt, answer.ids).spans("word")
    assert len(answer.ulens["spans"]) == len(want) > 0
    for got, span in zip(answer.ulens["spans"], want, strict=True):
        assert got["text"] == answer.ulens["text"][got["start"] : got["end"]] == span.text
        assert got["doubt"] == pytest.approx(span.doubt, abs=1e-3)
    with pytest.raises(openai.BadRequestError, match="ulens_spans must be sentence or"):
        server.request("Hi", extra={"vllm_xargs": {"ulens_spans": "line"}})


def test_chunked_prefill_and_then_a_prefix_cache_hit(server):
    [first] = server.checked(LONG, max_tokens=3)
    hits = server.metric("vllm:prefix_cache_hits_total")
    [second] = server.checked(LONG, max_tokens=3)
    assert len(first.prompt) > 64
    assert server.metric("vllm:prefix_cache_hits_total") >= hits + 64
    assert first.ids == second.ids


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string(server, stream):
    [answer] = server.checked("1, 2, 3,", stop=["5"], stream=stream, max_tokens=20)
    assert (answer.text, answer.finish_reason) == (" 4, ", "stop")


def test_logits_are_read_before_a_grammar_or_a_bias(server):
    grammar = {"structured_outputs": {"choice": ["zebra"]}}
    [answer] = server.checked("2 + 2 =", extra=grammar)
    assert (answer.text, answer.ulens["defer_reason"]) == ("zebra", "grammar")
    anything = {"structured_outputs": {"regex": "[ 0-9,]+"}}
    assert server.checked("1, 2, 3,", extra=anything)[0].ulens["flags"] == []
    assert server.checked("2 + 2 =", logit_bias={"1000": 100}, max_tokens=2)[0].ids == [1000] * 2


def test_the_policy_accepts_defers_and_says_why(server, smol, policy):
    [sure] = server.checked("1, 2, 3, 4, 5,", stop=["7"])
    [unsure] = server.checked("The", stop=[" of", " is", " the", ","], max_tokens=12)
    [empty] = server.checked("The", logit_bias={"2": 100})
    [cut_off] = server.checked("1, 2, 3, 4, 5,", max_tokens=2)
    assert [
        (a.ulens["decision"], a.ulens["defer_reason"]) for a in (sure, unsure, empty, cut_off)
    ] == [
        ("accept", None),
        ("defer", "above threshold"),
        ("defer", "empty"),
        ("defer", "unfinished"),
    ]
    for answer in (sure, unsure):
        assert answer.ulens["error_probability"] == policy.probability(answer.ulens["score"])
    assert cut_off.ulens["score"] < policy.threshold
    assert cut_off.ulens["error_probability"] is None


def test_responses_with_labels_are_input_for_eval(server, tmp_path, capsys):
    answers = server.answers(["1, 2, 3,", "The"], logit_bias={"2": 100})
    lines = [json.dumps({"ulens": a.ulens, "wrong": bool(n)}) for n, a in enumerate(answers)]
    (tmp_path / "served.jsonl").write_text("\n".join(lines))
    assert main(["eval", "--scored", str(tmp_path / "served.jsonl"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["left_out"]["raw"]["ulens"]["auroc"]["value"] == 1


def test_a_batch_of_chats(server, smol):
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Name a colour.")]
    body = {"model": smol.name, "messages": chats, "max_tokens": 2, "temperature": 0}
    request = urllib.request.Request(
        f"{server.url}/v1/chat/completions/batch",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        choices = json.load(response)["choices"]
    for choice, chat in zip(choices, chats, strict=True):
        [alone] = server.checked(chat[0]["content"], chat=True, max_tokens=2)
        assert choice["ulens"]["score"] == pytest.approx(alone.ulens["score"], rel=1e-3)


@pytest.mark.parametrize(("calls", "parallel"), [(1, False), (2, False), (2, True)])
def test_tool_calls_that_the_client_does_not_get_have_no_spans(server, calls, parallel):
    text = json.dumps([{"name": "f", "arguments": {"name": "x"}}] * calls)
    extra = {"structured_outputs": {"choice": [text]}, "vllm_xargs": {"ulens_spans": "json"}}
    asked = {"chat": True, "max_tokens": 60, "parallel_tool_calls": parallel, "extra": extra}
    [answer] = server.answers("Hi", **asked)
    assert answer.ulens["text"] == (text if calls == 1 or parallel else None)


def test_the_counter_has_each_decision_and_flag(server):
    def counts():
        labels = [{"decision": "accept"}, {"decision": "defer", "flags": "empty,forced"}, {}]
        return np.array([server.metric("ulens_answers_total", **some) for some in labels])

    before = counts()
    server.answers("1, 2, 3, 4, 5,", stop=["7"])
    server.answers(["The", "A"], logit_bias={"2": 100})
    assert (counts() - before).tolist() == [1, 2, 3]


@pytest.mark.parametrize("option", ["ulens_trace", "ulens_space"])
def test_traces_and_the_space_need_the_operators_consent(server, option):
    with pytest.raises(openai.BadRequestError, match="allow_traces"):
        server.request("Hi", ours={option: True}, stream=True)


def test_the_histogram_counts_each_score(server):
    def totals():
        return np.array([server.metric(f"ulens_score_{part}") for part in ("count", "sum")])

    before = totals()
    scores = [answer.ulens["score"] for answer in server.answers(["A", "B"], max_tokens=2)]
    assert totals() - before == pytest.approx([2, sum(scores)])
    assert server.metric("ulens_score_bucket", le="+Inf", readout_at="prompt_end") == totals()[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("options", [{"ulens_steps": [1]}, {"ulens": 1}])
def test_a_malformed_option_gets_a_400(server, options, chat, stream):
    with pytest.raises(openai.BadRequestError, match="ulens_steps"):
        server.request("Hi", chat=chat, stream=stream, ours=options)


def test_requests_that_have_no_single_answer_are_still_served(server):
    counted = server.metric("ulens_score_count")
    [beam] = server.answers("Hi", max_tokens=2, extra={"use_beam_search": True})
    assert beam.ids
    assert beam.ulens is None
    [echo] = server.answers("Hi there", max_tokens=0, echo=True)
    dropped = 1 if version("vllm").startswith("0.35.") else 0  # whose id that release still lists
    assert (len(echo.ids), echo.ulens) == (dropped, None)
    assert server.metric("ulens_score_count") == counted


def test_16_requests_at_once_with_aborts_and_preemption_leave_nothing_behind(server):
    def ask(number):
        # Each needs a second block of the cache by its fourth token, and keeps it for six more.
        # Three that overlap then need more blocks than there are.
        prompt = [100 + number, *range(300, 329)]
        if number % 4:
            return server.answers(prompt, stream=bool(number % 2), max_tokens=10)
        with server.request(prompt, stream=True, max_tokens=90) as stream:
            next(iter(stream))
        return []

    with ThreadPoolExecutor(16) as pool:
        answers = [answer for found in pool.map(ask, range(16)) for answer in found]
    assert len(answers) == 12
    for answer in answers:
        server.subject.check(answer.ulens, answer.prompt, answer.ids, answer.finish_reason)
    assert server.metric("vllm:num_preemptions_total") > 0
    deadline = time.monotonic() + 30
    while server.metric("test_live_requests") and time.monotonic() < deadline:
        time.sleep(0.5)
    assert server.metric("test_live_requests") == 0
    # Where its video decoder is not installed, vLLM 0.35 says so with a traceback.
    harmless = "torchcodec.decoders was found but failed to import\nTraceback"
    assert "Traceback" not in server.log.read_text().replace(harmless, "")


def test_tokens_are_the_same_without_the_plugin(server, smol):
    requests = [{"chat": True}, {"stream": True, "n": 2, **SAMPLED}]
    with_it = [server.answers("Name a fruit.", **options) for options in requests]
    with serve(smol, None) as plain:
        for options, answers in zip(requests, with_it, strict=True):
            without = plain.answers("Name a fruit.", **options)
            assert [a.ids for a in without] == [a.ids for a in answers]
            assert [a.ulens for a in without] == [None] * len(answers)
        plain.request("Hi", extra={"vllm_xargs": {"ulens_steps": "ignored"}})
        assert plain.metric("ulens_score_count") == 0


def test_a_marker_in_ordinary_tokens(server):
    grammar = {"structured_outputs": {"choice": ["<think>Hm.</think><b>"]}}
    [answer] = server.checked("Why?", extra=grammar, max_tokens=24)
    assert (answer.ulens["readout_at"], answer.ulens["flags"]) == ("think_end", ["forced"])
