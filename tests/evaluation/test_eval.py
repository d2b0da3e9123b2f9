"""`ulens-fast eval` and `calibrate`, on a tiny model in a folder."""

import argparse
import datetime
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.support import FIXTURES, oracle, tiny
from ulens_fast import Policy, Space, Trace
from ulens_fast.cli import eval as command
from ulens_fast.cli import main
from ulens_fast.evaluation.prompts import Prompter
from ulens_fast.evaluation.records import random_basis
from ulens_fast.evaluation.run_folder import Run, unpack_state

OPTIONS = shlex.split(
    "eval --model model --space space --data questions.jsonl --dtype float32 --device cpu "
    "--temperature 1 --seeds 41 42 --max-new-tokens 12 --batch-size 4 --instruction="
)
# The process kills itself halfway through writing its sixth record.
KILLED = """
import os, signal, sys
from ulens_fast.cli import main
from ulens_fast.evaluation.run_folder import Run
add = Run.add
def add_or_die(self, record):
    if len(self.done()) == 5:
        with open(self.folder / "answers.jsonl", "a") as file:
            file.write('{"id": "3", "se')
        os.kill(os.getpid(), signal.SIGKILL)
    return add(self, record)
Run.add = add_or_die
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def folder(model, tmp_path, monkeypatch):
    """A model that ends about half of its answers, and questions that it gets half right."""
    monkeypatch.chdir(tmp_path)
    model.generation_config.eos_token_id = [tiny.EOS, *range(200, 225)]
    model.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    tiny.space().save("space")
    rows = [
        {"id": n, "question": "?" * (n + 1), "answer": "z", "aliases": list("0123456789bcdefghij")}
        for n in range(12)
    ]
    write("questions.jsonl", rows)


@pytest.fixture
def cli(capsys):
    def run(*arguments, fails=False):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert code == int(fails), printed.err
        return printed.err if fails else printed.out

    return run


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def records(folder):
    lines = Path(folder, "answers.jsonl").read_text().splitlines()
    return sorted(map(json.loads, lines), key=lambda record: (int(record["id"]), record["seed"]))


def assert_same_answers(folder, other):
    for ours, theirs in zip(records(folder), records(other), strict=True):
        for name in ("id", "seed", "token_ids", "wrong"):
            assert ours[name] == theirs[name]
        assert ours["score"] == pytest.approx(theirs["score"], rel=1e-4)


def test_each_record_equals_a_teacher_forced_pass(cli, model):
    report = json.loads(cli(*OPTIONS, "--trace", "--json"))
    found = records("ulens-eval/model-questions")
    assert [(r["id"], r["seed"]) for r in found] == [
        (str(n), s) for n in range(12) for s in (41, 42)
    ]
    control = Space(random_basis(tiny.WIDTH, 4), list("abcd"), tiny.BLOCK)
    for record in found:
        prompt = tiny.ids(f"user: {record['question']}<eos>\nassistant: ")
        trace = Trace.from_dict(record["trace"])
        at = trace.thinking_steps
        oracle.assert_teacher_forced(trace, model, tiny.space(), prompt, at - 1 if at else None)
        assert record["score"] == trace.score
        want = oracle.steps(model, control, prompt, record["token_ids"])["cone"][at]
        assert record["random_cone"] == pytest.approx(want, rel=1e-4)
        assert unpack_state(record["state"]).shape == (tiny.WIDTH,)
    assert 0 < report["cut_off"] == sum(r["finish_reason"] == "length" for r in found) < 24
    assert report == json.loads(Path("ulens-eval/model-questions/report.json").read_text())
    assert report["counted_wrong"]["raw"].keys() >= {"cone", "entropy", "random_basis", "deepconf"}


def test_a_killed_run_resumes_with_nothing_lost_or_doubled(cli):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, *OPTIONS, "-o", "run"], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    kept = Path("run/answers.jsonl").read_text().rpartition("\n")[0]
    assert "has 5 of 24 answers" in cli("calibrate", "run", "--max-error", 0.5, fails=True)

    resumed = cli(*OPTIONS, "-o", "run", "--batch-size", 7)
    assert Path("run/answers.jsonl").read_text().startswith(kept)
    cli(*OPTIONS, "-o", "whole")
    assert_same_answers("run", "whole")
    shutil.rmtree("model")  # a finished run needs none
    assert cli(*OPTIONS, "-o", "run") == resumed


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--temperature", 0.5], "temperature was 1.0, and is now 0.5"),
        (["--seeds", 41], "seeds"),
        (["--limit", 5], "question_count"),
        (["--system", "Be brief."], "system"),
        (["--grader", "math"], "grader"),
        (["--think-end", "none"], "think_end"),
        (lambda: tiny.space(block=1).save("space"), "space"),
        (lambda: tiny.model(seed=1).save_pretrained("model"), "weights"),
        (lambda: Path("model/chat_template.jinja").write_text("{{ messages }}"), "prompts"),
    ],
)
def test_a_run_refuses_to_resume_under_other_settings(cli, change, named):
    cli(*OPTIONS, "-o", "run")
    answers = Path("run/answers.jsonl")
    answers.write_text(kept := answers.read_text().splitlines(keepends=True)[0])
    options = change if isinstance(change, list) else []
    if callable(change):
        change()
    assert named in cli(*OPTIONS, "-o", "run", *options, fails=True)
    assert answers.read_text() == kept


def test_two_writers_of_one_answer_leave_one_record():
    first, second = Run(Path("run")), Run(Path("run"))
    for run in (first, second):
        run.begin({}, 2, datetime.date.today())
    answers = [(first, "1"), (second, "1"), (second, "2"), (first, "2")]
    assert [run.add({"id": n, "seed": 0}) for run, n in answers] == [False, False, True, False]
    assert len(records("run")) == 2


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_work_splits_across_the_processes_of_a_launcher(cli, launcher):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = {
        "torchrun": f"torch.distributed.run --nproc-per-node 2 --master-port {port}",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 "
        f"--main_process_ip 127.0.0.1 --main_process_port {port}",
    }[launcher].split()
    arguments = [sys.executable, "-m", *launch, "-m", "ulens_fast", *OPTIONS, "-o", "run", "--json"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["answers"] == 24
    cli(*OPTIONS, "-o", "whole")
    assert_same_answers("run", "whole")


def test_a_process_answers_only_its_share(cli, monkeypatch):
    monkeypatch.setitem(os.environ, "WORLD_SIZE", "3")
    for rank in (2, 0, 1):
        monkeypatch.setitem(os.environ, "RANK", str(rank))
        assert bool(cli(*OPTIONS, "-o", "run")) == (rank == 1)
        assert len(records("run")) == {2: 8, 0: 16, 1: 24}[rank]


def test_mistakes_are_named_before_a_model_loads(cli):
    assert "same answer" in cli(*OPTIONS, "--temperature", 0, fails=True)
    shutil.rmtree("model")
    write("questions.jsonl", [{"question": "a", "answer": "b"}, {"question": "\x1b[2J"}])
    assert 'questions.jsonl, line 2: "answer" is missing' in cli(*OPTIONS, fails=True)
    assert "--scored" in cli("eval", "--data", "questions.jsonl", fails=True)
    assert not Path("ulens-eval").exists()


def test_a_resumed_run_keeps_the_date_in_its_prompts():
    tokenizer = tiny.tokenizer(template="{{ strftime_now('%Y') }}")
    assert Prompter(tokenizer, datetime.date(1999, 1, 1)).ids("?") == tiny.ids("1999")
    raw = Prompter(tokenizer, datetime.date.today(), "Hi", {}, "{system}<eos>{question}<think>")
    assert raw.ids("{system}") == tiny.ids("Hi<eos>{system}<think>")


@pytest.mark.parametrize(
    ("prompt", "generated", "response"),
    [
        ("?", "<think>A?</think> B<eos>", "B"),
        ("?", "<think>\n</think>B", "B"),
        ("?", "B", "B"),
        ("<think>\n\n</think>\n", "B", "B"),
        ("?", "<think>B<eos>", ""),
        ("<think>\n", "B<eos>", ""),
    ],
)
def test_only_what_follows_the_thinking_is_graded(lens, prompt, generated, response):
    assert lens._rule.response(tiny.ids(prompt), tiny.ids(generated)) == response


def jobs(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command._jobs(parser.parse_args(words))


def test_the_papers_protocol():
    found = jobs("--config", "paper")
    assert len({job.output for job in found}) == len(found) == 12
    assert {(job.limit, *job.seeds, job.top_p) for job in found} == {(1000, 41, 42, 43, 0.95)}
    assert {(job.block, job.think_end) for job in found} == {
        (39, "<channel|>"),
        (42, "</think>"),
        (26, "[/THINK]"),
    }
    trial = jobs("--config", "paper", "--model", "Qwen/Qwen3.5-27B", "--seeds", "41")
    assert [(job.top_k, job.seeds) for job in trial] == [(20, [41])] * 4


def test_the_command_line_replaces_a_files_other_way_of_saying_the_same():
    found = jobs("--config", "paper", "--system", "Hi", "--space", "space")
    assert {(job.system, job.system_file, job.block) for job in found} == {("Hi", None, None)}


def test_a_config_equals_its_options_and_goes_on_past_a_run_with_no_report(cli):
    write("hard.jsonl", [{"question": "?", "answer": "Unguessable"}])
    Path("c.yaml").write_text(
        "\ufeffData: [hard.jsonl, questions.jsonl]\r\nseeds: [41, 42]\r\n"
        "max-new-tokens: 12\r\ninstruction: ''\r\n"
        "models:\r\n  - {model: model, space: space, temperature: 1, dtype: float32}\r\n"
    )
    assert "model-hard: " in cli("eval", "--config", "c.yaml", "-o", "runs", fails=True)
    cli(*OPTIONS, "-o", "whole")
    assert_same_answers("runs/model-questions", "whole")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("temprature: 1", "'temprature' is not one of"),
        ("limit: 0", "must be 1 or more"),
        ("think_end: no", "must be a number or quoted text"),
        ("think_end: [/THINK]", "put text with brackets in quotes"),
        ("model: other", "line 3 gives 'model' twice"),
        ("seeds: &a [1]\nlimit: *a", "alias"),
        ("seeds: [1", "not valid YAML"),
    ],
)
def test_a_mistake_in_a_config_is_named(cli, extra, message):
    Path("c.yaml").write_text(f"model: model\ndata: questions.jsonl\n{extra}")
    assert message in cli("eval", "--config", "c.yaml", fails=True)


def served(count=400):
    """Records as a client would keep them from a server's responses."""
    random = np.random.default_rng(0)
    return [
        {
            "id": n,
            "correct": None if n % 40 == 1 else bool(random.random() > score**2),
            "ulens": {
                "score": score,
                "mean_entropy": score + random.random(),
                "readout_at": "think_end" if n % 20 else "prompt_end",
                "finish_reason": "stop" if n % 20 else "length",
                "space_id": "s",
                "baselines": {"length": int(random.integers(1, 900))},
            },
        }
        for n, score in enumerate(random.random(count).tolist())
    ]


def test_the_report_gives_both_ways_of_counting_in_any_order_of_rows(cli):
    rows = served()
    write("a.jsonl", rows)
    write("b.jsonl", [row | {"score": 1} for row in reversed(rows)])  # a judge's mark
    report = json.loads(cli("eval", "--scored", "a.jsonl", "--json"))
    assert report == json.loads(cli("eval", "--scored", "b.jsonl", "--json"))
    assert (report["answers"], report["cut_off"], report["ungradable"]) == (400, 20, 10)
    kept = np.array([row["id"] % 20 > 0 and row["correct"] is not None for row in rows])
    wrong = np.array([not row["correct"] for row in rows]) | ~kept
    for method, field in (("ulens", "score"), ("entropy", "mean_entropy")):
        scores = np.array([row["ulens"][field] for row in rows])
        for view, among in (("left_out", kept), ("counted_wrong", slice(None))):
            found = report[view]["raw"][method]["auroc"]
            assert found["value"] == pytest.approx(roc_auc_score(wrong[among], scores[among]))
            assert found["interval"][0] < found["value"] < found["interval"][1]
    assert report["left_out"]["length_controlled"]["entropy"]["auroc"]["lead_interval"][0] > 0
    table = cli("eval", "--scored", "a.jsonl")
    assert f"{100 * report['left_out']['raw']['ulens']['aurc']['value']:.1f} [" in table
    assert table.count("Length-controlled") == 2


def test_scores_in_a_spreadsheet(cli):
    Path("a.csv").write_text("Score;Wrong\n0,5;FALSE\n1,5;yes\n;1\n2;0\n")
    report = json.loads(cli("eval", "--scored", "a.csv", "--json"))
    assert report["nan_scores"] == 1
    assert report["left_out"]["raw"]["ulens"]["auroc"]["value"] == 0.75
    assert "length" in report["left_out"]["note"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("score,wrong\n1,1\n2,1", "All 2 answers are wrong"),
        ("score,correct\n1,1\n2,1", "All 2 answers are right"),
        ("score,wrong\n1,\n2,", "None of the 2 answers has a label"),
        ("score,label\n1,1", 'line 2: "wrong" or "correct" is missing'),
        ("score,wrong\n1,maybe", "line 2: \"wrong\" must be true or false, not 'maybe'"),
        ("score,wrong\n1,1\n2", 'line 3: "wrong" or "correct" is missing'),
        ("question,score,wrong\nWhy?,1,1\nWhy?,2,0", '"seed" of their own'),
        ("score;wrong;length\n1;1;1.000", "must be a count of tokens"),
        ("score,wrong\nhigh,1", 'line 2: "score" must be a number'),
        ("id,score,wrong\na,1,1\na,2,0", "line 3: the id 'a' is also on line 2"),
        ("score,wrong,space_id\n1,1,a\n2,0,b", "mixes scores from the spaces"),
    ],
)
def test_scored_records_that_cannot_be_used_are_named(cli, content, message):
    Path("a.csv").write_text(content)
    assert message in cli("eval", "--scored", "a.csv", fails=True)


def test_calibrate_takes_one_finished_answer_for_each_question(cli):
    rows = served()
    # Counted too, these would certify a higher threshold.
    write("a.jsonl", [row | {"seed": 9, "correct": True} for row in rows] + rows)
    assert "Accept scores up to" in cli("calibrate", "a.jsonl", "--max-error", 0.2, "-o", "p.json")
    finished = [row for row in rows if row["id"] % 20]
    scores, wrong = [r["ulens"]["score"] for r in finished], [not r["correct"] for r in finished]
    policy = Policy.load("p.json")
    assert policy.threshold == Policy.fit(scores, wrong, max_error=0.2).threshold > 0
    assert (policy.space_id, policy.readout_at) == ("s", "think_end")

    assert "Nothing can be certified" in cli("calibrate", "a.jsonl", "--max-error", 0.001)
    result = json.loads(cli("calibrate", "a.jsonl", "--max-error", 0.001, "--json"))
    assert (result["certified"], result["threshold"]) == (False, None)
    assert "overwrite" in cli(
        "calibrate", "a.jsonl", "--max-error", 0.2, "-o", "a.jsonl", fails=True
    )


def test_the_printed_threshold_takes_in_no_score_that_was_not_certified(cli):
    Path("a.csv").write_text("score,wrong\n" + "1,0\n2,1\n" * 100)
    assert "up to 1.99999:" in cli("calibrate", "a.csv", "--max-error", 0.1)


def test_the_report_says_when_length_bins_hold_only_some_answers(cli):
    write("a.jsonl", [{"score": n % 7, "wrong": n % 2, "length": n} for n in range(195)])
    assert "Only 100 of the answers" in cli("eval", "--scored", "a.jsonl")


def test_calibrate_asks_which_rule_when_there_are_two(cli):
    rows = served()
    rows[0]["ulens"]["finish_reason"] = "stop"
    write("a.jsonl", rows)
    assert "--readout-at" in cli("calibrate", "a.jsonl", "--max-error", 0.2, fails=True)
    options = ("--max-error", 0.2, "--readout-at", "think_end", "--json")
    assert json.loads(cli("calibrate", "a.jsonl", *options))["calibration"]["usable"] == 380


def test_a_released_run_opens_whole(cli):
    found = records(FIXTURES / "run-v1")
    report = json.loads(cli("eval", "--scored", FIXTURES / "run-v1", "--json"))
    assert report["answers"] == len(found) == 6
    assert report["settings"]["seeds"] == [41, 42]
    want = roc_auc_score([r["wrong"] is not False for r in found], [r["score"] for r in found])
    assert report["counted_wrong"]["raw"]["ulens"]["auroc"]["value"] == pytest.approx(want)
    state = unpack_state(found[0]["state"])
    alignment = state @ tiny.space().basis.numpy() / np.linalg.norm(state)
    assert alignment == pytest.approx(
        Trace.from_dict(found[0]["trace"]).readout_alignment, abs=1e-5
    )
