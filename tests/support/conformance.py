"""What every engine must do. A test class derives from one of these, and has a fixture `engine`.

That has a `subject` from `scripted_llama`, and an `ask` like that of `Served`.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from tests.support import clients, scripted
from tests.support.groundings import expected
from ulens_fast import Policy, Space, Trace, evaluation
from ulens_fast.cli import main

WAYS = [{"chat": chat, "stream": stream} for chat in (False, True) for stream in (False, True)]
every_way = pytest.mark.parametrize("way", WAYS, ids=lambda w: "-".join(n for n in w if w[n]))


def checked(engine, prompt, **options):
    """Each answer's `ulens` object, once it has been compared with a teacher-forced pass."""
    subject, answers = engine.subject, engine.ask(prompt, **options)
    for ulens in answers:
        ids = subject.prompt(prompt, options.get("chat"))
        subject.check(ulens, ids, ulens["trace"]["token_ids"], ulens["finish_reason"])
    return answers


def text_of(ulens):
    return "".join(ulens["trace"]["tokens"])


def bias(engine, text, amount):
    return {"logit_bias": {str(token): amount for token in engine.subject.tokenizer.encode(text)}}


class Conformance:
    reads_on = False  # whether it can take a step after an answer's last token

    @every_way
    def test_a_thinking_is_read_at_its_marker(self, engine, way):
        [ulens] = checked(engine, "Say 1", **way)
        assert text_of(ulens) == scripted.SCRIPTS["1"]
        assert (ulens["readout_at"], ulens["thinking_steps"]) == ("think_end", 4)
        assert (ulens["finish_reason"], ulens["flags"]) == ("stop", [])

    def test_an_answer_with_no_thinking_is_read_at_the_prompts_end(self, engine):
        [ulens] = checked(engine, "Say 2")
        assert (text_of(ulens), ulens["readout_at"]) == (scripted.SCRIPTS["2"], "prompt_end")

    def test_a_thinking_that_the_prompt_opened(self, engine):
        [ulens] = checked(engine, "Say <think>")
        assert (ulens["thinking_steps"], ulens["flags"]) == (3, [])

    def test_an_answer_that_ends_on_its_marker(self, engine):
        [ulens] = engine.ask("Say 1", max_tokens=4)
        want = engine.subject.trace(
            engine.subject.prompt("Say 1", False), ulens["trace"]["token_ids"]
        )
        assert (ulens["readout_at"], ulens["flags"]) == ("think_end", ["empty"])
        assert ulens["mean_entropy"] == pytest.approx(want.mean_entropy, rel=1e-3)
        assert ulens["score"] == (pytest.approx(want.score, rel=1e-3) if self.reads_on else None)

    @pytest.mark.parametrize(
        ("prompt", "options", "flags", "reason"),
        [
            ("Say 2", {"max_tokens": 3}, [], "length"),
            ("Say 2", {"max_tokens": 7}, [], "stop"),  # its end token is the last one allowed
            ("Say 3", {}, ["empty"], "stop"),
            ("Say 1", {"max_tokens": 3}, ["unclosed_thinking"], "length"),
            ("<think>A long thought: h", {}, ["prefilled_thinking"], "stop"),
            ("Say 4", {"max_tokens": 34}, ["looping"], "length"),
        ],
    )
    def test_flags_and_finish_reasons(self, engine, prompt, options, flags, reason):
        [ulens] = checked(engine, prompt, **options)
        assert (ulens["flags"], ulens["finish_reason"]) == (flags, reason)

    def test_a_padded_prompt_has_no_score(self, engine):
        [ulens] = engine.ask("<pad><pad>Say 2")
        assert (ulens["flags"], ulens["score"]) == (["padded"], None)

    @pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "seed": 1}], ids=str)
    def test_forced_is_judged_by_what_happened_and_logits_are_read_raw(self, engine, sampling):
        [harmless] = checked(engine, "Say 2", **bias(engine, "#", -100), **sampling)
        [banned] = checked(engine, "Say 2", max_tokens=1, **bias(engine, "N", -100), **sampling)
        [pushed] = checked(engine, "Say 2", max_tokens=2, **bias(engine, "#", 100), **sampling)
        assert (text_of(harmless), text_of(pushed)) == (scripted.SCRIPTS["2"], "##")
        assert ["forced" in a["flags"] for a in (harmless, banned, pushed)] == [False, True, True]
        assert [a["overrides"] for a in (harmless, banned, pushed)] == [[], ["ban"], ["ban"]]

    @pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "seed": 1}], ids=str)
    def test_a_penalty_is_told_from_a_ban_in_one_request(self, engine, sampling):
        asked = {"frequency_penalty": 2, **sampling}
        [alone] = checked(engine, "Say 4", **asked)
        [harmless] = checked(engine, "Say 4", **bias(engine, "#", -100), **asked)
        [banned] = checked(engine, "Say 2", max_tokens=1, **bias(engine, "N", -100), **asked)
        assert [(a["overrides"], a["flags"]) for a in (alone, harmless)] == [(["penalty"], [])] * 2
        assert banned["overrides"] == ["ban"]
        assert "forced" in banned["flags"]

    @pytest.mark.parametrize(("temperature", "forced"), [(1, False), (2, True)])
    def test_only_a_temperature_above_1_forces(self, engine, temperature, forced):
        asked = {"temperature": temperature, "max_tokens": 4, "top_p": 1, "extra": {"min_p": 0}}
        answers = [checked(engine, "Say 4", seed=seed, **asked)[0] for seed in range(4)]
        assert any("forced" in ulens["flags"] for ulens in answers) == forced
        assert {c for a in answers for c in a["overrides"]} == (
            {"temperature"} if forced else set()
        )

    @every_way
    def test_a_stop_string(self, engine, way):
        [ulens] = checked(engine, "Say 2", stop=[", "], **way)
        assert (text_of(ulens), ulens["finish_reason"], ulens["flags"]) == ("No, ", "stop", [])

    def test_an_answer_of_nothing_but_its_stop_string_is_empty(self, engine):
        assert checked(engine, "No", stop=[", "])[0]["flags"] == ["empty"]

    def test_requests_at_once_get_their_own_readings_and_nan_spoils_only_its_own(self, engine):
        def ask(number):
            if number % 4 == 3:
                return engine.ask(f"{number}{scripted.POISON}", max_tokens=1)[0]
            return checked(engine, f"{'ab' * number} {number % 2 + 1}", stream=number % 4 == 1)[0]

        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(ask, range(8)))
        assert [ulens["score"] is None for ulens in answers] == [False, False, False, True] * 2
        assert len({ulens["score"] for ulens in answers}) == 7

    @pytest.mark.parametrize(("prompt", "rule"), [("Say 1", "think_end"), ("Say 2", "prompt_end")])
    def test_ungrounded(self, engine, prompt, rule):
        [ulens], subject = engine.ask(prompt), engine.subject
        ids = subject.prompt(prompt, False), ulens["trace"]["token_ids"]
        model = AutoModelForCausalLM.from_pretrained(subject.name)
        want = expected(subject.lens.grounding, model, *ids, rule)
        assert ulens["ungrounded"] == pytest.approx(want, abs=2e-3)
        assert ulens["grounding_id"] == subject.lens.grounding.id

    def test_each_step_and_a_further_space(self, engine):
        [ulens] = checked(engine, "Say 1")
        got = Trace.from_dict(ulens["trace"])
        want = engine.subject.trace(engine.subject.prompt("Say 1", False), got.token_ids)
        for name in ("entropy", "logprob", "top_logprob", "alignment"):
            np.testing.assert_allclose(getattr(got, name), getattr(want, name), 1e-3, 1e-4)
        np.testing.assert_allclose(
            got.extra["more"].alignment, want.extra["more"].alignment, 0, 1e-4
        )


class ServerConformance(Conformance):
    """`engine` is a `Served`, started with `everything`."""

    def test_the_policy_accepts_defers_and_says_why(self, engine):
        asked = [("2", {}), ("5", {})]
        asked += [("3", {}), ("1", {}), (scripted.POISON, {"max_tokens": 1})]
        sure, unsure, *others = (engine.ask(prompt, **options)[0] for prompt, options in asked)
        policy = Policy.load(engine.subject.folder / "policy.json")
        assert (sure["decision"], sure["defer_reason"]) == ("accept", None)
        assert sure["error_probability"] == policy.probability(sure["score"])
        assert unsure["score"] > policy.threshold
        assert unsure["defer_reason"] == "above threshold"
        assert unsure["error_probability"] == policy.probability(unsure["score"])
        assert {ulens["decision"] for ulens in (unsure, *others)} == {"defer"}
        assert [ulens["defer_reason"] for ulens in others[:2]] == ["empty", "other rule"]

    def test_the_policy_defers_by_name_what_it_was_not_calibrated_under(self, engine):
        [penalized] = engine.ask("4", frequency_penalty=2)
        [banned] = engine.ask("2", max_tokens=1, **bias(engine, "N", -100))
        assert [ulens["defer_reason"] for ulens in (penalized, banned)] == ["penalty", "ban"]

    @every_way
    def test_the_text_holds_no_thinking_stop_string_or_end_token(self, engine, way):
        ours = {"ulens_spans": "word", "ulens_trace": True}
        for prompt, stop, shown in [
            ("1", None, "Yes"),
            ("2", [", O"], "No"),
            ("2", None, "No, OK"),
        ]:
            [choice] = engine.choices(prompt, ours=ours, stop=stop, **way)
            ulens = choice["ulens"]
            assert choice["text"].endswith(shown)
            assert ulens["text"] == ulens["response"] == shown
            words = [ulens["text"][span["start"] : span["end"]] for span in ulens["spans"]]
            assert words == [span["text"] for span in ulens["spans"]] == re.findall(r"\w+", shown)
        [unclosed] = engine.ask("1", ours=ours, max_tokens=3, **way)
        assert (unclosed["text"], unclosed["spans"], unclosed["response"]) == ("", [], "")

    def test_no_path_of_the_operators_is_sent(self, engine):
        [ulens] = engine.ask("2", ours={"ulens_space": True})
        assert Space.from_dict(ulens["space"]).id == engine.subject.lens.space.id
        assert engine.subject.name in engine.subject.lens.space.provenance["model"]
        assert str(engine.subject.folder) not in json.dumps(ulens)

    def test_the_start_says_what_is_in_use(self, engine):
        said = engine.log.read_text()
        lens = engine.subject.lens
        assert (
            f"space {lens.space.id} and grounding {lens.grounding.id} from the weights s." in said
        )
        assert "No answer gets a percentile" in said

    @every_way
    def test_only_what_is_asked_for_is_added(self, engine, way):
        [plain] = engine.choices("Say 2", **way)
        [more] = engine.choices("Say 2", ours={"ulens_steps": True, "ulens_spans": "word"}, **way)
        assert more["ulens"].keys() - plain["ulens"].keys() == {"steps", "spans", "text"}
        assert [span["text"] for span in more["ulens"]["spans"]] == ["No", "OK"]
        assert len(more["ulens"]["extra"]["more"]["alignment"]) == 7
        assert plain["ulens"]["extra"]["more"]["peak_alignment"].keys() == {"up", "down"}

    @every_way
    def test_a_malformed_option_gets_a_400(self, engine, way):
        import openai

        with pytest.raises(openai.BadRequestError, match="ulens_steps must be true or false"):
            engine.request("Hi", ours={"ulens_steps": "all"}, **way)

    @every_way
    @pytest.mark.parametrize("field", [None, "vllm_xargs", "custom_params"])
    def test_one_spelling_of_an_option_works_in_every_server(self, engine, way, field):
        ours = {"ulens_spans": "word"}
        [choice] = engine.choices("2", extra={field: ours} if field else ours, **way)
        assert [span["text"] for span in choice["ulens"]["spans"]] == ["No", "OK"]

    @pytest.mark.parametrize(
        ("extra", "message"),
        [
            ({"extra_body": {"ulens_spans": "word"}}, "goes at the top level"),
            ({"ulens": {"spans": "word"}}, "not an option of ulens_fast"),
            ({"ulens_span": "word"}, "not an option of ulens_fast"),
        ],
    )
    def test_a_misplaced_option_gets_a_400(self, engine, extra, message):
        import openai

        with pytest.raises(openai.BadRequestError, match=message):
            engine.request("Hi", chat=True, extra=extra)

    def test_the_object_reaches_the_application_through_every_client(self, engine):
        [want] = engine.choices("2", chat=True, extra=clients.OPTIONS)
        received = clients.objects_received(f"{engine.url}/v1", engine.model, "2")
        assert [way for way in clients.WAYS if not received[way]] == []
        for way, ulens in received.items():
            assert (ulens["decision"], ulens["text"]) == ("accept", "No, OK"), way
            assert ulens["score"] == pytest.approx(want["ulens"]["score"], rel=1e-3), way
            assert ulens.keys() == want["ulens"].keys(), way

    def test_eval_and_calibrate_on_the_server(self, engine, tmp_path):
        rows = [{"question": f"{n} say 2", "answer": ("No", "Paris")[n % 2]} for n in range(4)]
        (data := tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings = {"max_new_tokens": 12, "temperature": 0, "top_k": 0, "instruction": ""}
        report = evaluation.run(f"{engine.url}/v1", data, tmp_path / "run", **settings)
        assert report["answers"] == 4
        for line in (tmp_path / "run" / "answers.jsonl").read_text().splitlines():
            record = json.loads(line)
            want = engine.subject.trace(
                engine.subject.prompt(record["question"], True), record["token_ids"]
            )
            assert (record["response"], record["wrong"]) == ("No, OK", record["answer"] != "No")
            assert record["score"] == pytest.approx(want.score, rel=1e-3)
        assert json.loads((tmp_path / "run" / "run.json").read_text())["settings"]["weights"]
        assert (
            main(["calibrate", str(tmp_path / "run"), "--defer", "0.5", "-o", str(tmp_path / "p")])
            == 0
        )
        policy = Policy.load(tmp_path / "p")
        assert (policy.space.id, policy.quantization) == (engine.subject.lens.space.id, "none")
