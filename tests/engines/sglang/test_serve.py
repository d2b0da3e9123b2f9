"""SmolLM2-135M behind SGLang's server, with so little cache that it retracts."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import openai
import pytest

from tests.support.conformance import checked, every_way, text_of
from tests.support.sglang.server import serve
from ulens_fast.client import ulens_of

LONG = "The quick brown fox jumps over the lazy dog, and then it runs far away. " * 4
SAMPLED = {"temperature": 1.2, "seed": 7, "frequency_penalty": 0.5, "extra": {"top_k": 20}}
OPTIONS = ("--max-total-tokens", 160, "--schedule-conservativeness", 0.01, "--random-seed", 1)


@pytest.fixture(scope="module")
def server(smol):
    with serve(
        smol, {"space": smol.space, "allow_traces": True}, *OPTIONS, "--enable-cache-report"
    ) as served:
        yield served


def post(server, path, **body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.loads(response.read() or "null")


def generate(server, ids, **sampling):
    """Through SGLang's own interface, and checked by the token ids that it reports."""
    sampling = {"temperature": 0, **sampling}
    output = post(server, "/generate", input_ids=ids, sampling_params=sampling)
    ulens = output["meta_info"]["ulens"]
    server.subject.check(ulens, ids, output["output_ids"], ulens["finish_reason"])
    return output["meta_info"]


def test_tokens_are_the_same_without_the_plugin(server, smol):
    requests = [{"chat": True}, {"stream": True, **SAMPLED}]  # the first draws of each server
    with_it = [server.choices("Name a fruit.", **options)[0] for options in requests]
    with serve(smol, None, *OPTIONS) as plain:
        without = [plain.choices("Name a fruit.", **options)[0] for options in requests]
        plain.request("Hi", ours={"ulens_steps": "ignored"})
    assert [choice | {"ulens": None} for choice in with_it] == [
        c | {"ulens": None} for c in without
    ]
    assert "ulens" not in without[0]


def test_its_own_interface_takes_an_option_at_the_top_level(server):
    asked = {"text": "1, 2, 3,", "sampling_params": {"temperature": 0, "max_new_tokens": 2}}
    assert ulens_of(post(server, "/generate", **asked, ulens_spans="word"))["text"] == " 4"
    with pytest.raises(urllib.error.HTTPError, match="400"):
        post(server, "/generate", **asked, ulens_spans="line")


def test_steps_overlap(server):
    with urllib.request.urlopen(f"{server.url}/server_info") as page:
        assert json.load(page)["disable_overlap_schedule"] is False


@every_way
def test_each_of_several_sampled_choices_has_its_own_score(server, way):
    choices = server.choices(
        "A fruit:", n=2, max_tokens=4, ours={"ulens_trace": True}, **SAMPLED, **way
    )
    for choice in choices:
        ulens, prompt = choice["ulens"], server.subject.prompt("A fruit:", way["chat"])
        server.subject.check(ulens, prompt, ulens["trace"]["token_ids"], choice["finish_reason"])
        assert text_of(ulens).removesuffix("<|im_end|>") == choice["text"]
    assert len({choice["ulens"]["score"] for choice in choices}) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_batch_of_prompts(server, stream):
    prompts = ["1, 2, 3,", "The"]
    answers = server.ask(prompts, n=2, max_tokens=2, stream=stream)
    for index, ulens in enumerate(answers):
        prompt = server.subject.prompt(prompts[index // 2], False)
        server.subject.check(ulens, prompt, ulens["trace"]["token_ids"], "length")
    assert len(answers) == 4


def test_chunked_prefill_and_then_a_prefix_cache_hit(server, smol):
    first, second = (generate(server, smol.prompt(LONG, False), max_new_tokens=3) for _ in range(2))
    assert first["prompt_tokens"] - first["cached_tokens"] > 64 < second["cached_tokens"]
    assert 0 <= second["ulens"]["percentile"] <= 1  # from the bundled reference


def test_logits_are_read_before_a_grammar(server):
    [forced] = checked(server, "2 + 2 =", extra={"regex": "zebra"})
    assert text_of(forced).startswith("zebra")
    assert (forced["flags"], forced["overrides"]) == (["forced"], ["grammar"])
    assert checked(server, "1, 2, 3,", max_tokens=4, extra={"regex": "[ 0-9,]+"})[0]["flags"] == []


def test_requests_that_are_retracted_or_dropped(server):
    def ask(number):
        prompt = [100 + number, *range(300, 311)]
        if number:
            return generate(server, prompt, max_new_tokens=24, logit_bias={"2": -100})
        with server.request(prompt, stream=True, max_tokens=24) as stream:
            next(iter(stream))
        return {"num_retractions": 0}

    with ThreadPoolExecutor(8) as pool:
        assert sum(about["num_retractions"] for about in pool.map(ask, range(8))) > 0
    assert "could not" not in server.log.read_text()


def test_an_aborted_answer_says_so(server, smol):
    asked = {"stream": True, "max_tokens": 100, "ours": {"ulens_trace": True}}
    chunks = iter(server.request("1, 2, 3,", extra={"rid": "doomed"}, **asked))
    next(chunks)
    post(server, "/abort_request", rid="doomed")
    ulens = list(chunks)[-1].choices[0].ulens
    smol.check(ulens, smol.prompt("1, 2, 3,", False), ulens["trace"]["token_ids"], "abort")
    assert ulens["finish_reason"] == "aborted"


def test_a_stream_that_is_aborted_before_its_first_token_has_a_null(server):
    def start(name):
        """The cache has room for only one such answer."""
        extra = {"rid": name, "ignore_eos": True}
        return server.request("1, 2,", max_tokens=120, stream=True, extra=extra)

    with start("running") as running, ThreadPoolExecutor(1) as pool:
        next(running)
        pending = pool.submit(lambda: list(start("waiting"))[-1])
        while not wait([pending], 0.05).done:  # it may not have arrived yet
            post(server, "/abort_request", rid="waiting")
        post(server, "/abort_request", rid="running")
        assert list(running)[-1].choices[0].ulens["finish_reason"] == "aborted"
    assert pending.result().choices[0].ulens is None


def test_the_histogram_counts_each_score(server):
    def totals():
        return np.array([server.metric(f"ulens_score_{part}") for part in ("count", "sum")])

    before = totals()
    scores = [ulens["score"] for ulens in server.ask(["A", "B"], max_tokens=2)]
    urllib.request.urlopen(f"{server.url}/health_generate").close()
    assert totals() - before == pytest.approx([2, sum(scores)])


def test_a_request_for_hidden_states_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="returns no hidden states"):
        server.request("Hi", extra={"return_hidden_states": "last"})
