"""`ulens-fast eval` and `calibrate`, on a tiny model in a folder."""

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

import huggingface_hub
import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from tests.support import FIXTURES, oracle, tiny
from tests.support.made_up import write
from ulens_fast import Policy, Space, Trace, attach, evaluation
from ulens_fast.cli import main
from ulens_fast.core.thinking import ThinkingFinder
from ulens_fast.evaluation.questions import Prompter
from ulens_fast.evaluation.run_folder import RunFolder
from ulens_fast.evaluation.running import random_basis
from ulens_fast.evaluation.settings import read_config
from ulens_fast.files.formats import unpack_floats

OPTIONS = shlex.split(
    "eval --model model --space space --data questions.jsonl --dtype float32 --device cpu "
    "--temperature 1 --seeds 41 42 --max-new-tokens 12 --batch-size 4 --instruction="
)
ENDS = [tiny.EOS, *range(200, 225)]
# The process kills itself halfway through writing its sixth record.
KILLED = """
import os, signal, sys
from ulens_fast.cli import main
from ulens_fast.evaluation.run_folder import RunFolder
add = RunFolder.add
def add_or_die(self, record):
    if len(self.done()) == 5:
        with open(self.folder / "answers.jsonl", "a") as file:
            file.write('{"id": "3", "se')
        os.kill(os.getpid(), signal.SIGKILL)
    return add(self, record)
RunFolder.add = add_or_die
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A model that ends about half of its answers, questions that it gets half right, and a run."""
    model = tiny.model()
    model.generation_config.eos_token_id = ENDS
    rows = [
        {"id": n, "question": "?" * (n + 1), "answer": "z", "aliases": list("0123456789bcdefghij")}
        for n in range(12)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("prepared"))
        patch.setenv("ULENS_FAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        model.save_pretrained("model")
        tiny.tokenizer().save_pretrained("model")
        tiny.space().save("space")
        write("questions.jsonl", rows)
        assert main([*OPTIONS, "-o", "whole"]) == 0
    return folder


@pytest.fixture(autouse=True)
def folder(prepared, tmp_path, monkeypatch):
    """Each test works in a copy, in which "whole" is a finished run under `OPTIONS`."""
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(model):
    model.generation_config.eos_token_id = ENDS
    return model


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
        assert unpack_floats(record["state"]).shape == (tiny.WIDTH,)
    assert 0 < report["cut_off"] == sum(r["finish_reason"] == "length" for r in found) < 24
    assert report == json.loads(Path("ulens-eval/model-questions/report.json").read_text())
    assert report["counted_wrong"]["raw"].keys() >= {"cone", "entropy", "random_basis", "deepconf"}


@pytest.mark.launches
def test_a_killed_run_resumes_with_nothing_lost_or_doubled(cli, monkeypatch):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, *OPTIONS, "-o", "run"], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    kept = Path("run/answers.jsonl").read_text().rpartition("\n")[0]
    assert "has 5 of 24 answers" in cli("calibrate", "run", "--max-error", 0.5, fails=True)

    resumed = cli(*OPTIONS, "-o", "run", "--batch-size", 7)
    assert Path("run/answers.jsonl").read_text().startswith(kept)
    assert_same_answers("run", "whole")
    shutil.rmtree("model")  # a finished run needs none
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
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
    shutil.copytree("whole", "run")
    answers = Path("run/answers.jsonl")
    answers.write_text(kept := answers.read_text().splitlines(keepends=True)[0])
    options = change if isinstance(change, list) else []
    if callable(change):
        change()
    assert named in cli(*OPTIONS, "-o", "run", *options, fails=True)
    assert answers.read_text() == kept


def test_two_writers_of_one_answer_leave_one_record():
    first, second = RunFolder(Path("run")), RunFolder(Path("run"))
    for run in (first, second):
        run.begin({}, 2, datetime.date.today())
    answers = [(first, "1"), (second, "1"), (second, "2"), (first, "2")]
    assert [run.add({"id": n, "seed": 0}) for run, n in answers] == [False, False, True, False]
    assert len(records("run")) == 2


@pytest.mark.launches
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
    assert lens._scorer.thinking.response(tiny.ids(prompt), tiny.ids(generated)) == response


def test_a_config_equals_its_options_and_goes_on_past_a_run_with_no_report(cli):
    write("hard.jsonl", [{"question": "?", "answer": "Unguessable"}])
    Path("c.yaml").write_text(
        "\ufeffData: [hard.jsonl, questions.jsonl]\r\nseeds: [41, 42]\r\n"
        "max-new-tokens: 12\r\ninstruction: ''\r\n"
        "models:\r\n  - {model: model, space: space, temperature: 1, dtype: float32}\r\n"
    )
    assert "model-hard: " in cli("eval", "--config", "c.yaml", "-o", "runs", fails=True)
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


def test_a_released_run_opens_whole(cli):
    found = records(FIXTURES / "run-v1")
    report = json.loads(cli("eval", "--scored", FIXTURES / "run-v1", "--json"))
    assert report["answers"] == len(found) == 6
    assert report["settings"]["seeds"] == [41, 42]
    want = roc_auc_score([r["wrong"] is not False for r in found], [r["score"] for r in found])
    assert report["counted_wrong"]["raw"]["ulens"]["auroc"]["value"] == pytest.approx(want)
    state = unpack_floats(found[0]["state"])
    alignment = state @ tiny.space().basis.numpy() / np.linalg.norm(state)
    assert alignment == pytest.approx(
        Trace.from_dict(found[0]["trace"]).readout_alignment, abs=1e-5
    )


def test_a_resumed_run_keeps_the_date_in_its_prompts():
    tokenizer = tiny.tokenizer(template="{{ strftime_now('%Y') }}{{ messages[0].content }}")
    chat = [{"role": "user", "content": "?"}]
    assert Prompter(tokenizer, datetime.date(1999, 1, 1)).ids(chat) == tiny.ids("1999?")


def test_the_papers_protocol_agrees_with_its_models():
    """Their depths are those of their configs, and the paper reads two thirds of the way up."""
    depths = {"gemma-4-31B-it": 60, "Qwen3.5-27B": 64, "Magistral-Small-2507": 40}
    openings = dict(zip(depths, ("<|channel>thought\n", "<think>", ""), strict=True))
    runs = read_config("paper", None, {})
    assert len({run[:2] for run in runs}) == len(runs) == 3 * 4
    for model, _, settings in runs:
        name = model.partition("/")[2]
        assert settings.block == round(2 * depths[name] / 3) - 1
        tokenizer = tiny.tokenizer((*tiny.SPECIAL[:3], "[/INST]", settings.think_end))
        prompter = Prompter(tokenizer, datetime.date.today(), {}, settings.prompt_format)
        prompt = prompter.ids([{"role": role, "content": "?"} for role in ("system", "user")])
        finder = ThinkingFinder("auto", tokenizer, tiny.VOCABULARY)
        thought = tokenizer.encode(f"{openings[name]}hm")
        assert finder.find(prompt, thought).unclosed
        assert finder.response(prompt, thought + tokenizer.encode(f"{settings.think_end}B")) == "B"


def test_the_command_line_overrides_a_file_and_its_other_way_of_saying_the_same():
    runs = read_config("paper", None, {"system": "Hi", "space": "space"})
    assert {(s.system, s.system_file, s.block) for *_, s in runs} == {("Hi", None, None)}
    trial = read_config("paper", "Qwen/Qwen3.5-27B", {"seeds": ["41"]})
    assert [(s.top_k, s.seeds) for *_, s in trial] == [(20, (41,))] * 4


SETTINGS = {"temperature": 1, "seeds": [41, 42], "max_new_tokens": 12, "instruction": ""}


def test_python_runs_what_the_command_does_on_a_name_or_a_loaded_model(cli, model):
    printed = json.loads(cli(*OPTIONS, "-o", "whole", "--json"))
    by_name = evaluation.run(
        Path("model"), "questions.jsonl", "name", space="space", dtype=torch.float32, **SETTINGS
    )
    assert by_name["counted_wrong"]["wrong"] == printed["counted_wrong"]["wrong"]
    before = oracle.attributes(model.train())
    with attach(model, tiny.tokenizer(), space=tiny.space(block=0)):
        options = {"tokenizer": tiny.tokenizer(), "space": tiny.space(), **SETTINGS}
        evaluation.run(model, Path("questions.jsonl"), "loaded", **options)
    assert (oracle.attributes(model), model.training) == (before, True)
    assert_same_answers("name", "whole")
    assert_same_answers("loaded", "whole")
    with pytest.raises(ValueError, match="'temprature' is not one of"):
        evaluation.run("model", "questions.jsonl", temprature=1)


def test_a_finished_run_is_not_reported_for_new_weights(cli):
    shutil.copytree("whole", "run")
    tiny.model(seed=1).save_pretrained("model")
    assert "its weights are" in cli(*OPTIONS, "-o", "run", fails=True)


@pytest.mark.parametrize("given", [True, False], ids=["a refitted file", "no cache"])
def test_a_run_and_its_policy_keep_their_own_space(cli, monkeypatch, given):
    options = OPTIONS if given else [word for word in OPTIONS if word not in ("--space", "space")]
    monkeypatch.setattr(Space, "fit", lambda *_, **__: tiny.space())
    cli(*options, "-o", "run")
    answers = Path("run/answers.jsonl")
    answers.write_text(answers.read_text().splitlines(keepends=True)[0])
    Space(tiny.space().basis + 1e-6, tiny.space().names, tiny.BLOCK).save("space")
    monkeypatch.setattr(Space, "fit", lambda *_, **__: pytest.fail("it was fitted again"))
    cli(*options, "-o", "run")
    assert_same_answers("run", "whole")
    cli("calibrate", "run", "--max-error", 0.5, "-o", "policy.json")
    assert Policy.load("policy.json").space.id == tiny.space().id


def test_no_command_overwrites_a_runs_files_and_a_failed_report_leaves_the_old(cli, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    shutil.copytree("whole", "run")
    before = {path: path.read_bytes() for path in Path("run").glob("*.json*")}
    Path("link").symlink_to("run")
    for output in (*before, "link/run.json"):
        for words in (("calibrate", "run", "--max-error", 0.5), ("view", "run"), ("fit",)):
            assert "part of an evaluation run" in cli(*words, "-o", output, fails=True)
    monkeypatch.setattr(os, "fsync", disk_full)
    assert "report.json" in cli(*OPTIONS, "-o", "run", fails=True)
    assert {path: path.read_bytes() for path in Path("run").glob("*.json*")} == before


@pytest.mark.parametrize("damage", [{"settings": None}, {"answers": "6"}, {"started": 1}])
def test_a_damaged_header_is_named(cli, damage):
    shutil.copytree(FIXTURES / "run-v1", "run")
    Path("run/run.json").write_text(
        json.dumps(json.loads(Path("run/run.json").read_text()) | damage)
    )
    for words in ([*OPTIONS, "-o", "run"], ["eval", "--scored", "run"]):
        assert f'damaged: "{next(iter(damage))}"' in cli(*words, fails=True)


SYSTEM = {"role": "system", "content": "S"}
TURNS = [{"role": "user", "content": "U"}, {"role": "assistant", "content": "A"}]


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        ({"question": "Q", "Context": "C"}, [], "user: C\n\nQ<eos>\nassistant: "),
        ({"question": "Q", "passage": ["C", "D"]}, [], "user: C\n\nD\n\nQ<eos>\nassistant: "),
        (
            {"question": "Q", "context": [["T", ["é"]]]},
            [],
            'user: ["T", ["é"]]\n\nQ<eos>\nassistant: ',
        ),
        ({"messages": TURNS, "question": "U"}, [], "user: U<eos>\nassistant: "),
        ({"messages": [SYSTEM, TURNS[0]]}, [], "system: S<eos>\nuser: U<eos>\nassistant: "),
        (
            {"messages": TURNS, "question": "Q"},
            [],
            "user: U<eos>\nassistant: A<eos>\nuser: Q<eos>\nassistant: ",
        ),
        (
            {"question": "{system}"},
            ["--system", "{question}", "--prompt-format", "{question}<eos>{system}"],
            "{system}<eos>{question}",
        ),
    ],
)
def test_the_model_is_shown_all_that_a_question_holds(model, capsys, row, options, prompt):
    write("questions.jsonl", [{**row, "answer": "z", "source": "x", "blank": ""}])
    main([*OPTIONS, *options, "-o", "run", "--trace", "--think-end", "none"])
    assert "does not see them: ['source']" in capsys.readouterr().err
    trace = Trace.from_dict(records("run")[0]["trace"])
    oracle.assert_teacher_forced(trace, model, tiny.space(), tiny.ids(prompt))


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"question": "Q"}, ["--system", "S", "--prompt-format", "{question}"], "needs {system}"),
        ({"messages": [SYSTEM, TURNS[0]]}, ["--system", "S"], "so does --system"),
        ({"messages": TURNS}, [], "must end with the user's question"),
        ({"messages": TURNS, "question": "Q"}, ["--prompt-format", "{question}"], "earlier turns"),
    ],
)
def test_what_the_model_could_not_be_shown_is_refused(cli, row, options, message):
    write("questions.jsonl", [{**row, "answer": "z"}])
    assert message in cli(*OPTIONS, *options, fails=True)


def test_a_question_that_stands_twice_counts_once(cli):
    rows = [json.loads(line) for line in Path("questions.jsonl").read_text().splitlines()]
    write("questions.jsonl", rows + [row | {"id": row["id"] + 12} for row in rows])
    report = json.loads(cli(*OPTIONS, "--json"))
    assert (report["answers"], report["questions"]) == (48, 12)


def test_version_2_runs_open_whole(cli):
    report = json.loads(cli("eval", "--scored", FIXTURES / "run-v2", "--json"))
    found = records(FIXTURES / "run-v2")
    assert report["answers"] == len(found) == 6
    assert report["flags"]["forced"] == sum("forced" in record["flags"] for record in found) > 0
    torch.testing.assert_close(RunFolder(FIXTURES / "run-v2").space.basis, tiny.space().basis)
