"""`fit --reference`, the cache of references, and `eval` on questions with no answers."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.support import FIXTURES, oracle, tiny
from tests.support.made_up import write
from ulens_fast import Policy, Reference, Space, Trace, attach
from ulens_fast.cli import main
from ulens_fast.evaluation.usual_answers import EVERYDAY
from ulens_fast.fitting.stored import BUNDLED

MODEL = ("--model", "model", "--dtype", "float32", "--device", "cpu")
FIT = ("fit", *MODEL, "--words", "words.json", "--corpus", "corpus.txt", "-o", "space")
READ = (*MODEL, "--space", "space")
SHORT = ("--max-new-tokens", 6)
QUESTIONS = [f"{n * 7919 % 1000}?" for n in range(20)]


@pytest.fixture(autouse=True)
def folder(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.generation_config.eos_token_id = [tiny.EOS, *range(200, 256)]
    model.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    Path("words.json").write_text(json.dumps(tiny.WORDS))
    Path("corpus.txt").write_text("\n".join(tiny.CORPUS))
    write("questions.jsonl", [{"question": question} for question in QUESTIONS])


def fitted(cli, *source):
    cli(*FIT, "--reference", *source, "--save-reference", "reference.json")
    return Reference.load("reference.json")


def assert_alike(reference, other):
    assert reference.scores == pytest.approx(other.scores, rel=1e-3)
    assert reference.means == pytest.approx(other.means, abs=1e-4)
    assert reference.deviations == pytest.approx(other.deviations, abs=1e-4)


def test_questions_in_any_form_and_a_run_of_them_give_the_reference_of_generate(cli, model):
    reference, traces = fitted(cli, "questions.jsonl", *SHORT), []
    with attach(model, tiny.tokenizer(), space="space", on_trace=traces.append):
        for question in QUESTIONS:
            model.generate(**tiny.batch(f"user: {question}<eos>\nassistant: "), max_new_tokens=6)
    plain = [trace for trace in traces if trace.readout_at == "prompt_end"]
    assert_alike(reference, Reference.fit(plain))

    Path("q.TXT").write_text("\r\n\r\n".join(QUESTIONS * 2), encoding="utf-8-sig")
    Path("q.csv").write_text("Prompt;Solution\n" + "".join(f"{q};x\n" for q in QUESTIONS))
    cli("eval", *READ, "--data", "questions.jsonl", *SHORT, "-o", "run")
    for source in (("q.TXT", *SHORT), ("q.csv", *SHORT), ("run",)):
        assert_alike(fitted(cli, *source), reference)
    assert fitted(cli, "q.csv", *SHORT, "--limit", 15).answers <= 15


def test_logs_of_text_or_of_scores_give_one_reference_for_each_rule(cli):
    responses = ["ok"] * 20 + ["hm</think>ok"] * 12
    rows = [
        {"prompt": q, "response": r, "score": 5}
        for q, r in zip(QUESTIONS * 2, responses, strict=False)
    ]
    write("log.jsonl", rows)
    reference = fitted(cli, "log.jsonl")
    assert '"percentile": 0' not in cli("score", "log.jsonl", *READ)  # a file is no default
    cli(*FIT, "--reference", "log.jsonl")
    Path("scores.jsonl").write_text(cli("score", "log.jsonl", *READ))
    records = [*map(json.loads, Path("scores.jsonl").read_text().splitlines())]
    assert reference.scores == pytest.approx(sorted(record["score"] for record in records[:20]))
    for part in (records[:20], records[20:]):  # both are now the default
        assert np.mean([record["percentile"] for record in part]) == pytest.approx(0.5, abs=0.05)

    write("served.jsonl", [{"ulens": record} for record in records])
    chats = [
        [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["response"]}]
        for r in rows
    ]
    write("chats.jsonl", [{"messages": chat} for chat in chats])
    for source in ("scores.jsonl", "served.jsonl", "chats.jsonl"):
        assert_alike(fitted(cli, source), reference)
    found = json.loads(cli(*FIT, "--reference", "log.jsonl", "--json"))["references"]
    assert [(r["readout_at"], r["answers"]) for r in found] == [
        ("prompt_end", 20),
        ("think_end", 12),
    ]


def test_the_everyday_questions_make_the_default_for_these_weights_alone(cli, model, cache, caplog):
    cli(*FIT)
    ask = ("ask", "Why?", *READ, *SHORT)
    assert "No percentile. No reference is in use" in cli(*ask)
    reference = fitted(cli, *SHORT)
    assert "No percentile. No reference is in use" in cli(*ask)
    cli(*FIT, "--reference", *SHORT)
    assert reference.answers > len(EVERYDAY.read_text().splitlines()) / 2
    answer = json.loads(cli(*ask, "--json"))
    assert answer["percentile"] == np.mean(np.array(reference.scores) < answer["score"])
    printed = cli(*ask, "--html", "page.html")
    line = f"Of this model's usual answers, {answer['percentile']:.0%} score lower than this one."
    assert line in printed
    assert line in Path("page.html").read_text()
    assert "No percentile. No reference is in use" in cli(*ask, "--reference", "none")

    def percentile(model):
        with attach(model, tiny.tokenizer(), space="space") as lens:
            return lens.score([[1]], [tiny.ids("ok<eos>")])[0].percentile

    assert percentile(model) is not None
    assert percentile(tiny.model(seed=1)) is None
    for path in cache.glob("*.json"):
        path.write_text("{")
    assert percentile(model) is None
    assert "It is not used" in caplog.text
    assert line in cli(*ask, "--reference", "reference.json")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": q} for q in QUESTIONS[:9]], "10 answers or more, and a.jsonl gives 9"),
        ([{"prompt": q, "response": "<think>x"} for q in QUESTIONS], "{'unclosed_thinking': 20}"),
        ([{"score": n} for n in range(20)], "needs each answer's space_id"),
        ([{"score": n, "space_id": "x"} for n in range(20)], "from space x"),
        ([{"text": q} for q in QUESTIONS], '"question" is missing'),
    ],
)
def test_a_source_that_gives_no_reference_is_named(cli, rows, message, cache):
    write("a.jsonl", rows)
    assert message in cli(*FIT, "--reference", "a.jsonl", fails=True)
    assert not list(cache.glob("*.json"))


def test_a_run_of_other_weights_does_not_become_this_models_default(cli, cache):
    cli(*FIT)
    tiny.model(seed=1).save_pretrained("tuned")
    tiny.tokenizer().save_pretrained("tuned")
    cli("eval", *READ, "--model", "tuned", "--data", "questions.jsonl", *SHORT, "-o", "run")
    assert "its weights are" in cli(*FIT, "--reference", "run", fails=True)
    assert not list(cache.glob("*.json"))


def test_a_cache_that_cannot_be_written_is_named_before_any_work(cli, monkeypatch):
    monkeypatch.setenv("ULENS_FAST_CACHE", "corpus.txt/cache")
    assert "ULENS_FAST_CACHE" in cli(*FIT, "--model", "missing", "--reference", fails=True)


def test_no_output_overwrites_the_source_or_the_space(cli):
    for target in ("questions.jsonl", "space"):
        options = ("--reference", "questions.jsonl", "--save-reference", target)
        assert "--save-reference" in cli(*FIT, *options, fails=True)
    assert "needs --reference" in cli(*FIT, "--save-reference", "r.json", fails=True)


def test_from_questions_with_no_answers_to_a_policy_and_a_page(cli):
    cli(*FIT, "--reference", *SHORT)
    printed = cli("eval", *READ, "--data", "questions.jsonl", "--max-new-tokens", 30, "-o", "run")
    assert printed.startswith("No signal can be called best")
    assert "The median answer is more doubtful than" in printed
    cli(*shlex.split(printed.splitlines()[2])[2:])
    policy = Policy.load("policy.json")
    assert (policy.defer, policy.space.id) == (0.2, Space.load("space").id)
    assert "--defer needs none" in cli(
        "calibrate", "run", "--max-error", 0.2, "--readout-at", "prompt_end", fails=True
    )
    assert cli("eval", "--scored", "run") == printed
    cli("view", "run")
    assert QUESTIONS[3] in Path("run/report.html").read_text()


def test_version_3_runs_open_whole(cli):
    lines = (FIXTURES / "run-v3" / "answers.jsonl").read_text().splitlines()
    percentiles = [p for line in lines if (p := json.loads(line)["percentile"]) is not None]
    report = json.loads(cli("eval", "--scored", FIXTURES / "run-v3", "--json"))
    assert (report["answers"], report["left_out"], report["ungradable"]) == (len(lines), None, 0)
    assert report["median_percentile"] == np.median(percentiles)


def test_every_bundled_chat_model_has_a_reference_through_its_space():
    references = [Reference.load(path) for path in BUNDLED.glob("*.json")]
    for space in map(Space.load, BUNDLED.glob("*.safetensors")):
        model = space.provenance["model"]
        rules = {
            r.readout_at for r in references if r.serves(space) and r.provenance["model"] == model
        }
        assert len(rules) == (0 if "gpt2" in model else 1 if "SmolLM2" in model else 2), model


def test_one_row_gives_one_prompt_to_eval_score_and_fit(cli, model, capsys):
    template = "{{ tools }}{{ mood }}" + tiny.TEMPLATE
    tiny.tokenizer(template=template).save_pretrained("model")
    shown = {"system": "S", "history": [["U", "A"]], "context": "C", "tools": [{"name": "f"}]}
    shown |= {"chat_template_kwargs": {"mood": "M"}, "topic": "x", "notes": ""}
    write("asked.jsonl", [{"question": question, **shown} for question in QUESTIONS])
    write("log.jsonl", [{"question": q, "response": "ok", **shown} for q in QUESTIONS])
    opening = "[{'name': 'f'}]Msystem: S<eos>\nuser: U<eos>\nassistant: A<eos>\nuser: C\n\n"
    prompts = [tiny.ids(f"{opening}{question}<eos>\nassistant: ") for question in QUESTIONS]

    def run(*words):
        assert main(list(map(str, words))) == 0
        printed = capsys.readouterr()
        assert "does not see them: ['topic']" in printed.err
        return printed.out

    saving = ("--save-reference", "reference.json")
    run(*FIT, "--reference", "log.jsonl", *saving)
    from_log = Reference.load("reference.json")
    scored = list(map(json.loads, run("score", "log.jsonl", *READ, "--trace").splitlines()))
    assert from_log.scores == pytest.approx(sorted(record["score"] for record in scored))
    run(*FIT, "--reference", "asked.jsonl", *SHORT, *saving)
    from_questions = Reference.load("reference.json")
    run("eval", *READ, "--data", "asked.jsonl", *SHORT, "--trace", "-o", "run")
    assert_alike(fitted(cli, "run"), from_questions)

    asked = list(map(json.loads, Path("run/answers.jsonl").read_text().splitlines()))
    for record in (*scored, *asked):
        prompt = prompts[int(record["id"] or record["line"]) - 1]
        trace = Trace.from_dict(record["trace"])
        if trace.readout_at == "prompt_end":
            oracle.assert_teacher_forced(trace, model, Space.load("space"), prompt)
