"""`eval --scored` and `calibrate`, on tables of labelled scores."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.support.made_up import write
from ulens_fast import Policy, Space
from ulens_fast.fitting.stored import BUNDLED


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
    table = cli("eval", "--scored", "a.jsonl", "--full")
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
        ("answer,wrong\n1,1", 'line 2: there is no "score" or "ulens"'),
        ("id,score,wrong\na,1,1\nb,2,0\nTotal,3,1", "line 4: a 'Total' row"),
        ("id,score,wrong\na,1,1\nOverall (2),3,1", "line 3: a 'Overall (2)' row"),
        ("Results, March\n\nscore,wrong\n1,1\n2,0", "delete any title"),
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
    assert "Only 100 of the answers" in cli("eval", "--scored", "a.jsonl", "--full")


def test_calibrate_asks_which_rule_when_there_are_two(cli):
    rows = served()
    rows[0]["ulens"]["finish_reason"] = "stop"
    write("a.jsonl", rows)
    assert "--readout-at" in cli("calibrate", "a.jsonl", "--max-error", 0.2, fails=True)
    options = ("--max-error", 0.2, "--readout-at", "think_end", "--json")
    assert json.loads(cli("calibrate", "a.jsonl", *options))["calibration"]["usable"] == 380


@pytest.mark.parametrize("key", ["question_id", "question", "prompt"])
@pytest.mark.parametrize("ids", [True, False])
def test_many_answers_to_one_question_count_as_one(cli, key, ids):
    rows = [
        {key: f"q{n // 16}", "score": n, "wrong": n % 16 > 0} | ({"id": n} if ids else {})
        for n in range(960)
    ]
    write("a.jsonl", rows)
    write("b.jsonl", rows[::-1])
    found = json.loads(cli("calibrate", "a.jsonl", "--max-error", 0.2, "--json"))
    assert found["questions"] == 60
    assert found["calibration"]["lowest_max_error"] > 0.9  # though each one's first row is right
    write("c.jsonl", [row | {"wrong": False} for row in rows])
    bounds = json.loads(cli("calibrate", "c.jsonl", "--max-error", 0.2, "--json"))["calibration"]
    assert bounds["lowest_max_error"] >= 1 - 0.1 ** (1 / 60)  # the most that 60 can show
    assert found == json.loads(cli("calibrate", "b.jsonl", "--max-error", 0.2, "--json"))
    assert json.loads(cli("eval", "--scored", "a.jsonl", "--json"))["questions"] == 60


def test_a_json_array_reads_as_json_lines_do(cli):
    write("a.jsonl", served(60))
    Path("a.json").write_text(json.dumps(served(60), indent=1))
    assert cli("eval", "--scored", "a.json", "--json") == cli(
        "eval", "--scored", "a.jsonl", "--json"
    )


def test_blank_labels_are_counted_and_explained(cli):
    Path("a.csv").write_text("score,wrong\n" + "1,0\n2,1\n3,\n" * 100)
    for command in (("calibrate", "a.csv", "--max-error", 0.2), ("eval", "--scored", "a.csv")):
        printed = cli(*command)
        assert "100 answers have no label" in printed
        assert "Label them" in printed


@pytest.mark.large
@pytest.mark.parametrize("key", ["question", "id"])
def test_one_long_name_takes_no_room_in_the_other_rows(cli, key):
    rows = [{key: f"q{n}", "score": n, "wrong": n % 2} for n in range(2000)]
    write("a.jsonl", [{**rows[0], key: "?" * 40_000}, *rows[1:]])
    tracemalloc.start()
    cli("eval", "--scored", "a.jsonl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6  # 2,000 names as wide as the longest are 320 MB


def test_a_baseline_replaces_no_other_field(cli):
    rows = [{"score": n, "wrong": n > 4, "baselines": {"wrong": 0, "id": -n}} for n in range(9)]
    write("a.jsonl", rows)
    raw = json.loads(cli("eval", "--scored", "a.jsonl", "--json"))["left_out"]["raw"]
    assert [raw[name]["auroc"]["value"] for name in ("ulens", "wrong", "id")] == [1, 0.5, 0]
    write("a.jsonl", [row | {"baselines": {"score": 1}} for row in rows])
    assert "cannot be named 'score'" in cli("eval", "--scored", "a.jsonl", fails=True)


def test_flags_and_any_engines_finish_reasons_reach_the_report_and_the_fit(cli):
    Path("a.csv").write_text(
        "score,wrong,finish_reason,flags,predictive_entropy\n1,0,end_turn,,1\n2,1,tool_calls,[],1\n"
        "1,0,repetition,,1\n1,0,tired,,1\n1,0,stop,Empty|steered,1\n1,0,stop,,\n"
    )
    report = json.loads(cli("eval", "--scored", "a.csv", "--json"))
    assert (report["cut_off"], report["flags"]) == (2, {"empty": 1, "steered": 1})
    assert "empty 1, steered 1" in cli("eval", "--scored", "a.csv")
    counts = json.loads(cli("calibrate", "a.csv", "--max-error", 0.2, "--json"))["calibration"]
    assert counts["left_out"] == {"no score": 1, "steered": 1, "unfinished": 2}


def test_a_policy_takes_along_a_space_that_is_bundled(cli):
    space = Space.load(BUNDLED / "gpt2.safetensors")
    write("a.jsonl", [{"score": n, "wrong": n > 4, "space_id": space.id} for n in range(9)])
    cli("calibrate", "a.jsonl", "--max-error", 0.2, "-o", "p.json")
    assert Policy.load("p.json").space.basis.equal(space.basis)


@pytest.mark.parametrize("header", ["Question ID,Finish-Reason", "questionId,finishReason"])
def test_a_fields_name_may_be_spelled_as_people_do(cli, header):
    Path("a.csv").write_text(f"{header},SCORE,wrong\na,stop,1,0\na,stop,2,1\nb,length,1,1")
    report = json.loads(cli("eval", "--scored", "a.csv", "--json"))
    assert (report["questions"], report["cut_off"]) == (2, 1)


@pytest.mark.parametrize(
    "fields",
    [
        lambda q, k: {"question": f"q{q}" + " " * (k % 2), "prompt": f"{q} {k}", "options": [k]},
        lambda q, k: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "x": k}]},
    ],
)
def test_samples_of_one_question_may_differ_in_all_else(cli, fields):
    rows = [{"id": n, "score": n, "wrong": n % 2, **fields(*divmod(n, 16))} for n in range(96)]
    write("a.jsonl", rows)
    assert json.loads(cli("calibrate", "a.jsonl", "--max-error", 0.2, "--json"))["questions"] == 6


def test_columns_that_only_look_like_ours_change_nothing(cli):
    Path("a.csv").write_text(
        "level,id,question,score,wrong,flags,predictive_entropy\n"
        "average,1,Why?,1,0,reviewed,\nhard,2,,2,1,,\naverage,3,How?,3,1,,\n"
    )
    counts = json.loads(cli("calibrate", "a.csv", "--max-error", 0.2, "--json"))["calibration"]
    assert counts["usable"] == 3


def calibrated(cli, rows):
    write("a.jsonl", rows)
    return json.loads(cli("calibrate", "a.jsonl", "--max-error", 0.2, "--json"))


def without_label(row):
    return {name: value for name, value in row.items() if name != "correct"}


@pytest.mark.parametrize("unlabel", [without_label, lambda row: row | {"correct": None}])
def test_a_random_sample_with_labels_certifies_what_it_would_alone(cli, unlabel):
    rows = [row for row in served(1200) if row["id"] % 20 > 1]
    alone = calibrated(cli, rows[::3])
    among = calibrated(cli, [unlabel(row) if n % 3 else row for n, row in enumerate(rows)])
    assert among["threshold"] == alone["threshold"] is not None
    assert (among["not_sampled"], among["unlabelled"]) == (720, 0)
    accepted = [row["ulens"]["score"] <= among["threshold"] for row in rows]
    assert (among["outcome"]["served"], among["outcome"]["labelled"]) == (sum(accepted), 360)
    assert "720 answers have no label" in cli("eval", "--scored", "a.jsonl")


def test_answers_that_were_passed_over_for_their_score_count_as_wrong(cli):
    rows = [row for row in served(1200) if row["id"] % 20 > 1]
    skipped = [row["ulens"]["score"] > 0.3 and not row["correct"] for row in rows]
    partly = [without_label(row) if skip else row for row, skip in zip(rows, skipped, strict=True)]
    found = calibrated(cli, partly)
    assert found["threshold"] == calibrated(cli, rows)["threshold"] < 0.8
    assert (found["not_sampled"], found["unlabelled"]) == (0, sum(skipped))


def test_a_log_of_requests_with_their_objects_needs_no_scoring(cli):
    rows = served()
    logged = [
        {
            "request": {"messages": [{"role": "user", "content": f"Why {row['id']}?"}]},
            "response": {"choices": [{"message": {"content": "So."}, "ulens": row["ulens"]}]},
            "correct": row["correct"],
        }
        for row in rows
    ]
    assert calibrated(cli, logged)["threshold"] == calibrated(cli, rows)["threshold"] is not None
