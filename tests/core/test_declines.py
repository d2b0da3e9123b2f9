"""Which texts only say that there is no answer."""

import pytest

from tests.support.made_up import REPEATABLE
from ulens_fast.core.grounding import gives_no_value, only_declines, says_there_is_no_answer

DECLINES = [
    *("N/A", "unknown", "Not specified."),
    "The text does not say.",
    "The passage doesn't mention who built it.",
    "The provided documents do not explicitly state the price.",
    "The information about the R20 is not available in the provided document.",
    "There is no information about parking.",
    "I don\u2019t know.",
    "I'm sorry, but the text does not say.",
    "Based on the provided context, the price is not specified.",
    "The text does not say who designed and built it.",
    "The text does not give a year. It focuses on the span, the tolls and the ferry.",
    'The text does not name him. It only talks of "a baker." Thus, we cannot answer.',
    "That cannot be determined from the notes.",
    "The opening time is not mentioned.",
    "<response>The context does not provide a date.</response>",
]
CLAIMS = [
    *("No", "No.", "0", "false", "Na", "\u20ac", "Unknown Pleasures", "None of the guests left."),
    "Towels are not provided.",
    "Breakfast is not included in the price.",
    "No information is shared with third parties.",
    "The file does not contain a virus.",
    "The police have no information about the thief.",
    "Smoking is not allowed.",
    "The scanner cannot determine depth.",
    "There is no information desk at the station.",
]
HEDGED = [
    "The text does not say, but it was probably 1932.",
    "The passage does not mention the year. It opened in 1932.",
    "It opened in 1777, and its length is not stated.",
    "It opened in 1777 and its length is not stated.",
    "The text does not say, so it was Napoleon in 1850.",
    "The context does not mention a fee: it is free",
    "The text does not say. Generally, soup keeps for four days.",
    "The text does not say. It does not open on Sundays.",
    "The text does not say. It mentions tolls, so it was probably 1932.",
    "The text does not say. It mentions that the shop closes at six.",
    "The text does not say. It describes Tom Cruise as the buyer.",
    "The text does not say. It discusses the opening in 1932.",
    "The text does not mention the year, which was 1932.",
    "The text does not mention a fee because entry is free.",
    "The text does not say, and the shop closes at six.",
    "The text does not name the buyer (Tom Cruise).",
    "Name: Bob\nColour: not mentioned",
    '{"buyer": "Tom Cruise", "colour": "not specified"}',
]


@pytest.mark.parametrize("text", DECLINES)
def test_a_decline(text):
    assert only_declines(text)
    assert gives_no_value(text)


@pytest.mark.parametrize("text", ["null", "None", "...", "", "[]", "TBD"])
def test_what_stands_for_null_in_a_value_is_no_decline_in_an_answer(text):
    assert gives_no_value(text)
    assert not only_declines(text)


@pytest.mark.parametrize("text", CLAIMS)
def test_a_negative_claim_is_a_claim(text):
    assert not says_there_is_no_answer(text)


@pytest.mark.parametrize("text", HEDGED)
def test_a_decline_beside_a_guess_is_judged_as_a_claim(text):
    assert says_there_is_no_answer(text)
    assert not only_declines(text)


@pytest.mark.parametrize("piece", [*REPEATABLE, "text ", "not "])
def test_no_repetition_is_taken_for_a_decline(piece):
    assert not gives_no_value(piece * 5000 + "x")
