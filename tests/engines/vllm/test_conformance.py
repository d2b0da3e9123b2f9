"""The scripted model behind `vllm serve`, with EAGLE-3 speculation throughout."""

import dataclasses
import json
import os
import time
import urllib.request

import numpy as np
import openai
import pytest

from tests.support import scripted
from tests.support.conformance import ServerConformance, checked, text_of
from tests.support.serving import MADE_UP_PACKAGES
from tests.support.subjects import everything, retrained_copy
from tests.support.vllm import drafters
from tests.support.vllm.server import serve
from ulens_fast.client import ulens_of


@pytest.fixture(scope="module")
def engine(llama):
    speculation = json.dumps(drafters.eagle3(llama))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
        with serve(llama, everything(llama), "--speculative-config", speculation) as served:
            patch.undo()
            yield served


class TestVllm(ServerConformance):
    pass


def drafts(server):
    names = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft"))
    return np.array([server.metric(name) for name in names])


def test_the_drafter_gets_its_own_states(engine):
    before = drafts(engine)
    checked(engine, "Say 1")
    accepted, drafted = drafts(engine) - before
    assert 3 <= accepted < drafted


def post(server, path, **body):
    """The response, or a stream's events."""
    body |= {
        "model": server.model,
        "temperature": 0,
        "vllm_xargs": {"ulens_steps": body.pop("steps", 1)},
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        if not body["stream"]:
            return json.load(response)
        return [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_and_messages(engine, stream):
    [want], chat = checked(engine, "Say 1"), [{"role": "user", "content": "Say 1"}]
    asked = {
        "/v1/responses": {"input": chat, "max_output_tokens": 12, "stream": stream},
        "/v1/messages": {"messages": chat, "max_tokens": 12, "stream": stream},
    }
    response, message = (post(engine, path, **body) for path, body in asked.items())
    if stream:
        assert response[-1]["type"] == "response.completed"
        response = response[-1]["response"]
        [message] = [event for event in message if event["type"] == "message_delta"]
    for ulens in (response["ulens"], message["ulens"]):
        assert ulens["score"] == pytest.approx(want["score"], rel=1e-3)
        assert ulens["flags"] == []
        assert (ulens["percentile"], len(ulens["steps"]["entropy"])) == (None, 8)
    for path, body in asked.items():
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post(engine, path, steps="all", **body)


def test_anthropics_client_and_the_responses_client_get_it(engine):
    import anthropic

    [want], chat = checked(engine, "Say 1"), [{"role": "user", "content": "Say 1"}]
    ours = {"model": engine.model, "extra_body": {"ulens_spans": "word", "temperature": 0}}
    messages = anthropic.Anthropic(base_url=engine.url, api_key="none", max_retries=0).messages
    with messages.stream(messages=chat, max_tokens=12, **ours) as stream:
        replies = [list(stream), messages.create(messages=chat, max_tokens=12, **ours)]
        assert ulens_of(stream.get_final_message()) is None  # which is why the manual has a recipe
    for stream in (False, True):
        reply = engine.client.responses.create(
            input=chat, max_output_tokens=12, stream=stream, **ours
        )
        replies.append(list(reply)[-1] if stream else reply)
    for ulens in map(ulens_of, replies):
        assert (ulens["text"], ulens["score"]) == ("Yes", pytest.approx(want["score"], rel=1e-3))


def test_a_response_that_is_made_in_the_background_keeps_its_score(engine):
    [want], chat = checked(engine, "Say 1"), [{"role": "user", "content": "Say 1"}]
    asked = {"input": chat, "max_output_tokens": 12, "background": True, "stream": False}
    response, deadline = post(engine, "/v1/responses", **asked), time.monotonic() + 120
    while response["status"] in ("queued", "in_progress") and time.monotonic() < deadline:
        assert "ulens" not in response
        time.sleep(0.2)
        with urllib.request.urlopen(f"{engine.url}/v1/responses/{response['id']}") as page:
            response = json.load(page)
    assert response["ulens"]["score"] == pytest.approx(want["score"], rel=1e-3)


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"prompt": "1", "vllm_xargs": 1}'])
def test_a_malformed_body_gets_vllms_own_400(engine, body):
    headers = {"Content-Type": "application/json"}
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(
            urllib.request.Request(f"{engine.url}/v1/completions", body, headers)
        )


def test_a_stop_token_that_matches_at_once_leaves_an_empty_answer(engine):
    [choice] = engine.choices("2", extra={"stop_token_ids": engine.subject.tokenizer.encode("N")})
    assert (choice["text"], choice["ulens"]["defer_reason"]) == ("", "empty")


def test_a_least_length_is_no_ban(engine):
    assert engine.ask("3", max_tokens=1, extra={"min_tokens": 1})[0]["overrides"] == ["budget"]


def test_what_a_reasoning_parser_hides_stays_hidden(llama):
    chat = [{"role": "user", "content": "2"}]
    with serve(llama, everything(llama), "--reasoning-parser", "deepseek_r1") as server:
        for stream in (False, True):
            asked = {"chat": True, "stream": stream, "extra": {"include_reasoning": False}}
            [taken], [kept] = (
                server.choices(p, ours={"ulens_spans": "word"}, **asked) for p in "21"
            )
            assert (taken["text"], taken["ulens"]["defer_reason"]) == ("", "empty")
            assert (taken["ulens"]["text"], taken["ulens"]["spans"]) == ("", [])
            assert (kept["text"], kept["ulens"]["text"], kept["ulens"]["flags"]) == (
                "Yes",
                "Yes",
                [],
            )
            assert "hm" not in json.dumps(kept["ulens"])
            with pytest.raises(openai.BadRequestError, match="include_reasoning"):
                server.ask("1", **asked)

            response = post(
                server, "/v1/responses", input=chat, max_output_tokens=12, stream=stream
            )
            message = post(server, "/v1/messages", messages=chat, max_tokens=12, stream=stream)
            if stream:
                response = response[-1]["response"]
                [message] = [event for event in message if event["type"] == "message_delta"]
            assert response["ulens"]["defer_reason"] == message["ulens"]["defer_reason"] == "empty"
        assert server.choices("2")[0]["ulens"]["decision"] == "accept"  # a completion is not parsed


def test_a_policy_of_other_weights_stops_the_server(llama):
    retrained = dataclasses.replace(llama, name=str(retrained_copy(llama)))
    with pytest.raises(RuntimeError, match="its weights are"), serve(retrained, everything(llama)):
        pass


def test_multi_token_prediction(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(MADE_UP_PACKAGES), prepend=os.pathsep)  # for torchvision
    subject = drafters.qwen35_with_mtp(tmp_path)
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    with serve(subject, everything(subject), "--speculative-config", speculation) as server:
        assert [text_of(checked(server, f"Say {n}")[0]) for n in "12"] == [
            scripted.SCRIPTS[n] for n in "12"
        ]
        checked(server, "Say 4", n=2, temperature=2, seed=1, max_tokens=8)
        accepted, drafted = drafts(server)
    assert 0 < accepted < drafted
