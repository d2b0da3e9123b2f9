"""Whether a response is right."""

import doctest
import importlib.util
import json
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.made_up import REPEATABLE
from ulens_fast.evaluation import grading
from ulens_fast.evaluation.grading import grade, looks_like_maths, maths
from ulens_fast.evaluation.questions import Question, read_questions

COLOURS = Question("q1", "Red; or, blue?", "choice", "B", ("dark red", "blue, I say", "red"))


@pytest.mark.parametrize(
    ("response", "wrong"),
    [
        ("The answer is (B).", False),
        ("The answer is (A). Wait, no. **Final answer:** B", False),
        ("So \\boxed{\\text{B}}", False),
        ("The answer is: **(b)**", False),
        ("The correct option is B because", False),
        ("B", False),
        ("So (B) is the correct answer.", False),
        ("The correct answer is b", False),
        ("(B) blue, I say\nA colour of the sky.", False),
        ("It must be blue, I say!", False),
        ("The answer is A because", True),
        ("The answer is C.", True),
        ("Surely dark red.", True),
        ("The answer is Blue or red", True),
        ("A colour that I like.", None),
        ("The answer is A kind of colour.", None),
        ("The answer is (X)", None),
        ("(A) dark red\n(B) blue, I say\n(C) red", None),
        ("", None),
    ],
)
def test_multiple_choice(response, wrong):
    assert COLOURS.is_wrong(response) is wrong


@pytest.mark.parametrize(
    ("keys", "response", "wrong"),
    [
        (["The Beatles"], "It was BEATLES.", False),
        (["Poincaré"], "That is Poincare's.", False),
        (["onion"], "They are onions.", False),
        (["USA"], "In the U.S.A., I think", False),
        (["1000"], "About 1,000.", False),
        (["北京"], "首都是北京。", False),
        (["A"], "A", False),
        (["Cascade", "Rainier"], "Mount Rainier", False),
        (["J.R.R. Tolkien"], "By J. R. R. Tolkien", False),
        (["1966.0"], "In 1966.", False),
        (["The Who"], "Who", False),
        (["The Who"], "It was Queen who sang it.", True),
        (["Vitamin A"], "It is vitamin C.", True),
        (["A minor"], "D minor", True),
        (["O-"], "O+", True),
        (["Mars"], "Mar 1990", True),
        (["हिन्दी"], "हिन्दू", True),
        (["Mali"], "Somalia", True),
        (["3"], "3.5, or 13, or -3", True),
        (["C"], "C++", True),
        (["Cascade", "mountain"], "The mountain range is the Alps.", True),
        (["Cascade", "?"], "No idea", True),
    ],
)
def test_short_answers(keys, response, wrong):
    question = Question("q", "Which mountain range?", "short", keys[0], aliases=tuple(keys[1:]))
    assert question.is_wrong(response) is wrong


@pytest.mark.parametrize(
    ("answer", "response", "wrong"),
    [
        ("\\frac{1}{2}", "First 3, so \\boxed{0.5}", False),
        ("$2^{10}-4$", "\\boxed{1020}", False),
        ("1,200", "She earns $1200.", False),
        ("18", "Not 18 but \\boxed{19}", True),
        ("1e-05", "\\boxed{0.00001}", False),
        ("1 000", "\\boxed{1000}", False),
        ("3 1/2", "\\boxed{3.5}", False),
        ("18", "I cannot tell.", None),
    ],
)
def test_maths(answer, response, wrong):
    assert Question("q", "?", "math", answer).is_wrong(response) is wrong


def check(response, answer, right, *named):
    for grader in ("auto", *named):
        assert grade(response, answer, grader=grader) is right, grader


@pytest.mark.parametrize(
    ("answer", "response", "right"),
    [
        ("1.6e-19", r"3.2 \times 10^{-19}", False),
        ("1.6e-19", r"\boxed{3.2 \times 10^{-19}}", False),
        ("1.6e-19", r"The charge is $1.6 \times 10^{-19}$ C.", True),
        ("1.6e-19", "The charge is 1.6 x 10^-19 coulombs.", True),
        ("1.6e-19", "It is 1.60e-19.", True),
        ("1.6e-19", "It is 1.6 \u00d7 10\u207b\u00b9\u2079.", True),
        ("1.6e-19", r"\boxed{0}", False),
        ("0.0000002", "0.0000004", False),
        ("0.0000002", r"\boxed{2 \cdot 10^{-7}}", True),
        ("6.022e23", r"\boxed{6.022 \times 10^{23}}", True),
        ("6.022e23", r"\boxed{6.023 \times 10^{23}}", False),
        ("1e20", r"\boxed{10^{20} + 1}", False),
        ("2^{-100}", r"\boxed{2^{-101}}", False),
        ("1", r"\boxed{1.0000001}", False),
        (r"\frac{1}{3}", r"\boxed{0.333333}", True),
        (r"\frac{1}{3}", r"\boxed{0.33}", False),
        ("0.30000000000000004", r"\boxed{0.3}", True),
        ("(0.0000001, 2)", r"\boxed{(0.0000003, 2)}", False),
        ("10^{-20} x", r"\boxed{2 \cdot 10^{-20} x}", False),
    ],
)
def test_numbers_are_compared_at_their_own_scale(answer, response, right):
    check(response, answer, right, "math", "short")


@pytest.mark.parametrize(
    ("answer", "response", "right"),
    [
        ("1914-1918", "1941-1945", False),
        ("1914-1918", "It lasted from 1914 to 1918.", True),
        ("1914\u20131918", "1914-18", True),
        ("1914-1918", r"\boxed{-4}", False),
        ("3-1", "2-0", False),
        ("3-1", r"\boxed{2}", False),
        ("3-1", "They won 3\u20131.", True),
        ("3 - 1", r"\boxed{3-1}", True),
        ("3", "They won 3-1.", None),
        ("12", "It is between 10 and 12.", None),
        ("12", "It takes 10 to 12 days.", None),
        ("1969-07-20", "On July 20th, 1969.", True),
        ("1969-07-20", "1969-08-19", False),
        ("20/07/1969", "20 July 1969", True),
        ("1/2/2000", "2/4/1000", False),
        ("1/2/2000", "On 1 February 2000", None),
        ("10:30", "At 10:30.", True),
        ("10:30", "1:3", False),
        ("1969", "Apollo 11 landed on July 20, 1969.", True),
        ("1966", "England won in 1966, beating Germany 4-2.", True),
    ],
)
def test_ranges_scores_and_dates_are_not_arithmetic(answer, response, right):
    check(response, answer, right, "math", "short")


@pytest.mark.parametrize(
    ("answer", "response", "right"),
    [
        ("12", r"\boxed{11}. Wait no, \boxed{12}", True),
        ("11", r"\boxed{11}. Wait no, \boxed{12}", False),
        ("12", r"\boxed{11}. Let me redo this. \boxed{12}", True),
        ("12", r"\boxed{11}. Actually, it's 12.", True),
        ("12", "The answer is 11. Sorry, I meant 12.", True),
        ("11", "The answer is 11. Sorry, I meant 12.", False),
        ("12", r"\boxed{12}. Wait, let me check: 3 * 4 = 12.", True),
        ("12", r"\boxed{12}. Wait, let me check: 3 * 4 = 11.", None),
        ("12", r"\boxed{12}, not \boxed{11}", True),
        ("12", "It is not 12.", False),
        ("12", "The answer is 12. No, 11.", False),
        ("12", "It is 12, not 11.", True),
        ("12", r"\boxed{11} or \boxed{12}", None),
        ("12", r"\boxed{12} or maybe 13", None),
        ("12", "The answer is 11 or 12.", None),
        ("12", "It could be 11, or it could be 12.", None),
        ("12", "It is 10 or 11.", False),
        ("12", "It is more than 12.", None),
        ("Paris", "Paris. Wait, no, it's Lyon.", False),
        ("Paris", "Lyon. Wait, no, it's Paris.", True),
        ("Paris", "Paris. Actually, it's the largest city in the country too.", None),
        ("Paris", "The answer is Paris. Actually, Lyon.", False),
        ("Paris", "Paris is a common guess, but it is Lyon.", None),
        ("12", "It's 12 but could be 13.", None),
        ("Paris", "Paris or Lyon", None),
        ("Paris", "Either Lyon or maybe Paris.", None),
        ("Paris", "Paris, Lyon or Nice.", None),
        ("Paris", "Maybe Paris, maybe Lyon.", None),
        ("Paris", "It is not Paris, it is Lyon.", False),
        ("Paris", "It is Lyon rather than Paris.", False),
        ("Paris", "I don't think it's Paris.", False),
        ("Paris", "Paris is wrong; Lyon is right.", False),
        ("Paris", "Paris is not the capital.", None),
        ("Paris", "Many people think it is Paris, but Lyon holds the title.", None),
        ("Paris", "Is it Paris? I do not know.", None),
        ("Paris", "It is Paris, not Lyon.", True),
        ("Paris", "It is not Lyon but Paris.", True),
        ("Paris", "Paris is not only the capital but the largest city.", True),
    ],
)
def test_only_the_answer_that_a_response_settles_on_counts(answer, response, right):
    check(response, answer, right, "math", "short")


@pytest.mark.parametrize(
    ("answer", "response", "right"),
    [
        ("CO", "It is CO2.", False),
        ("CO", "It is CO\u2082.", False),
        ("CO", r"$\text{CO}_2$", False),
        ("CO", "It is Co.", None),
        ("CO", "It is CO.", True),
        ("H2O", "It is H\u2082O.", True),
        ("H2O", "It is H2O2.", False),
        ("Ca", "It is Ca(OH)2.", False),
        ("1960", "In the 1960s, in 1964.", False),
        ("3.5", "It is 3.50.", True),
        ("5", r"\boxed{5 \text{ million}}", False),
        ("x = 5", r"\boxed{5}", True),
        ("B12", "Vitamin B-12", True),
        ("Vitamin B", "Vitamin B12", False),
        ("Apollo 1", "Apollo 11", False),
        ("US", "Let us say Canada.", False),
        ("He", "He said it was neon.", False),
        ("He", "The symbol is He.", True),
        ("No", "Yes, there is no doubt about it.", False),
        ("Yes", "Yes, there is no doubt about it.", True),
        ("No", "No, it is not.", True),
        ("No", "The answer is no.", True),
        ("No", "I have no idea.", None),
        ("No", "No one knows.", None),
        ("Yes", "Yes and no.", None),
        ("No", "Yes. Wait, no.", True),
        ("True", "That is not true.", False),
        ("False", "The statement is false.", True),
        ("Yes", r"So \boxed{\text{Yes}}", True),
        ("8", "A spider has eight legs.", True),
        ("8", "A spider has six legs.", False),
        ("8", "Spiders do not have eight legs.", False),
        ("eight", "It has 8.", True),
        ("7", "There are twenty-seven.", False),
        ("125", "One hundred and twenty-five", True),
        ("2", "About two million.", False),
        ("2500000", "About 2.5 million people.", True),
        ("1966", "In nineteen sixty-six.", True),
        ("1", "One of them has four.", False),
        ("-40", "It is minus forty.", True),
        ("8", "<response>Eight</response>", True),
    ],
)
def test_formulas_verdicts_and_number_words(answer, response, right):
    check(response, answer, right, "math", "short")


@pytest.mark.parametrize(
    ("answer", "response", "right"),
    [
        ("18", "She sells 9 eggs at $2 each, so she makes 9 * $2 = $18 a day.", True),
        ("18", "The cost of 3 shirts is $18.", True),
        ("3", "The cost of 3 shirts is $18.", False),
        ("18", "She sells 9 eggs for $18.", None),
        ("18", r"The total is \boxed{\$18 \text{ dollars}}.", True),
        ("18", "Put it in \\boxed{}.\n#### 18", True),
        ("18", r"So 18 is \boxed{1", None),
        ("8", "A spider has 8 legs. An insect has 6.", None),
        ("2", "It is CO2.", None),
        ("15", r"\boxed{Ann eats 3 * 5 = 15 cookies in all.}", True),
        ("60", r"\boxed{50} + 10 = 60", True),
        ("50", "\\boxed{50}\nFinal result: there are 60.", None),
        ("10", "The answer is 10 red and 6 blue.", None),
        ("2", "They won 3-1.", None),
        ("12.5", r"\boxed{12.5\%}", True),
        ("0.125", "It is 12.5%.", True),
        ("1, 2", r"The roots are \boxed{2} and \boxed{1}.", True),
        ("1, 2", r"\boxed{1}", False),
        ("x^2 + 2x + 1", r"\boxed{(x + 1)^2}", True),
        (r"2\sqrt{3}", r"The side is $\sqrt{12}$.", True),
        ("5", r"So \(x = 5\).", True),
        ("3/4", "It is three quarters.", True),
    ],
)
def test_the_result_is_found_among_other_numbers(answer, response, right):
    check(response, answer, right, "math")


CELLS = ("B cells", "T cells", "A kind of platelet", "E. coli", "neurons")


@pytest.mark.parametrize(
    ("response", "grades"),
    [
        ("The answer is B cells.", (True, False)),
        ("The answer is (A) B cells.", (True, False)),
        ("The answer is B.", (False, True)),
        ("The answer is A kind of platelet.", (False, False)),
        ("The answer is B lymphocytes.", (None, None)),
        ("E. coli", (False, False)),
        ("The answer is (B) B cells.", (None, None)),
        ("The answer is (A) or (B).", (None, None)),
        ("The answer is A or B.", (None, None)),
        ("The answer is either A or B.", (None, None)),
        ("The answer is (A), or possibly (C).", (None, False)),
        ("The answer is (A) and (B).", (None, None)),
        ("The answer is B cells or T cells.", (None, None)),
        (r"\boxed{A} or \boxed{B}", (None, None)),
        ("(A) or (B)", (None, None)),
        ("(A) is correct. (B) is correct too.", (None, None)),
        ("The answer is (A), and (B) is wrong.", (True, False)),
        ("The answer is (A), not (B).", (True, False)),
        ("(A) is incorrect. (B) is what we want.", (False, True)),
        ("(A) B cells is wrong, so (B).", (False, True)),
        ("The answer is (A). No, (B).", (False, True)),
        ("(A) is a distractor.", (False, None)),
        ("(A) is made in the marrow.", (None, False)),
        ("The answer is not (A).", (False, None)),
        ("It isn't B cells.", (False, None)),
        ("Not B cells but T cells.", (False, True)),
        ("(A) is tempting, but (B) is correct.", (False, True)),
        ("The answer is (A). Wait, no, it's B.", (False, True)),
        ("The answer is (A). But (A) is wrong.", (None, None)),
        ("(B) T cells. If the answer is (A), antibodies would matter.", (None, None)),
        ("<response>B</response>", (False, True)),
        ("<think>The answer is (A).</think><response>(B)</response>", (False, True)),
        ("<think>The answer is (A).", (None, None)),
    ],
)
def test_options_that_are_hedged_rejected_or_begin_with_a_letter(response, grades):
    for grader in ("auto", "choice"):
        for answers in ("AB", CELLS[:2]):
            got = tuple(grade(response, key, options=CELLS, grader=grader) for key in answers)
            assert got == grades


@pytest.mark.parametrize(
    ("question", "response", "wrong"),
    [
        ("Which is larger, Jupiter or Saturn?", "Jupiter is larger than Saturn.", False),
        ("Which is larger, Jupiter or Saturn?", "The larger is Jupiter.", False),
        ("Which is larger, Jupiter or Saturn?", "Saturn is larger than Jupiter.", None),
        ("Which is larger, Jupiter or Saturn?", "Which is larger, Jupiter or Saturn? Saturn", None),
        ("Which is larger, Jupiter or Saturn?", "Of Jupiter and Saturn, Saturn is.", None),
        ("Which planet has no crust, and is not Saturn?", "Jupiter does not have one.", False),
    ],
)
def test_repeating_the_question_is_not_answering_it(question, response, wrong):
    assert Question("q", question, "short", "Jupiter").is_wrong(response) is wrong


def test_an_option_may_open_with_a_bracket():
    options = ["(i) and (ii)", "(ii) only", *"1234567"]
    assert grade("The answer is (i) and (ii).", "A", options=options) is True


def test_two_names_for_the_answer_are_not_a_hedge():
    assert grade("Mumbai, or Bombay.", "Mumbai", aliases=["Bombay"]) is True


def test_a_file_of_ranges_or_dates_is_not_taken_for_maths():
    assert not any(map(looks_like_maths, ["1914-1918", "3-1", "1969-07-20", "4/7/1776"]))
    assert all(map(looks_like_maths, ["-4", "1/2", "1,200", "1.6e-19", "2^{10}-4"]))


@pytest.mark.large
@pytest.mark.parametrize("unit", REPEATABLE)
def test_a_long_repetition_is_graded_as_a_shorter_one_or_not_at_all(unit):
    keys = {"12": None, "Paris": None, "No": None, "A": ["Paris", "Lyon"]}
    long, shorter = (
        [grade(f"So {unit * count} it", key, options=options) for key, options in keys.items()]
        for count in (30_000, 3_000)
    )
    assert all(got in (None, usual) for got, usual in zip(long, shorter, strict=True))


def test_white_space_does_not_hide_the_answer():
    assert grade("The answer is" + " " * 30_000 + "(B)", "B", options=["x", "y"]) is True


@pytest.mark.launches
def test_an_endless_sum_is_given_up_quietly_on_any_thread(monkeypatch, capfd, caplog):
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(maths, "SECONDS", 0.5)
        response = "\x1b]0;title\x07\u202e \\boxed{9^{9^{9^{9}}} \x1b[2J}"
        assert pool.submit(grade, response, "12").result(timeout=60) is None
    assert "gave up" in caplog.text
    assert caplog.text.isascii() and "\x1b" not in caplog.text
    assert capfd.readouterr() == ("", "")
    assert grade(r"\boxed{\frac{24}{2}}", "12") is True


def test_threads_get_their_own_grades():
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda n: grade(rf"\boxed{{\frac{{{n}}}{{2}}}}", "3"), range(12)))
    assert got == [n == 6 for n in range(12)]


def test_the_callers_alarm_survives():
    before = signal.alarm(1000)
    try:
        grade(r"\boxed{\frac{1}{2}}", "0.5")
    finally:
        assert signal.alarm(before) > 0


def test_only_maths_needs_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert grade("Paris", "Paris") is True
    with pytest.raises(RuntimeError, match=r"math_verify.*ulens_fast\[eval\]"):
        grade("12", "12")


@pytest.mark.launches
def test_importing_the_graders_does_not_import_math_verify():
    code = "import sys, ulens_fast.evaluation.grading; sys.exit('math_verify' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"response": None}, TypeError, "response must be"),
        ({"answer": ["a"]}, TypeError, "answer must be"),
        ({"answer": " "}, ValueError, "answer is empty"),
        ({"answer": float("nan")}, ValueError, "NaN"),
        ({"aliases": "Paris"}, TypeError, "aliases must be a list"),
        ({"options": "AB"}, TypeError, "options must be a list"),
        ({"options": ["x", None]}, TypeError, r"options\[1\]"),
        ({"options": ["x"]}, ValueError, "2 to 26"),
        ({"options": ["x", "y"], "answer": "C"}, ValueError, "letter from A to B"),
        ({"options": ["x", "y"], "answer": 1}, ValueError, "position"),
        ({"options": ["x", "y"], "aliases": ["z"]}, ValueError, "aliases cannot"),
        ({"options": ["x", "y"], "grader": "math"}, ValueError, "takes no options"),
        ({"grader": "choice"}, ValueError, "needs options"),
        ({"grader": "maths"}, ValueError, "grader must be"),
    ],
)
def test_bad_arguments_are_named(arguments, error, cause):
    with pytest.raises(error, match=cause):
        grade(**{"response": "A", "answer": "A", **arguments})


def test_the_example_in_the_docstring():
    assert doctest.testmod(grading) == (0, 3)


CITIES = {"options": ["Paris", "Lyon", "Nice", "Lille"]}


@pytest.mark.parametrize(
    ("response", "answer", "options", "right"),
    [
        (r"\boxed{-ab}", "ab", {"grader": "math"}, False),
        (r"\boxed{ba}", "ab", {"grader": "math"}, True),
        (r"\boxed{-\pi}", "pi", {"grader": "math"}, False),
        (r"\boxed{\pi}", "pi", {"grader": "math"}, True),
        (r"\boxed{\frac{3}{4}}", "3:4", {}, None),
        (r"\boxed{(0,1]}", "[0,1]", {}, False),
        (r"\boxed{[0, 1]}", "[0,1]", {}, True),
        (r"\boxed{x>3}", "x<3", {}, False),
        (r"So \boxed{n-1}", "n", {}, False),
        ("O(n^2)", "O(n)", {}, False),
        ("It takes O(n) steps.", "O(n)", {}, True),
        ("**Answer: Venus**\n\nMercury is closer, but Venus is hotter.", "Mercury", {}, None),
        ("The answer is Lyon. Paris is the capital, though.", "Paris", {}, None),
        ("The answer is Mr. Darcy. He is proud.", "Darcy", {}, True),
        ("It turns counter-clockwise.", "clockwise", {}, False),
        ("F sharp", "F", {}, None),
        ("West Virginia", "Virginia", {}, None),
        ("It is no longer Rio.", "Rio", {}, False),
        ("Paris is in the north, so it must be C.", "A", CITIES, False),
        ("Paris is too far north.\n\nB", "B", CITIES, True),
        ("Paris is big. The answer to this question is B.", "B", CITIES, True),
        ("Therefore, B.", "B", CITIES, True),
        ("The answer is 5 x 2 = 10.", "A", {"options": ["5", "10"]}, None),
        ("A week has 7 days, and each day is 24 hours.", "7", {}, None),
        ("12 eggs remain.\n\nCheck: 12 + 8 = 20.", "12", {}, True),
    ],
)
def test_signs_remarks_and_checks_are_not_taken_for_the_answer(response, answer, options, right):
    assert grade(response, answer, **options) is right


WORKED = "She has 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nThey bring 9 * 2 = $<<9*2=18>>18.\n#### 18"


@pytest.mark.parametrize(
    ("key", "right", "wrong"),
    [
        (WORKED, "18", "9"),
        (WORKED.replace("\n", " ") + "\n", "18.0", "16"),
        (WORKED.replace("\n", "\r\n") + "\r\nThe answer is: 18", "18", "9"),
        ("Twice 600 is 1,200.\n#### 1,200", "1200", "600"),
        ("It falls by 3.\n####-3", "-3", "3"),
        (r"Half of $1$ is $\boxed{\frac{1}{2}}$, as 2 halves show.", "0.5", "2"),
        (r"First $\boxed{3}$ is found. Twice that is $\boxed{6}$.", "6", "3"),
        (r"The roots are $\boxed{1}$ and $\boxed{2}$.", "2, 1", "2"),
        ("#### 1. Add\nThe sum is \\boxed{4}.\n#### Remark\nIt is even.", "4", "1"),
    ],
)
def test_a_key_that_is_a_worked_solution_stands_for_its_result(key, right, wrong):
    assert looks_like_maths(key)
    check(rf"So \boxed{{{right}}}", key, True, "math")
    check(rf"So \boxed{{{wrong}}}", key, False, "math")
    assert grade(key, key) is True


def test_a_file_of_worked_solutions_is_graded_as_maths(tmp_path):
    rows = [{"question": "How much?", "answer": WORKED}, {"question": "And?", "answer": "#### 7"}]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    questions = {q.id: q for q in read_questions(str(tmp_path / "test.jsonl"))}
    assert [question.grader for question in questions.values()] == ["math", "math"]
    assert [questions[name].is_wrong("She makes $18.") for name in "12"] == [False, True]
    assert not looks_like_maths("It lies on the Seine.\n#### Paris")
    assert grade("Paris.", "It lies on the Seine.\n#### Paris") is True


STATEMENTS = ["#### {}", r"So \boxed{{{}}}.", "The answer is {}.", "Answer: {}"]
LABELS = ["Question:", "Q:", "**Question 2:**", "### Problem\n", "[Question]", "User:", "Q2."]


def test_a_made_up_next_question_never_decides():
    draw = random.Random(0)
    kinds = [("18", "7", {}), ("Paris", "Lyon", {}), ("A", "B", CITIES)]
    for _ in range(300):
        own, other, options = draw.choice(kinds)
        form = draw.choice(STATEMENTS if own == "18" else STATEMENTS[1:])
        label, gap = draw.choice([*LABELS, ""]), draw.choice(["\n", "\n\n"])
        response = f"{form.format(own)}{gap}{label} And what comes next?\n{form.format(other)}"
        grades = [grade(response, key, **options) for key in (own, other)]
        assert grades == ([True, False] if label else [None, None]), response


@pytest.mark.parametrize(
    ("response", "own", "other", "options"),
    [
        ("#### 18\nFind the sum of 3 and 4.\n#### 7", "18", "7", {}),
        ("#### 18\nFind the sum of 3 and 4. The answer is 7.", "18", "7", {}),
        ("#### 18. Add 3 and 4. #### 7", "18", "7", {}),
        ("It was 1965. In 1966 he died.", "1965", "1966", {}),
        ("#### 18 Question: What is 3 + 4? #### 7", "18", "7", {}),
        ("She makes $18.\n\nQ: What is 3 + 4?\nA: It is 7.", "18", "7", {}),
        ("18\n\nWhat is 3 + 4?\nThe answer is 7.", "18", "7", {}),
        ("Paris\nQ: And the second city?\nA: Lyon", "Paris", "Lyon", {}),
        ("Paris<|im_start|>user\nAnd the second? Answer: Lyon", "Paris", "Lyon", {}),
        ("A\n\nWhich is the second city?\nAnswer: B", "A", "B", CITIES),
    ],
)
def test_a_less_plain_run_on_is_never_taken_for_the_answer(response, own, other, options):
    assert grade(response, own, **options) is not False
    assert grade(response, other, **options) is not True


@pytest.mark.parametrize(
    "response",
    [
        "Question: How much does she make?\nShe makes 9 * 2 = 18.",
        "Let us see.\n**Problem:** How much does she make?\nIt is \\boxed{18}.",
        "#### 1. Eggs\nThere are 9.\n#### 2. Money\nIt is \\boxed{18}.",
        "How many are left? 9.\nWhat do they bring? 18.\n#### 18",
        "The answer is 18. Is that right? Yes: 9 * 2 = \\boxed{18}.",
        "The answer is 18. Shall I go on?",
    ],
)
def test_headings_and_a_responses_own_questions_are_no_run_on(response):
    assert Question("q", "How much does she make?", "math", "18").is_wrong(response) is False


@pytest.mark.parametrize(
    ("response", "right"),
    [
        ("The capital is Sydney. It lies north of Canberra.", None),
        ("The capital is Rio. Canberra is far from it.", None),
        ("**Sydney.** A smaller city is Canberra.", None),
        ("Sydney\nCanberra is smaller.", None),
        ("The capital is Sydney; Canberra is smaller.", None),
        ("The capital is Sydney, which replaced Canberra.", None),
        ("It is Sydney, north of Canberra.", None),
        ("The capital is Canberra. It lies south of Sydney.", True),
        ("The capital, which was chosen in 1908, is Canberra.", True),
        ("Sure! The capital is Canberra.", True),
        ("Hello! That's an easy one. The capital is Canberra.", True),
        ("Sydney, about 280 km from Canberra.", None),
        ("The lake is in the north of Canberra.", True),
        ("The capital is:\nCanberra", True),
        ("What is the capital? It is Canberra.", True),
        ("Sydney is larger. The answer is Canberra.", True),
        ("Parliament left Melbourne in 1927. So the capital is Canberra.", True),
        ("Mr. W. B. Griffin planned Canberra.", True),
    ],
)
def test_an_answer_that_is_named_in_passing_does_not_pass(response, right):
    assert grade(response, "Canberra") is right


@pytest.mark.parametrize(
    ("answer", "response"),
    [
        ("5 m", "5 km"),
        ("5 m", r"\boxed{5 \text{ km}}"),
        ("5 m", r"It is \boxed{5.0} cm."),
        ("5 m", "It is 5 m^2."),
        ("5 m", "It is five miles."),
        (r"5\,\mathrm{kg}", r"\boxed{5\,\mathrm{g}}"),
        (r"\frac{1}{2} \text{ m}", r"\boxed{0.5 \text{ km}}"),
        ("5 hours", "It takes 5 minutes."),
        ("5 mW", "5 MW"),
        ("5 m/s", "5 km/h"),
        ("5 meters", "5 meters per second"),
        ("5 square meters", r"\boxed{5 \text{ square km}}"),
        ("20 \u00b0C", "It is 20 \u00b0F."),
        ("$5", "It costs \u20ac5."),
        ("$5", "It costs 5 cents."),
    ],
)
def test_the_right_number_in_another_unit_does_not_pass(answer, response):
    for grader in ("auto", "math", "short"):
        assert grade(response, answer, grader=grader) is not True, grader
        assert grade(f"It is {answer}." if "\\" not in answer else answer, answer) is True


@pytest.mark.parametrize(
    ("answer", "response"),
    [
        (r"5 \text{ m}", r"\boxed{5}"),
        (r"5 \text{ m}", r"\boxed{5 \text{ meters}}"),
        (r"30^\circ", r"It is \boxed{30} degrees."),
        ("5 hours", "It takes 5 hours in all."),
        ("5", "It is 5 km."),
        (r"5 \text{ km/h}", r"\boxed{5} kilometers per hour"),
        ("2n", r"With 2 rows, it is \boxed{2n}."),
    ],
)
def test_the_same_unit_or_none_passes(answer, response):
    assert grade(response, answer, grader="math") is True
