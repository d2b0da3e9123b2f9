"""A tiny Qwen3 in vLLM's own class: thinking, speculation, compilation and parallelism."""

import json

import pytest

from tests.support import tiny
from tests.support.vllm.server import serve

NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2})
PARSER = ("--reasoning-parser", "deepseek_r1")


def script(text):
    """Options under which the model says `text` over and over."""
    return {"extra": {"allowed_token_ids": tiny.ids(text)}, "temperature": 0}


@pytest.fixture(scope="module")
def server(qwen):
    with serve(qwen, {}, *PARSER, "--speculative-config", NGRAM, compiled=True) as running:
        yield running


def thinking(server, **options):
    """Answers over so few tokens that the marker turns up, and that drafts are often right."""
    options = {"temperature": 2, "seed": 1, "max_tokens": 16, "n": 4, **options}
    allowed = {"allowed_token_ids": [*tiny.ids("ab"), tiny.MARKER], "skip_special_tokens": False}
    answers = server.answers("abab</think>abba<think>", chat=True, extra=allowed, **options)
    for answer in answers:
        if answer.ulens["thinking_steps"] < len(answer.ids):
            server.subject.check(answer.ulens, answer.prompt, answer.ids, answer.finish_reason)
    assert any(answer.ulens["readout_at"] == "think_end" for answer in answers)
    return answers


@pytest.mark.parametrize("stream", [False, True])
def test_a_reasoning_parser_and_speculation(server, stream):
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    drafted = server.metric("vllm:spec_decode_num_draft_tokens_total")
    for answer in thinking(server, stream=stream):
        assert "forced" in answer.ulens["flags"]
        if answer.ulens["readout_at"] == "think_end":
            assert tiny.ids(answer.reasoning) == answer.ids[: answer.ulens["thinking_steps"] - 1]
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total") - accepted
    assert 0 < accepted < server.metric("vllm:spec_decode_num_draft_tokens_total") - drafted


def test_a_thinking_budget_is_named_beside_a_penalty(server):
    extra = {"thinking_token_budget": 2, "repetition_penalty": 1.0001}
    [answer] = server.answers("Why?<think>", chat=True, extra=extra, max_tokens=6)
    assert (answer.ulens["overrides"], tiny.MARKER in answer.ids) == (["budget"], True)


def test_a_stop_string_inside_an_accepted_run(server):
    [answer] = server.checked("aaaaaaaa", stop=["aaa"], max_tokens=20, **script("a"))
    assert (len(answer.ids), answer.finish_reason) == (3, "stop")


def test_an_answer_that_ends_on_its_marker_has_no_score(server):
    options = {"logit_bias": {str(tiny.MARKER): 100}, "max_tokens": 2}
    extra = {"min_tokens": 1, "stop_token_ids": [tiny.MARKER]}
    [answer] = server.answers("Why?", extra=extra, **options)
    assert answer.ids[1:] == [tiny.MARKER]
    assert (answer.ulens["score"], answer.ulens["readout_at"]) == (None, "think_end")
    want = server.subject.trace(answer.prompt, answer.ids)
    assert answer.ulens["mean_entropy"] == pytest.approx(want.mean_entropy, rel=1e-3)


def test_the_model_was_compiled_with_the_plugin_on(server):
    assert "TRACED GRAPH" in server.log.read_text()


@pytest.mark.parallel
@pytest.mark.parametrize(
    "option",
    ["--tensor-parallel-size=2", "--pipeline-parallel-size=2", "--async-scheduling"],
)
def test_work_that_overlaps(qwen, option):
    with serve(qwen, {}, *PARSER, option) as server:
        thinking(server, max_tokens=8)
        server.checked("A prompt that is long enough to be read in two chunks.", stream=True)
        server.checked("aaaaaaaa", stop=["aaa"], max_tokens=20, **script("a"))


def test_speculation_flags_only_what_was_overridden(server):
    [plain] = server.checked("abababab", max_tokens=12, extra={"ignore_eos": True})
    prompt = [*plain.prompt, *plain.ids, *plain.prompt]  # so that there are drafts to verify
    drafted = server.metric("vllm:spec_decode_num_draft_tokens_total")
    [plain] = server.checked(prompt, max_tokens=12)
    unused = next(token for token in range(256) if token not in plain.ids)
    [harmless] = server.checked(prompt, max_tokens=12, logit_bias={str(unused): -100})
    [bitten] = server.checked(prompt, max_tokens=12, logit_bias={str(plain.ids[-1]): -100})
    assert ["forced" in a.ulens["flags"] for a in (plain, harmless, bitten)] == [False, False, True]
    assert server.metric("vllm:spec_decode_num_draft_tokens_total") > drafted
