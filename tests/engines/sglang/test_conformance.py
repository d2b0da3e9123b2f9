import json
import urllib.request

import pytest

from tests.support.conformance import ServerConformance, bias, checked, every_way
from tests.support.sglang.server import serve
from tests.support.subjects import everything, retrained_copy

ADMIN_KEY = "of-the-tests"


@pytest.fixture(scope="module")
def engine(llama):
    options = "--enable-custom-logit-processor", "--admin-api-key", ADMIN_KEY
    with serve(llama, everything(llama), *options) as served:
        yield served


class TestSglang(ServerConformance):
    pass


@every_way
def test_any_stop_that_matches_at_once_leaves_an_empty_answer(engine, way):
    first = engine.subject.tokenizer.encode("N")
    for stop in ({"stop_regex": "N"}, {"stop_token_ids": first}, {"stop": [""]}):
        [choice] = engine.choices("2", extra=stop, **way)
        assert (choice["text"], choice["ulens"]["defer_reason"]) == ("", "empty"), stop


def test_each_stage_is_named_beside_a_penalty(engine):
    from sglang.srt.sampling import custom_logit_processor as known

    # It is sent as a pickle, which must not name this module: the server cannot import it.
    reverse = eval("lambda self, logits, params=None: -logits", {"__name__": "__main__"})
    members = {"__call__": reverse, "__module__": "__main__"}
    own = type(known.CustomLogitProcessor)("Reverse", (known.CustomLogitProcessor,), members)

    def overrides(prompt, ours=None, **extra):
        asked = {"max_tokens": 1, "presence_penalty": 0.1, "extra": extra, "ours": ours}
        return checked(engine, prompt, **asked)[0]["overrides"]

    banned = {"token_ids": engine.subject.tokenizer.encode("N")}
    ban = known.DisallowedTokensLogitsProcessor.to_str()
    assert overrides("2") == overrides("2", regex="N.*") == overrides("2", min_tokens=1) == []
    assert (
        overrides("2", regex="Yes")
        == overrides("2", regex="Y", **bias(engine, "#", -9))
        == ["grammar"]
    )
    assert overrides("3", min_tokens=1) == ["budget"]
    assert overrides("2", banned, custom_logit_processor=ban) == ["ban"]
    assert overrides("2", custom_logit_processor=own.to_str()) == ["Reverse"]


def test_weights_that_replace_the_first_are_not_judged_by_its_policy(engine):
    def decision_after_loading(folder):
        body = json.dumps({"model_path": str(folder)}).encode()
        url = f"{engine.url}/update_weights_from_disk"
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        urllib.request.urlopen(urllib.request.Request(url, body, headers)).close()
        return engine.ask("2")[0]["defer_reason"]

    assert decision_after_loading(retrained_copy(engine.subject)) == "other model"
    assert decision_after_loading(engine.subject.name) is None


def test_a_reasoning_parser_that_takes_the_whole_answer(llama):
    with serve(llama, everything(llama), "--reasoning-parser", "deepseek-r1") as server:
        for stream in (False, True):
            asked = {"chat": True, "stream": stream, "ours": {"ulens_spans": "word"}}
            [taken], [kept] = (server.choices(prompt, **asked) for prompt in "21")
            assert (taken["text"], taken["ulens"]["defer_reason"]) == ("", "empty")
            assert (taken["ulens"]["text"], taken["ulens"]["spans"]) == ("", [])
            assert (kept["text"], kept["ulens"]["flags"]) == ("Yes", [])
