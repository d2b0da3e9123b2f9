"""What `eval` and `calibrate` conclude, with labels and without."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from tests.support import FIXTURES
from tests.support.made_up import reading, write
from ulens_fast import Policy
from ulens_fast.cli import main
from ulens_fast.evaluation.ranking import cross_validated


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logged(weights, count=400, seed=0):
    """A server's log, in which the score, the largest entropy and an alignment count so much."""
    random = np.random.default_rng(seed)
    readings = random.normal(size=(count, 3))
    wrong = random.random(count) < expit(readings @ weights - 1)
    return [
        {
            "id": n,
            "wrong": bool(wrong[n]),
            "ulens": {
                "score": score,
                "baselines": {"max_entropy": peak, "length": int(random.integers(1, 900))},
                "peak_alignment": {"north": north},
            },
        }
        for n, (score, peak, north) in enumerate(readings.tolist())
    ]


def follow(cli, printed):
    """Runs the command on the third line."""
    program, *words = shlex.split(printed.splitlines()[2].removeprefix("Next: "))
    assert program == "ulens-fast"
    return cli(*words), Policy.load("policy.json")


def test_eval_opens_with_the_best_signal_how_sure_that_is_and_a_command_that_works(cli):
    write("my log.jsonl", rows := logged([0.5, 3, 0]))
    printed = cli("eval", "--scored", "my log.jsonl")
    best, sure, _, blank, *_ = printed.splitlines()
    wrong = [row["wrong"] for row in rows]
    auroc = roc_auc_score(wrong, [row["ulens"]["baselines"]["max_entropy"] for row in rows])
    lead = auroc - roc_auc_score(wrong, [row["ulens"]["score"] for row in rows])
    assert best.startswith(f"Best signal here: max entropy, with an AUROC of {100 * auroc:.1f} [")
    assert f"leads the U-lens by +{100 * lead:.1f} [+" in sure
    assert (blank, "AUPRC" in printed) == ("", False)
    assert "AUPRC" in cli("eval", "--scored", "my log.jsonl", "--full")
    policy = follow(cli, printed)[1]
    assert (policy.signal, policy.confidence) == ("max_entropy", 0.995)  # 4 signals by 5 rates
    assert policy.calibration["accepted"] >= 100


def test_combined_is_recommended_where_it_earns_its_labels(cli):
    write("a.jsonl", logged([2, 2, 2]))
    printed = cli("eval", "--scored", "a.jsonl")
    assert printed.startswith("Best signal here: combined")
    assert "It is ahead of all the others" in printed
    said, policy = follow(cli, printed)
    assert "learned from 200" in said
    assert "peak_alignment.north" in policy.combination.curves


@pytest.mark.large
@pytest.mark.parametrize("every", [2, 35], ids=["half wrong", "three wrong"])
def test_the_luckiest_of_useless_signals_is_rarely_called_sure(cli, every):
    sure = []
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(size=(100, 12)).tolist()
        rows = [
            {
                "score": 1,
                "wrong": n % every == 0,
                "baselines": dict(zip("abcdefghijkl", row, strict=True)),
            }
            for n, row in enumerate(noise)
        ]
        write("a.jsonl", rows)
        sure.append("Not sure" not in cli("eval", "--scored", "a.jsonl"))
    assert sum(sure) <= 1


def test_cross_validation_never_sees_another_answer_to_the_same_question():
    random = np.random.default_rng(0)
    columns = {str(n): random.normal(size=80).repeat(8) for n in range(60)}
    wrong = (random.random(80) < 0.5).repeat(8)
    by_question = cross_validated(columns, wrong, [str(n // 8) for n in range(640)])
    by_answer = cross_validated(columns, wrong, [str(n) for n in range(640)])
    assert roc_auc_score(wrong, by_question) < 0.7 < 0.85 < roc_auc_score(wrong, by_answer)


def test_where_nothing_can_be_certified_the_next_command_defers_a_share(cli):
    rows = logged([3, 0, 0], count=8, seed=3)
    for row, rule in zip(rows, ["think_end"] * 6 + ["prompt_end"] * 2, strict=True):
        row["ulens"]["readout_at"] = rule
    write("a.jsonl", rows)
    said, policy = follow(cli, cli("eval", "--scored", "a.jsonl"))
    assert (policy.defer, policy.readout_at) == (0.2, "think_end")
    assert "2 of the other readout rule are always deferred" in said


@pytest.mark.parametrize("signal", ["score", "combined"])
def test_the_table_gives_what_each_error_rate_would_accept(cli, signal):
    write("a.jsonl", logged([3, 1, 0]))
    calibrate = ("calibrate", "a.jsonl", "--signal", signal, "--max-error")
    printed = cli(*calibrate, 0.125)
    rates, shares = (
        [float(cell) for cell in re.findall(r"([\d.]+)%", re.search(f"  {row} .*", printed)[0])]
        for row in ("At most wrong", "Accepted")
    )
    assert 12.5 in rates
    assert shares[0] == 0 < shares[-1]
    for rate, share in zip(rates, shares, strict=True):
        counts = json.loads(cli(*calibrate, rate / 100, "--json"))["calibration"]
        assert share == pytest.approx(100 * counts["accepted"] / counts["usable"], abs=0.501)


def test_a_policy_that_defers_everything_says_so_last(cli, capsys):
    write("a.jsonl", logged([1, 0, 0]))
    for aim in (("--max-error", "0.001"), ("--defer", "0.9999")):
        printed = cli("calibrate", "a.jsonl", *aim, "-o", "p.json")
        assert printed.endswith("the policy defers every answer.\n")
        assert main(["calibrate", "a.jsonl", *aim, "--json"]) == 0
        assert "defers every answer" in capsys.readouterr().err


def test_deferring_a_share_takes_no_labels(cli):
    write("a.jsonl", [{"ulens": row["ulens"]} for row in logged([0, 0, 0])])
    printed = cli("calibrate", "a.jsonl", "--defer", 0.2, "--signal", "max_entropy", "-o", "p.json")
    assert "320 of 400 answers are served (80%)" in printed
    assert "promises no error rate" in printed
    peaks = [row["ulens"]["baselines"]["max_entropy"] for row in logged([0, 0, 0])]
    assert np.mean(np.array(peaks) > Policy.load("p.json").threshold) == 0.2
    assert "--defer needs none" in cli("calibrate", "a.jsonl", "--max-error", 0.2, fails=True)
    assert follow(cli, cli("eval", "--scored", "a.jsonl"))[1].defer == 0.2
    assert "does not have" in cli(
        "calibrate", "a.jsonl", "--defer", 0.2, "--signal", "cone", fails=True
    )


def test_a_bare_column_of_scores_is_not_taken_for_the_u_lens(cli):
    Path("a.csv").write_text("score,wrong\n" + "1,0\n2,1\n" * 100)
    printed, policy = follow(cli, cli("eval", "--scored", "a.csv"))
    assert "add --signal score" in printed
    assert policy.accepts(1.0)
    with pytest.raises(TypeError, match="plain numbers"):
        policy.accepts(reading(1.0))
    cli("calibrate", "a.csv", "--max-error", 0.1, "--signal", "score", "-o", "p.json")
    assert Policy.load("p.json").accepts(reading(1.0))


def test_another_tools_table_never_becomes_a_policy_on_traces_by_itself(cli):
    rows = [
        {"wrong": r["wrong"], "score": r["ulens"]["score"], "trace": "4bf92f1"}
        | r["ulens"]["baselines"]
        for r in logged([2, 2, 0])
    ]
    write("a.jsonl", rows)
    printed = cli("eval", "--scored", "a.jsonl")
    assert printed.startswith("Best signal here: combined")
    assert "no policy on combined" in printed
    assert follow(cli, printed)[1].signal in (None, "max_entropy")
    calibrate = ("calibrate", "a.jsonl", "--max-error", 0.3, "--json")
    assert json.loads(cli(*calibrate))["signal"] is None
    assert "nothing shows" in cli(*calibrate, "--signal", "combined", fails=True)


def test_a_share_that_the_cut_off_answers_exceed_is_said_so(cli):
    Path("a.csv").write_text("score,finish_reason\n" + "1,stop\n2,stop\n3,length\n" * 10)
    assert "the signal defers none" in cli("calibrate", "a.csv", "--defer", 0.2)


def test_a_record_of_an_earlier_release_keeps_its_fields_and_names_no_kind(cli):
    saved = json.loads((FIXTURES / "trace-v2.json").read_text())
    own = {"looping": False, "flags": [], "finish_reason": "stop", "dominant": "north"}
    write("a.jsonl", [{"score": n, "wrong": n > 4, "trace": saved, **own} for n in range(9)])
    report = json.loads(cli("eval", "--scored", "a.jsonl", "--json"))
    assert (report["verdict"]["auroc"], report["flags"], report["dominant"]) == (1, {}, {})
