"""Whether a response is right."""

import pytest

from ulens_fast.evaluation.questions import Question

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
