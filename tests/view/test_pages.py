"""The trace page and the evaluation page, in a browser."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn.metrics import roc_auc_score

from tests.support import FIXTURES, made_up, tiny
from tests.support.chromium import browser, show
from ulens_fast import Decision, Policy
from ulens_fast.cli import main
from ulens_fast.core.reading import Standing
from ulens_fast.core.thinking import token_texts
from ulens_fast.view.captions import COLOURS

__all__ = ["browser", "show"]
pytestmark = pytest.mark.browser

WORDS = [f" word{i}" for i in range(60)]
HOSTILE = '</script><img src=x onerror="alert(1)"><!-- &amp; {{ 7 * 7 }}'


def token(page, index):
    return page.locator(f'[data-token="{index}"]')


def with_readings(page):
    page.locator("#readings summary").click()
    expect(page.locator("#shares .series").first).to_be_visible()
    page.evaluate("new Promise(requestAnimationFrame)")
    return page


def shades(page):
    colours = page.locator("#text span").evaluate_all(
        "all => all.map(span => getComputedStyle(span).backgroundColor)"
    )
    return [float(re.findall(r"[\d.]+", colour)[-1]) for colour in colours]


def colour_of(page, index):
    return token(page, index).evaluate("span => span.style.getPropertyValue('--colour')")


def points(path):
    return np.array(re.findall(r"[ML]([\d.-]+) ([\d.-]+)", path.get_attribute("d")), dtype=float)


def assert_drawn(path, values):
    """Up to the axis's scale, and the tenth of a pixel that a path is rounded to."""
    heights = points(path)[:, 1]
    slope, offset = np.polyfit(values, heights, 1)
    assert slope < -10
    np.testing.assert_allclose(heights, slope * np.array(values) + offset, atol=0.15)


def test_a_token_has_the_colour_and_numbers_of_the_state_that_read_it(show):
    trace = made_up.trace(WORDS, thinking=40)
    page = with_readings(show(trace.to_html("Why?")))
    assert [colour_of(page, i) for i in (0, 1, 2, 3, 4, 59)] == [
        *COLOURS[:4],
        COLOURS[0],
        "var(--alarm)",
    ]
    expect(page.locator("#tip")).to_be_hidden()
    token(page, 6).hover()
    tip = page.locator("#tip")
    expect(tip).to_contain_text(f"entropy {trace.entropy[6]:.2f}")
    expect(tip).to_contain_text(f"Probability {np.exp(trace.logprob[6]):.1%}")
    expect(tip).to_contain_text(f"south{trace.token_shares[6, 2]:.0%}{trace.alignment[7, 2]:.3f}")
    cursor = float(page.locator("#shares .cursor").get_attribute("x1"))
    assert cursor == pytest.approx(points(page.locator("#shares .series").first)[6, 0], abs=0.1)
    expect(page.locator("#simplex .cursor")).to_be_visible()
    expect(page.locator("#score")).to_contain_text(f"Score {trace.score:.2f}")
    expect(page.locator("#text .marker")).to_have_text(WORDS[39])
    expect(page.locator("#text .thinking")).to_have_text("".join(WORDS[:40]))
    expect(page.locator("#entropy .marker")).to_be_attached()


def test_only_doubtful_parts_are_shaded_and_the_list_leads_to_the_worst(show):
    tokens = ["Won", " by", " Zan", "der", " ", "", "中", "文", ".", " It", " is", "."]
    entropy = [0.1, 2.9, 9, 0, 0, 4, 0, 0, 0, 5, 2, 0]
    page = show(made_up.trace([*tokens, " So"], entropy=[*entropy, 0], logprob=[0] * 13).to_html())
    expect(page.locator("#headline")).to_have_text("2 parts are doubtful.")
    want = [0, 0, 0.65, 0.65, 0, 0.455, 0.455, 0, 0, 0.26, 0, 0, 0]
    assert shades(page) == pytest.approx(want, abs=0.01)
    listed = page.locator("#doubtful button")
    expect(listed).to_have_text(["CheckWon by Zander 中文.", "CheckIt is."])
    listed.first.click()
    expect(token(page, 2)).to_be_focused()
    unclosed = made_up.trace(tokens, flags=["unclosed_thinking"], version=2, space_sketch=None)
    expect(show(unclosed.to_html()).locator("#headline")).to_contain_text("cannot be judged")


def test_a_sure_answer_shows_no_doubt_no_kind_and_no_special_token(show):
    tokens = ["You", " have", " 45", " days", " to", " return", " it", ".", "<|im_end|>"]
    entropy = [4.5, 1, 0.1, 0, 0.4, 1.2, 2.5, 0.3, 0.2]
    trace = made_up.trace(tokens, entropy=entropy, logprob=[0] * 9, text="".join(tokens[:-1]))
    page = show(trace.to_html())
    expect(page.locator("#headline")).to_contain_text("No part stands out as doubtful")
    assert shades(page) == [0] * 9
    seen = page.locator("main").inner_text()
    assert "You have 45 days to return it." in seen
    assert not re.search("im_end|north|%", seen)
    expect(page.locator("#simplex")).to_be_hidden()
    expect(with_readings(page).locator("#simplex")).to_be_visible()


def test_the_page_leads_with_the_decision_and_opens_its_readings_for_a_named_kind(show):
    trace = made_up.trace(WORDS, thinking=40)
    held = dataclasses.replace(trace, _decision=Decision(False, "above threshold", None))
    page = show(held.to_html())
    expect(page.locator("#headline")).to_contain_text("Held back. The answer is more doubtful")
    kinds = dict.fromkeys(trace.names, 0.0) | {"east": 3.0}
    served = Decision(True, None, None)
    named = dataclasses.replace(trace, _decision=served, _standing=Standing(0.5, kinds, "east"))
    page = show(named.to_html())
    expect(page.locator("#headline")).to_contain_text("Served. Kind of doubt: east")
    expect(page.locator("#simplex")).to_be_visible()


@pytest.mark.parametrize("kinds", [2, 4, 8])
def test_labels_stay_in_view_and_apart_however_the_tetrahedron_is_turned(show, kinds):
    names = [
        "conflicting_evidence",
        "long " * 20,
        "general_uncertainty",
        "incompleteness",
        *"abcd",
    ][:kinds]
    page = with_readings(show(made_up.trace(WORDS, names).to_html()))
    views = page.evaluate("""() => Array.from({ length: 150 }, (_, i) => {
        simplex.rotate(0.37, i % 50 ? 0.07 : -3);
        const boxes = [...simplex.element.querySelectorAll("text")].map((text) => text.getBBox());
        return boxes.map((box) => [box.x, box.y, box.x + box.width, box.y + box.height]);
    })""")
    for boxes in np.array(views):
        assert len(boxes) == kinds + 1
        assert (boxes[:, :2] >= [-150, -112]).all()
        assert (boxes[:, 2:] <= [150, 116]).all()
        meet = (boxes[:, None, :2] < boxes[None, :, 2:]).all(2)
        assert (meet & meet.T).sum() == len(boxes)  # each with itself


def test_the_keyboard_reaches_every_token(show):
    page = show(made_up.trace(WORDS).to_html())
    for key, index in [("Tab", 0), ("ArrowRight", 1), ("End", 59), ("ArrowLeft", 58), ("Home", 0)]:
        page.keyboard.press(key)
        expect(token(page, index)).to_be_focused()
        expect(page.locator("#tip")).to_contain_text(f"Token {index}:")
    page.keyboard.press("Tab")
    expect(page.locator("#tip")).to_be_hidden()


def test_smoothing_starts_at_ten_tokens_and_changes_the_lines_but_not_the_text(show):
    trace = made_up.trace(WORDS)
    page = with_readings(show(trace.to_html()))
    route, text = page.locator("#simplex .route"), page.locator("#text")
    before = route.get_attribute("d"), token(page, 1).get_attribute("style"), text.inner_text()
    means = [trace.entropy[max(0, i - 5) : i + 5].mean() for i in range(60)]
    assert_drawn(page.locator("#entropy .series"), means)
    page.locator("#smoothing").fill("1")
    assert_drawn(page.locator("#entropy .series"), trace.entropy)
    assert_drawn(page.locator("#shares .series").nth(1), trace.token_shares[:-1, 1])
    assert route.get_attribute("d") != before[0]
    assert (token(page, 1).get_attribute("style"), text.inner_text()) == before[1:]

    corners = page.locator("#simplex circle:has(title)").evaluate_all(
        "all => all.map(c => [c.cx.baseVal.value, c.cy.baseVal.value])"
    )
    np.testing.assert_allclose(points(route), trace.token_shares[:-1] @ corners, atol=0.1)
    flat = route.get_attribute("d")
    page.locator("#simplex").press("ArrowRight")
    assert route.get_attribute("d") != flat


def test_a_long_trace_keeps_few_elements_and_its_chart_leads_to_any_token(show):
    trace = made_up.long_trace()
    page = with_readings(show(trace.to_html()))
    assert "".join(page.locator("#text > div").all_text_contents()) == "".join(trace.tokens)
    chart = page.locator("#entropy").bounding_box()
    middle = chart["x"] + points(page.locator("#entropy .series"))[[0, -1], 0].mean()
    page.mouse.click(middle, chart["y"] + 30)
    focused = page.locator("#text span:focus")
    expect(focused).to_be_in_viewport()
    assert int(focused.get_attribute("data-token")) == pytest.approx(len(trace) / 2, rel=0.01)
    page.keyboard.press("End")
    expect(token(page, len(trace) - 1)).to_be_in_viewport()
    expect(token(page, 0)).not_to_be_attached()
    assert page.locator("#text span").count() < 4000
    page.locator("#text").evaluate("pane => pane.scrollBy(0, -900)")
    expect(page.locator("#tip")).to_be_hidden()
    assert len(points(page.locator("#entropy .series"))) < 2200

    page.mouse.down()
    page.mouse.move(middle + 6, chart["y"] + 30)
    page.mouse.up()
    assert len(points(page.locator("#entropy .series"))) < 600  # zoomed to single tokens
    page.locator("#whole").click()
    expect(page.locator("#whole")).to_be_hidden()


@pytest.mark.parametrize("kinds", [2, 3, 32])
def test_any_number_of_kinds(show, kinds):
    page = with_readings(show(made_up.trace(WORDS, [f"kind {i}" for i in range(kinds)]).to_html()))
    expect(page.locator("#shares .series")).to_have_count(kinds)
    assert len({token(page, i).get_attribute("style") for i in range(kinds)}) == kinds
    token(page, 1).hover()
    expect(page.locator("#tip")).to_be_in_viewport(ratio=1)
    page.locator("#legend button").nth(1).click()
    assert {colour_of(page, i) for i in range(kinds)} == {COLOURS[1]}


def test_a_further_space_one_token_and_nan(show):
    single = {"names": ["only"], "space_id": "x", "alignment": [[i / 99] for i in range(60)]}
    page = with_readings(show(made_up.trace(WORDS, extra={"mood": single}).to_html()))
    page.locator("#space").select_option("mood")
    expect(page.locator("#legend")).to_have_text("only")
    token(page, 8).hover()
    expect(page.locator("#tip")).to_contain_text(f"{9 / 99:.3f}")
    nan = {"entropy": [None], "readout_cone": None, "readout_alignment": [None] * 4}
    page = show(made_up.trace(["a"], thinking=1, **nan).to_html())
    token(page, 0).hover()
    expect(page.locator("#score")).to_contain_text("Score nan")


@pytest.mark.parametrize("in_notebook", [False, True])
def test_text_stays_text(show, in_notebook):
    wide = "中文 👩‍👩‍👧🙂 é"
    tokens = [
        HOSTILE,
        "\x1b[2J\u202e\ud800\r",
        "\n",
        *token_texts(tiny.tokenizer(), tiny.ids(wide)),
    ]
    trace = made_up.trace(tokens, [HOSTILE, "b"], logprob=[-9] * len(tokens))
    opened = show(trace._repr_html_() if in_notebook else trace.to_html(HOSTILE))
    page = opened.frame_locator("iframe") if in_notebook else opened
    assert (
        page.locator("#text > div").text_content() == rf"{HOSTILE}\x1b[2J\u202e\ud800" f"\n{wide}"
    )
    page.locator("#readings summary").click()
    token(page, 0).hover()
    expect(page.locator("#tip")).to_contain_text(HOSTILE)
    expect(page.locator("#legend button").first).to_have_text(HOSTILE)
    expect(page.locator("#doubtful")).to_contain_text(HOSTILE)
    expect(page.locator("img")).to_have_count(0)
    if not in_notebook:
        assert page.title() == page.locator("h1").text_content() == HOSTILE
        token(page, 3).focus()
        expect(page.locator("#tip")).to_contain_text("part of a character")


def test_the_page_follows_the_readers_colour_scheme(show):
    page = show(made_up.trace(WORDS).to_html())
    for scheme, paper in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(21, 23, 26)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", paper)


def test_a_file_of_several_traces(show, tmp_path):
    records = [{"id": word, "trace": made_up.trace([word, "!"]).to_dict()} for word in "ab"]
    (tmp_path / "two.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert main(["view", str(tmp_path / "two.jsonl")]) == 0
    page = show((tmp_path / "two.html").read_text("utf-8"))
    page.locator("#which").select_option("2. b")
    expect(page.locator("#text > div")).to_have_text("b!")


def test_the_slider_gives_the_accuracy_of_the_rest(show, tmp_path):
    records = [{**record, "baselines": {HOSTILE: 1}} for record in made_up.scored()]
    (tmp_path / "scored.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert main(["view", "--scored", str(tmp_path / "scored.jsonl")]) == 0
    page = show((tmp_path / "scored.html").read_text("utf-8"))
    graded = sorted(records[:-20], key=lambda record: record["score"])
    right = np.array([not record["wrong"] for record in graded])
    for deferred, kept in ((0, 380), (25, 285), (90, 38)):
        page.locator("#deferred").fill(str(deferred))
        expect(page.locator("#outcome")).to_contain_text(
            f"{kept} of 380 answers remain, and {right[:kept].mean():.1%} are right"
        )
        # A score that is the same for all can do no better than chance.
        expect(page.locator("#methods tr", has_text="onerror").locator(".accuracy")).to_have_text(
            f"{100 * right.mean():.1f}"
        )
    risks = [1 - right[: 380 - share * 380 // 100].mean() for share in range(100)]
    assert_drawn(page.locator("#risk .series").last, risks)

    edge = np.quantile([record["length"] for record in graded], 0.1)
    shortest = [(r["wrong"], r["score"]) for r in graded if r["length"] < edge]
    auroc = roc_auc_score(*zip(*shortest, strict=True))
    expect(page.locator("#bins")).to_contain_text(f"U-lens: {100 * auroc:.1f} on {len(shortest)}")
    page.get_by_role("checkbox", name="entropy alone").uncheck()
    expect(page.locator("#risk .series")).to_have_count(1)
    page.locator("#view").select_option("counted wrong")
    expect(page.locator("#outcome")).to_contain_text(f"against {right.sum() / 400:.1%} of all")


@pytest.mark.parametrize("labelled", [True, False])
def test_examples_stand_on_both_sides_of_the_slider(show, tmp_path, labelled):
    records = [
        {"question": f"{HOSTILE} {n}", "response": f"answer {n}.", "score": n, "length": 100 - n}
        | {"percentile": n / 100, "kinds": {}, "wrong": n % 5 == 0 or n < 30}
        for n in range(100)
    ]
    run = shutil.copytree(FIXTURES / "run-v3", tmp_path / "run")
    rows = [{"id": str(n), "seed": 0, **record} for n, record in enumerate(records)]
    made_up.write(
        run / "answers.jsonl", [{k: r[k] for k in r if labelled or k != "wrong"} for r in rows]
    )
    assert main(["view", str(run)]) == 0
    page = show((run / "report.html").read_text("utf-8"))
    expect(page.locator("#best")).to_contain_text("here: length" if labelled else "No signal")
    expect(page.locator("#method")).to_have_value("length" if labelled else "U-lens")
    expect(page.locator("#risk")).to_be_visible(visible=labelled)
    for method, kept, dropped in (
        ("U-lens", (69, 68, 67), (70, 71, 72)),
        ("length", (30, 31, 32), (29, 28, 27)),
    ):
        page.locator("#method").select_option(method)
        page.locator("#deferred").fill("30")
        for side, numbers in (("#kept", kept), ("#dropped", dropped)):
            labels = [(", wrong" if records[n]["wrong"] else ", right") * labelled for n in numbers]
            texts = [
                f"percentile {n}{label}{HOSTILE} {n}answer {n}."
                for n, label in zip(numbers, labels, strict=True)
            ]
            expect(page.locator(f"{side} li")).to_have_text(texts)
    page.locator("#deferred").fill("0")
    expect(page.locator("#dropped li")).to_have_count(0)


def support_log(count=120):
    """Higher scores are wrong more often, and every tenth answer was cut off."""
    return [
        {"question": f"{HOSTILE} {n}", "response": f"answer {n}.", "ticket": 2**60 + n}
        | {"score": n, "space_id": "s", "finish_reason": "length" if n % 10 == 9 else "stop"}
        for n in range(count)
    ]


def test_the_page_of_a_policy_counts_as_calibrate_does(show, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row | {"wrong": n > 70 or n % 25 == 0} for n, row in enumerate(support_log())]
    made_up.write("log.jsonl", rows)
    assert main(["calibrate", "log.jsonl", "--max-error", "0.2", "-o", "policy.json"]) == 0
    printed, limit = capsys.readouterr().out, Policy.load("policy.json").threshold
    assert main(["view", "log.jsonl", "--policy", "policy.json"]) == 0
    page = show((tmp_path / "log.html").read_text("utf-8"))
    served = [row for row in rows if row["score"] <= limit and row["finish_reason"] == "stop"]
    wrong = sum(row["wrong"] for row in served)
    for line in (f"{len(served)} of 120 answers are served", f"have a label, {wrong} are wrong"):
        expect(page.locator("#deployed")).to_contain_text(line)
        assert line in printed
    reasons = {108 - len(served): "The answer is more doubtful", 12: "The answer was cut off"}
    expect(page.locator("#deployed tr")).to_contain_text([f"{n}{s}" for n, s in reasons.items()])
    assert all(f"{count} held back: {why}" in printed for count, why in reasons.items())
    expect(page.locator("#deployed li").first).to_contain_text(HOSTILE)
    expect(page.locator("#risk")).to_be_hidden()


def test_labels_from_the_keyboard_are_saved_in_a_file_that_calibrate_takes(
    show, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    made_up.write("log.jsonl", support_log())
    assert main(["view", "log.jsonl", "--scored"]) == 0
    page = show((tmp_path / "log.html").read_text("utf-8"))
    page.locator("#label").click()
    page.keyboard.press("w")
    page.keyboard.press("b")
    given = {}
    for _ in range(60):
        number = int(re.search(r"\d+", page.locator("#response").text_content())[0])
        given[2**60 + number] = number > 90
        page.keyboard.press("w" if number > 90 else "R")
    assert list(given) != sorted(given)
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as("labels.jsonl")
    saved = map(json.loads, (tmp_path / "labels.jsonl").read_text().splitlines())
    assert {row["ticket"]: row["wrong"] for row in saved if "wrong" in row} == given
    capsys.readouterr()
    assert main(["calibrate", "labels.jsonl", "--max-error", "0.3", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["certified"], found["not_sampled"]) == (True, 60)

    assert main(["view", "labels.jsonl", "--scored"]) == 0
    again = show((tmp_path / "labels.html").read_text("utf-8"))
    expect(again.locator("#tally")).to_have_text("60 of 120 have a label.")


@pytest.mark.parametrize("label", ["right", "wrong"])
def test_the_page_opens_when_all_labels_are_alike(show, tmp_path, label):
    rows = [row | {"wrong": label == "wrong"} for row in support_log()]
    made_up.write(tmp_path / "log.jsonl", rows)
    assert main(["view", str(tmp_path / "log.jsonl"), "--scored"]) == 0
    page = show((tmp_path / "log.html").read_text("utf-8"))
    expect(page.locator("#best")).to_have_text(f"All 108 labelled answers are {label}.")
