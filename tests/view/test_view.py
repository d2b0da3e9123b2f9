"""The terminal view, plots, the colours, and the files that `view` takes."""

import dataclasses
import io
import itertools
import json
import re

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from tests.support import made_up, tiny
from ulens_fast import Trace
from ulens_fast.cli import main
from ulens_fast.evaluation.run_folder import RunFolder
from ulens_fast.view import captions, pages
from ulens_fast.view.captions import COLOURS
from ulens_fast.view.terminal import LiveAnswer

STYLE = re.compile(r"\x1b\[([\d;]*)m")
TRACE = made_up.trace(["a", "b", "c"]).to_dict()


@pytest.fixture
def terminal(lens, monkeypatch):
    """Prints a scripted answer. Returns what was printed in all, and after each token."""

    def answer(script, tty=True, prompt="Why?", doubts=(), full=False, **variables):
        for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"TERM": "xterm", "COLORTERM": "truecolor", **variables}.items():
            monkeypatch.setenv(name, value)
        screen, so_far, ids = io.StringIO(), [], tiny.ids(prompt)
        screen.isatty = lambda: tty
        monkeypatch.setattr("sys.stdout", screen)
        forced = tiny.forced(script, prompt_length=len(ids))

        def tokens():
            given = iter(doubts)
            for token in lens.stream(input_ids=torch.tensor([ids]), max_new_tokens=99, **forced):
                yield dataclasses.replace(token, doubt=next(given, token.doubt))
                so_far.append(screen.getvalue())

        LiveAnswer(lens._scorer, ids, full).show(tokens())
        return screen.getvalue(), so_far

    return answer


def test_each_token_is_printed_once_read_in_the_colour_of_its_leading_kind(terminal, lens):
    printed, so_far = terminal("<think>12345</think>678<eos>", doubts=[19] * 11, full=True)
    trace = lens.last[0]
    for index, text in enumerate(trace.tokens[:-1]):
        red, green, blue = bytes.fromhex(COLOURS[trace.token_shares[index].argmax()][1:])
        italic = "3;" if index < trace.thinking_steps else ""
        piece = f"\x1b[{italic}7;38;2;{red};{green};{blue}m{text}\x1b[0m"
        assert piece in so_far[index + 1][len(so_far[index]) :]
    plain = STYLE.sub("", printed)
    assert plain.splitlines()[0] == "Leading kind:  ■ north  ■ east  ■ south  ■ west"
    assert re.search(r"\nthinking ─+\n<think>12345</think>\nanswer ─+\n678\n", plain)
    assert f"Score {trace.score:.2f}" in plain
    assert f"east   {trace.readout_shares['east']:4.0%}" in plain


def test_the_terminal_stresses_only_doubtful_tokens_and_lists_their_sentences(terminal, lens):
    printed, _ = terminal("a b c de<eos>", doubts=[5, 0, 2.9, 0, 3.5, 0, 5, 0, 0])
    plain = re.sub(r"38;2;\d+;\d+;\d+", "hue", printed).replace("\x1b[0m", "").replace("\x1b", "")
    assert plain.startswith("a b [1;huemc [7;huemd[7;hueme")
    assert lens.last[0].spans()[0].doubt > captions.DOUBTFUL
    assert "1 part is doubtful.\n  Check: a b c de\n" in STYLE.sub("", printed)
    assert not re.search("north|Score", printed)


def test_a_streamed_tokens_doubt_is_that_of_its_span(lens):
    forced = tiny.forced("abc", prompt_length=1)
    tokens = list(lens.stream(input_ids=torch.tensor([[5]]), max_new_tokens=3, **forced))
    spans = tokens[-1].trace.spans([(0, 1), (1, 2), (2, 3)])
    assert [token.doubt for token in tokens] == [span.doubt for span in spans]


@pytest.mark.parametrize(
    ("tokens", "entropy", "labels"),
    [
        ('{"a": ["|x|", "|y|"], "b": |1', [9, 2, 0, 3, 0, 1.4], ["a.1: y", "a.0: x"]),
        ('Lyon|.|\n|["|a|"]', [5, 0, 0, 0, None, 0], ["0: a", "Lyon."]),
        ("One| two.| Three|\n|Four|.", [0, 3.5, 4, 9, 2.5, 0], ["Three", "One two."]),
        ("One| two| three| four| five|.", [0, 2, 1, 4, 0, 0], ["One two three four five."]),
        ("It| is| so|,| yes|.", [0, 0, 0, 0, 0, 2], []),
    ],
)
def test_the_list_is_of_the_values_and_sentences_over_their_limits(tokens, entropy, labels):
    trace = made_up.trace(tokens.split("|"), entropy=entropy, logprob=[0] * 6)
    assert [part.label for part in captions.doubtful_parts(trace)] == labels


def test_a_thinking_that_the_template_opened_is_set_apart_too(terminal):
    printed, _ = terminal("1</think>2<eos>", prompt="Why?<think>")
    assert re.search(r"thinking ─+\n1</think>\nanswer", STYLE.sub("", printed))


def test_no_color_drops_colours_and_a_pipe_gets_plain_text(terminal):
    script = "<think>1</think>[bold]:smile: \x1b]0;x\x07中🙂\r\n\t.<eos>"
    text = "[bold]:smile: \\x1b]0;x\\x07中🙂\n\t."
    piped, _ = terminal(script, tty=False)
    assert piped.startswith(f"<think>1</think>{text}\n\n1 part is doubtful")
    assert "\x1b" not in piped
    printed, _ = terminal(script, NO_COLOR="1")
    assert set(STYLE.findall(printed)) <= {"0", "2", "3"}  # reset, dim and italic
    assert re.search(rf"answer ─+\n{re.escape(text)}", STYLE.sub("", printed))
    assert "Leading kind" not in printed


def test_a_plot_has_each_kinds_smoothed_share(tmp_path):
    trace = made_up.trace("x" * 30, ["_a", r"$\broken$", "c"], thinking=20)
    ax = trace.plot(Figure().subplots(), smoothing=4)
    for kind, line in enumerate(ax.lines[:3]):
        want = [np.nanmean(trace.token_shares[max(0, i - 2) : i + 2, kind]) for i in range(29)]
        np.testing.assert_allclose(line.get_ydata(), [*want, np.nan], rtol=1e-5)
    assert list(ax.lines[3].get_xdata()) == [19, 19]
    assert ax.get_legend().texts[0].get_text() == "_a"
    ax.figure.savefig(tmp_path / "trace.pdf")
    with pytest.raises(ValueError, match="smoothing"):
        trace.plot(smoothing=0)


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
VISION = {
    "normal": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def linear(colours):
    rgb = np.array([list(bytes.fromhex(colour[1:])) for colour in colours]) / 255
    return np.where(rgb < 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)


def least_distance(colours, vision):
    """In CIELAB, where about 2 can just be noticed."""
    x, y, z = np.cbrt(
        (linear(colours) @ np.transpose(vision)).clip(0, 1) @ TO_XYZ.T / TO_XYZ.sum(1)
    ).T
    lab = np.transpose([116 * y, 500 * (x - y), 200 * (y - z)])
    return min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab, 2))


@pytest.mark.parametrize("vision", VISION)
def test_the_colours_stay_apart_for_colour_blind_readers(vision):
    assert least_distance(COLOURS[:4], VISION[vision]) > 30
    assert least_distance(COLOURS, VISION[vision]) > 15


def test_the_colours_stand_out_from_both_backgrounds():
    *kinds, dark = linear([*COLOURS, "#15171a"]) @ TO_XYZ[1] + 0.05
    assert 3 * dark < min(kinds) < max(kinds) < 1.05 / 3


@pytest.fixture
def view(tmp_path, capsys):
    def command(content, *options, fails=False):
        path = tmp_path / "saved.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        assert main(["view", str(path), *options]) == int(fails)
        return capsys.readouterr().err if fails else path.with_suffix(".html").read_text("utf-8")

    return command


def test_every_way_of_saving_a_trace_gives_the_same_page(view):
    want = made_up.trace(["a", "b", "c"]).to_html()
    assert view(json.dumps(TRACE)) == want
    assert view("\ufeff\n" + json.dumps(TRACE, indent=2).replace("\n", "\r\n")) == want
    assert view(json.dumps([TRACE], indent=1)) == want
    assert view(json.dumps({"answer": "abc", "trace": TRACE}) + "\r\n\r\n") == want


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no traces"),
        (json.dumps(TRACE)[:-40], "not valid JSON"),
        (json.dumps(TRACE) + "\n\n{", "line 3 is not valid JSON"),
        (b"\x89PNG\r\n", "not UTF-8"),
        (b"\xe8\x01\0\0\0\0\0\0{}", "not UTF-8"),
        (json.dumps({**TRACE, "version": None}), "no version number"),
        ("[1]", "must be an object"),
        ('{"name": "package"}', "not a ulens_fast trace"),
        ('{"format": "ulens_fast.report"}', "run's folder"),
        ('{"score": 1.2}', "--trace"),
        (json.dumps({**TRACE, "version": 7}), "upgrade ulens_fast"),
        (json.dumps({**TRACE, "entropy": [1]}), "damaged: entropy has shape"),
        (json.dumps({**TRACE, "names": ["a"] * 4}), "damaged: names"),
        (json.dumps({**TRACE, "extra": {"x": 1}}), "damaged"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_damaged_or_foreign_file_is_named(view, content, message):
    printed = view(content, fails=True)
    assert "saved.json" in printed
    assert message in printed


def test_view_chooses_by_id_and_has_a_limit(view, monkeypatch):
    lines = "\n".join(json.dumps({"id": i, "question": f"Q{i}?", "trace": TRACE}) for i in (1, 2))
    monkeypatch.setattr(pages, "MAX_TOKENS", 5)
    assert "up to 5 tokens" in view(lines, fails=True)
    assert "<title>2: Q2?</title>" in view(lines, "--id", "2")
    assert "no trace with the id '3'" in view(lines, "--id", "3", fails=True)


def test_view_shows_a_trace_of_an_unfinished_run(tmp_path, capsys):
    run = RunFolder(tmp_path)
    run.begin({}, 5, run.started)
    run.add({"id": "a", "seed": 41, "question": "Why?", "wrong": True, "trace": TRACE})
    assert main(["view", str(tmp_path), "--id", "a"]) == 0
    assert "<title>a, seed 41: Why?</title>" in (tmp_path / "traces.html").read_text("utf-8")
    assert main(["view", str(tmp_path)]) == 1
    assert "1 of 5 answers" in capsys.readouterr().err


def test_view_does_not_overwrite_a_file_that_it_did_not_make(view, tmp_path):
    (tmp_path / "saved.html").write_text("mine")
    assert "would overwrite" in view(json.dumps(TRACE), fails=True)
    assert "would overwrite" in view(
        json.dumps(TRACE), "-o", str(tmp_path / "saved.json"), fails=True
    )
    assert (tmp_path / "saved.html").read_text() == "mine"


def test_every_view_shows_the_flags(terminal):
    trace = made_up.trace(["a"], flags=["steered"], version=2, space_sketch=None)
    assert "Flagged steered: " in trace.to_html()
    assert trace.plot(Figure().subplots()).get_title("left") == "Flagged: steered"
    assert "Flagged unclosed_thinking: " in terminal("<think>hm<eos>")[0]


LOOPED = {"decision": "defer", "defer_reason": "looping", "error_probability": None}


@pytest.mark.parametrize("decision", [{}, LOOPED])
def test_a_page_says_once_what_each_flag_means(decision):
    saved = TRACE | {"flags": ["looping", "steered"], "finish_reason": "length"} | decision
    page = Trace.from_dict(saved).to_html()
    for said in ("repeats itself", "were steered", "cut off before"):
        assert page.count(said) == 1


def test_a_marker_in_ordinary_tokens_sets_the_answer_apart(terminal, lens):
    lens._scorer.thinking.__init__("</hm>", tiny.tokenizer(), tiny.VOCABULARY)
    printed, _ = terminal("<hm>1</hm>2<eos>")
    assert re.search(r"1</hm>\nanswer ─+\n2\n", STYLE.sub("", printed))
