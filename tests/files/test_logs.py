"""A log in any tool's form gives the rows that a plain one would."""

import csv
import json

import pytest

from tests.support.made_up import write
from ulens_fast.files.logs import read_log
from ulens_fast.models.conversations import answer_in, conversation_in
from ulens_fast.models.transcripts import LOG_COLUMNS

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = {"role": "user", "content": "Why?"}
SAID = {"role": "assistant", "content": "So."}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"k": 1}'}}
REQUEST = {"model": "m", "messages": [SYSTEM, ASKED], "temperature": 0}


def reply(*messages, **more):
    choices = [{"message": message, "finish_reason": "stop", **more} for message in messages]
    return {"object": "chat.completion", "choices": choices}


def batch_input(name):
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": REQUEST}


def batch_output(name, status=200):
    response = {"status_code": status, "body": reply(SAID) if status == 200 else {"error": {}}}
    return {"id": "batch_req_1", "custom_id": name, "response": response, "error": None}


def turns(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


@pytest.fixture
def read(tmp_path):
    def rows(*records, suffix=".jsonl", requests=None):
        path = tmp_path / f"log{suffix}"
        if suffix == ".csv":
            with path.open("w", newline="", encoding="utf-8-sig") as file:
                cells = [
                    [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
                    for row in records
                ]
                csv.writer(file).writerows([records[0], *cells])
        else:
            write(path, records)
        if requests:
            write(tmp_path / "requests.jsonl", requests)
        return read_log(path, LOG_COLUMNS, requests and tmp_path / "requests.jsonl")

    return rows


def chat_of(row):
    conversation = conversation_in(row)
    return [*conversation.messages, answer_in(row, conversation).message]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "question": "Why?", "response": "So."},
        {"request": REQUEST, "response": reply(SAID)},
        {"Request": REQUEST, "Response": reply(SAID, ulens={"score": 1})},
        {"request": {"body": REQUEST}, "response": {"status_code": 200, "body": reply(SAID)}},
        {"request": REQUEST, "response": "So."},
        {"conversations": turns(("system", "Be brief."), ("human", "Why?"), ("gpt", "So."))},
        {"system": "Be brief.", "conversations": turns(("human", "Why?"), ("gpt", "So."))},
        {"system": "Be brief.", "instruction": "Why?", "input": "", "output": "So."},
    ],
)
def test_every_form_holds_the_same_chat_and_keeps_the_users_columns(read, record, suffix):
    [row] = read({**record, "team": "red"}, suffix=suffix)
    assert chat_of(row) == [SYSTEM, ASKED, SAID]
    assert row.fields["team"] == "red"


def test_alpacas_input_follows_its_instruction(read):
    [row] = read({"instruction": "Add.", "input": "1, 2", "output": "3"})
    assert [turn["content"] for turn in chat_of(row)] == ["Add.\n\n1, 2", "3"]


def test_an_answer_in_json_is_not_taken_for_a_servers_reply(read):
    answer = json.dumps(reply(SAID))
    for suffix in (".csv", ".jsonl"):
        [row] = read({"prompt": "Write a reply.", "response": answer}, suffix=suffix)
        assert chat_of(row)[-1]["content"] == answer


def test_each_choice_is_an_answer_with_its_own_ending_and_object(read):
    response = reply(SAID, {"role": "assistant", "content": None, "tool_calls": [CALL]})
    response["choices"][0] |= {"finish_reason": "length", "ulens": {"score": 2}}
    first, second = read({"request": REQUEST, "response": response})
    assert (first.fields["finish_reason"], first.fields["ulens"]) == ("length", {"score": 2})
    assert chat_of(second)[-1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"k": 1}}
    assert [first.fields["seed"], second.fields["seed"]] == [0, 1]


def test_the_prompts_of_completions_are_raw(read):
    response = {"choices": [{"text": text} for text in "abcd"]}
    rows = read({"request": {"prompt": ["A", "B"], "n": 2}, "response": response})
    assert [row.fields["prompt"] + row.fields["response"] for row in rows] == [
        "Aa",
        "Ab",
        "Bc",
        "Bd",
    ]
    assert all(row.is_raw for row in rows)


def test_a_batch_is_joined_by_its_ids_and_what_is_missing_is_said(read, capsys):
    requests = [batch_input(name) for name in "abcd"]
    outputs = [batch_output("c"), batch_output("b", status=500), batch_output("a")]
    for rows in (read(*outputs, requests=requests), read(*requests, *outputs)):
        assert [row.fields["id"] for row in rows] == ["c", "a"]
        assert [chat_of(row) for row in rows] == [[SYSTEM, ASKED, SAID]] * 2
    said = capsys.readouterr().err
    assert said.count("1 of the batch's requests have no response") == 2
    assert said.count("1 of the requests failed") == 2


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([batch_input("a"), batch_output("b")], "line 2: no request has the custom_id 'b'"),
        ([batch_input("a"), batch_input("a"), batch_output("a")], 'a "custom_id" of its own'),
        ([batch_input("a"), batch_output("a", status=429)], "Every request .* failed"),
        ([{"request": {"input": "Why?"}, "response": {"output": []}}], 'has no "choices"'),
        ([{"request": {"prompt": ["A", "B"]}, "response": reply(SAID)}], "2 prompts cannot have 1"),
    ],
)
def test_what_cannot_be_read_is_named(read, records, message):
    with pytest.raises(ValueError, match=message):
        read(*records)
