"""`Grounding.fit`, on tiny models whose answers are labelled by a rule that their states show."""

import copy
import functools
import json
import zlib

import numpy as np
import pytest
import torch

from tests.support import oracle, tiny
from ulens_fast import Grounding, Space, attach
from ulens_fast.cli import main
from ulens_fast.engines.hf import grounding_fit
from ulens_fast.fitting import grounding as grounding_corpus
from ulens_fast.fitting.grounding import Frame, is_a_clear_gain
from ulens_fast.fitting.stored import BUNDLED

TINY_CONTEXT = {"max_position_embeddings": 4096}
THINKS = tiny.TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"
TEXTS = functools.cache(grounding_corpus._texts)  # parsing them takes as long as a small fit


@pytest.fixture
def small(monkeypatch):
    """A corpus of 160 short questions. An answer is wrong by a hash of its text."""
    frame = Frame("one", (0, 0.25), 4, "{question}", system="Be brief.", questions=8, batch=4)
    monkeypatch.setattr(grounding_corpus, "_texts", TEXTS)
    monkeypatch.setattr(grounding_fit, "frames", lambda rule: [frame])
    monkeypatch.setattr(
        grounding_corpus, "is_wrong", lambda said, key: zlib.crc32(f"{said}{key}".encode()) % 2 == 1
    )


@pytest.fixture
def tokens(monkeypatch):
    """The size of each forward pass of any tiny model."""
    sizes, embed = [], torch.nn.Embedding.forward

    def counted(self, ids):
        sizes.append(ids.numel())
        return embed(self, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", counted)
    return sizes


def test_the_examples_are_those_of_a_teacher_forced_pass(model, small, monkeypatch):
    seen, examples_in = [], grounding_fit.examples_in

    def spy(question, trace, response, states):
        seen.append((question, trace, examples_in(question, trace, response, states)))
        return seen[-1][2]

    monkeypatch.setattr(grounding_fit, "examples_in", spy)
    grounding = Grounding.fit(model, tiny.tokenizer(), think_end=None)
    assert (grounding.space.block, len(seen)) == (tiny.BLOCK, 160)
    for question, trace, [example] in [one for one in seen if one[2]][::19]:
        prompt = tiny.tokenizer().apply_chat_template(question.chat, add_generation_prompt=True)
        ids = [*prompt["input_ids"], *trace.token_ids.tolist()]
        states = oracle.states(model, tiny.BLOCK, ids)[-len(trace) - 1 : -1]
        units = (states / states.norm(dim=1, keepdim=True)).numpy()
        np.testing.assert_allclose(example.states, [units.mean(0), units[-1], units[0]], 0, 1e-4)


def test_it_is_fitted_once_and_then_found_by_the_weights(model, small, tokens):
    before = oracle.attributes(model)
    with attach(model, tiny.tokenizer(), space=tiny.space(), grounding=True) as lens:
        assert sum(tokens) == lens.grounding.report["prompt_end"]["forward_tokens"]
    assert oracle.attributes(model) == before
    tokens.clear()
    assert Grounding.fit(tiny.model(), tiny.tokenizer()).id == lens.grounding.id
    assert not tokens
    assert Grounding.fit(tiny.model(seed=1), tiny.tokenizer()).id != lens.grounding.id


def test_an_interrupted_fit_resumes_to_the_same_grounding(
    model, small, tokens, monkeypatch, tmp_path, cache
):
    with monkeypatch.context() as patch:
        patch.setenv("ULENS_FAST_CACHE", str(tmp_path / "whole"))
        whole = Grounding.fit(model, tiny.tokenizer())
    total = sum(tokens)

    def interrupt(*_):
        if sum(tokens) > 1.7 * total:
            raise KeyboardInterrupt

    with model.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        Grounding.fit(model, tiny.tokenizer())
    tokens.clear()
    resumed = Grounding.fit(model, tiny.tokenizer())
    assert (resumed.id, resumed.report) == (whole.id, whole.report)
    assert sum(tokens) < total / 2
    assert not list(cache.glob("*/*.partial"))


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
@pytest.mark.large
def test_the_whole_corpus_keeps_to_the_limit_and_teaches_a_random_model_nothing(
    name, tokens, monkeypatch
):
    monkeypatch.setattr(grounding_fit, "MOST_FORWARD_TOKENS", 9000)
    with pytest.raises(ValueError, match=r"gave \d right answers.*too little to learn from"):
        Grounding.fit(tiny.model(name, **TINY_CONTEXT), tiny.tokenizer(), think_end=None)
    assert 6000 < sum(tokens) <= 9000


def test_no_clear_gain_is_said(model, small, monkeypatch, caplog):
    monkeypatch.setattr(grounding_fit, "is_a_clear_gain", lambda found: False)
    Grounding.fit(model, tiny.tokenizer())
    assert "Cross-validated, `ungrounded` has an AUROC of" in caplog.text


@pytest.mark.large
def test_a_model_that_can_think_gets_a_probe_for_each_rule(model, small):
    tokenizer = tiny.tokenizer(template=THINKS)

    def end_the_thinking(_module, _args, options, output):
        """One token after it opens."""
        last = options["input_ids"][..., -output.logits.shape[1] :]
        output.logits[..., tiny.THINK] = -99
        output.logits[..., tiny.MARKER] = torch.where(last == tiny.ids("x")[0], 99, -99)
        output.logits[..., tiny.ids("x")[0]] = torch.where(last == tiny.THINK, 99, -99)

    model.register_forward_hook(end_the_thinking, with_kwargs=True)
    plain = Grounding.fit(model, tokenizer, think_end=None)
    both = Grounding.fit(model, tokenizer)
    assert (set(plain.probes), set(both.probes)) == ({"prompt_end"}, {"prompt_end", "think_end"})
    assert Grounding.fit(model, tokenizer, think_end=None).id == plain.id


def test_a_template_that_refuses_a_system_prompt(model, small):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}"
    assert Grounding.fit(model, tiny.tokenizer(template=refusal + tiny.TEMPLATE)).probes
    bare = copy.deepcopy(tiny.tokenizer())
    bare.chat_template = None
    with pytest.raises(ValueError, match="has no template"):
        Grounding.fit(tiny.model(seed=1), bare)


def test_a_fit_that_failed_is_not_replayed_once_its_cause_is_gone(small):
    with pytest.raises(ValueError, match="gave 0 right answers"):
        Grounding.fit(tiny.model(max_position_embeddings=16), tiny.tokenizer())
    assert Grounding.fit(tiny.model(), tiny.tokenizer()).probes


def test_another_marker_gets_another_fit(model, small):
    markers = [Grounding.fit(model, tiny.tokenizer(), think_end=m).marker for m in (None, 7, None)]
    assert markers == [None, (7,), None]


def test_a_cache_that_cannot_be_written_costs_only_a_warning(model, small, cache, caplog):
    cache.write_text("a file, and no folder")
    assert Grounding.fit(model, tiny.tokenizer()).probes
    assert "could not be cached" in caplog.text


def test_the_commands_from_a_fit_to_a_policy(model, small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.generation_config.eos_token_id = list(range(0, 256, 3))
    model.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    tiny.space().save("space")
    rows = [{"prompt": f"{n}?", "response": "So", "finish_reason": "stop"} for n in range(90)]

    def run(*words, fails=False):
        loading = ["--model", "model", "--space", "space", "--dtype", "float32"]
        assert (
            main([*words, *loading * (words[0] != "calibrate" and "--scored" not in words)])
            == fails
        )
        return capsys.readouterr()[fails]

    def write(name, records):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))

    write("log.jsonl", rows)
    printed = run("fit", "--grounding", "--save-grounding", "saved", "--reference", "log.jsonl")
    grounding = Grounding.load("saved")
    assert f"Grounding {grounding.id}" in printed
    assert "a lead of" in printed
    assert "no sources" in run("fit", "--grounding", "--reference", fails=True)
    assert "--save-grounding FILE" in run("fit", "--grounding", "saved", fails=True)
    assert "question is missing" in run("ask", "--grounding", "x.safetensors", fails=True)
    (tmp_path / "plain.jsonl").write_text(run("score", "log.jsonl"))
    assert "without the grounding" in run(
        "fit", "--grounding", "--reference", "plain.jsonl", fails=True
    )
    assert "Ungrounded " in run("ask", "Why?", "--max-new-tokens", "3", "--grounding", "saved")

    scored = [json.loads(line) for line in run("score", "--grounding", "log.jsonl").splitlines()]
    assert {record["grounding_id"] for record in scored} == {grounding.id}
    write("scored.jsonl", [r | {"wrong": r["ungrounded_percentile"] > 0.6} for r in scored])
    printed = run("eval", "--scored", "scored.jsonl")
    assert "Best signal here: ungrounded, with an AUROC of 100" in printed
    run("calibrate", "scored.jsonl", "--signal", "ungrounded", "--defer", "0.4", "-o", "policy")
    assert (
        json.loads((tmp_path / "policy").read_text())["grounding"]["probes"]
        == grounding.to_dict()["probes"]
    )

    write("asked.jsonl", [{"question": f"{n}?", "context": "So."} for n in range(20)])
    asked = "eval", "--data", "asked.jsonl", "-o", "run", "--max-new-tokens", "30"
    run(*asked, "--grounding", "saved")
    assert "grounding_id was" in run(*asked, fails=True)
    monkeypatch.setenv("ULENS_FAST_CACHE", "elsewhere")
    run("calibrate", "run", "--signal", "ungrounded", "--defer", "0.4", "-o", "policy")
    assert (
        json.loads((tmp_path / "policy").read_text())["grounding"]["probes"]
        == grounding.to_dict()["probes"]
    )
    aim = "calibrate", "scored.jsonl", "--signal", "ungrounded", "--defer", "0.4"
    assert "Give --grounding" in run(*aim)
    assert "Give --grounding" not in run(*aim, "--grounding", "saved")


@pytest.mark.parametrize("file", sorted(BUNDLED.glob("Smol*.safetensors")), ids=lambda f: f.stem)
def test_every_bundled_chat_model_has_a_grounding_for_each_of_its_rules(file):
    space, grounding = Space.load(file), Grounding.load(BUNDLED / "groundings" / file.name)
    assert (grounding.weights, grounding.space.block) == (space.provenance["weights"], space.block)
    assert len(grounding.probes) == (2 if "SmolLM3" in file.name else 1)
    assert all(map(is_a_clear_gain, grounding.report.values()))
    assert grounding.report["prompt_end"]["forward_tokens"] <= 40_000
