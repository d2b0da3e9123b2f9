"""One row gives one conversation, to `score`, `fit --reference` and `eval` alike."""

import csv
import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ulens_fast.evaluation.questions import chat_for, digest_of, read_questions
from ulens_fast.files.tables import Row, read_rows
from ulens_fast.files.text import Place
from ulens_fast.models.conversations import answer_in, conversation_in, unused_columns
from ulens_fast.models.transcripts import finish_reason_in, stop_string_in


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def row_of(**fields):
    return Row(Place("log", 1), fields)


S, U, A, Q = said("system", "S"), said("user", "U"), said("assistant", "A"), said("user", "Q")
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"k": "é"}}}
CALLED = said("assistant", "", tool_calls=[CALL])
RESULT = said("tool", "T", tool_call_id="c")
AS_LOGGED = {**CALL, "function": {"name": "f", "arguments": '{"k": "\\u00e9"}'}}
ROWS = [
    ({"prompt": "Q"}, [Q]),
    ({"question": "Q", "system": "S"}, [S, Q]),
    ({"prompt": "Q", "system_prompt": "S", "history": [U, A]}, [S, U, A, Q]),
    ({"prompt": "Q", "history": [["U", "A"]]}, [U, A, Q]),
    ({"prompt": "Q", "chat_history": [["human", "U"], ["ai", "A"]]}, [U, A, Q]),
    ({"prompt": "Q", "history": [U, A, Q]}, [U, A, Q]),
    ({"prompt": "Q", "history": [], "tools": [], "system": ""}, [Q]),
    ({"prompt": "Q", "context": "C", "passage": "D"}, [said("user", "C\n\nD\n\nQ")]),
    ({"messages": [S, Q], "system": "S"}, [S, Q]),
    ({"messages": [S], "prompt": "Q"}, [S, Q]),
    ({"messages": [Q], "history": [U, A], "system": "S"}, [S, U, A, Q]),
    ({"messages": [U, A], "question": "Q"}, [U, A, Q]),
    ({"messages": [said("Human", "U"), said("AI", "A"), Q]}, [U, A, Q]),
    ({"messages": [U, {**A, "tool_calls": None, "refusal": None}, Q]}, [U, A, Q]),
    ({"messages": [U, {**A, "tool_calls": []}, Q]}, [U, A, Q]),
    ({"messages": [said("user", [{"type": "text", "value": "Q"}])]}, [Q]),
    ({"messages": [said("user", [{"type": "text", "text": {"value": "Q"}}])]}, [Q]),
    (
        {"messages": [said("user", [{"type": "input_text", "text": "P"}, {"text": "Q"}, "R"])]},
        [said("user", "P\nQ\nR")],
    ),
    (
        {"messages": [Q, said("assistant", None, tool_calls=[AS_LOGGED]), RESULT], "context": "C"},
        [said("user", "C\n\nQ"), CALLED, RESULT],
    ),
    (
        {
            "messages": [
                Q,
                {**CALLED, "tool_calls": [{"id": "c", "name": "f", "args": {"k": "é"}}]},
                RESULT,
            ]
        },
        [Q, CALLED, RESULT],
    ),
]


def saved(folder, suffix, fields):
    path = folder / f"rows{suffix}"
    with path.open("w", newline="", encoding="utf-8") as file:
        if suffix == ".csv":
            cells = [v if isinstance(v, str) else json.dumps(v) for v in fields.values()]
            csv.writer(file).writerows([fields, cells])
        else:
            json.dump(fields, file)
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(("fields", "messages"), ROWS)
def test_a_row_is_the_same_chat_as_a_question_and_as_a_log(tmp_path, suffix, fields, messages):
    for row in (fields, {**fields, "response": "R"}):
        path = saved(tmp_path, suffix, row)
        unused = []
        [question] = read_questions(str(path), on_unused=unused.extend)
        assert chat_for(question, "", None) == messages
        assert unused == [*row.keys() - fields.keys()]
    [row] = read_rows(path, ["response"])
    conversation = conversation_in(row)
    assert conversation.messages == messages
    answer = answer_in(row, conversation)
    assert answer.message == said("assistant", "R")
    assert unused_columns([(row, conversation.columns | answer.columns)]) == []


TEXTS = st.text(min_size=1).filter(str.strip)


@given(st.lists(st.tuples(TEXTS, TEXTS), max_size=3), TEXTS, TEXTS, TEXTS)
def test_columns_and_messages_say_the_same_to_the_character(pairs, system, prompt, response):
    assume([(u.strip(), a.strip()) for u, a in pairs[-1:]] != [(prompt.strip(), response.strip())])
    history = [m for u, a in pairs for m in (said("user", u), said("assistant", a))]
    messages = [said("system", system), *history, said("user", prompt)]
    for row in (
        row_of(system=system, history=history, prompt=prompt, response=response),
        row_of(messages=messages, response=response),
        row_of(messages=[*messages, said("assistant", response)]),
        row_of(messages=[*messages, said("assistant", response)], prompt=prompt, response=response),
    ):
        conversation = conversation_in(row)
        assert conversation.messages == messages
        assert answer_in(row, conversation).message == said("assistant", response)


@pytest.mark.parametrize(
    ("fields", "prompt", "left"),
    [
        (
            {"prompt": "Use C. Q", "context": ["C", "D"], "question": "Q"},
            "Use C. Q",
            ["context", "question"],
        ),
        ({"prompt": "C.\nD. Q", "context": "C. D."}, "C.\nD. Q", ["context"]),
        (
            {"prompt": "Use this. Q", "context": [{"page_content": "Use this.", "source": "a"}]},
            "Use this. Q",
            ["context"],
        ),
        ({"prompt": "Q", "history": [["Q", "R"]]}, "Q", []),
        (
            {"prompt": "Q", "context": [9906, 13], "options": {"seed": 1}},
            "Q",
            ["context", "options"],
        ),
        (
            {"prompt": "Q", "thinking": True, "reasoning": {"effort": "low"}},
            "Q",
            ["reasoning", "thinking"],
        ),
        ({"messages": [Q], "question": "A label"}, "Q", ["question"]),
    ],
)
def test_what_a_log_keeps_beside_the_prompt_is_left_and_named(fields, prompt, left):
    row = row_of(**fields, response="R")
    conversation = conversation_in(row)
    answer = answer_in(row, conversation)
    assert (conversation.messages, answer.is_verbatim) == ([said("user", prompt)], True)
    assert unused_columns([(row, conversation.columns | answer.columns)]) == left


def test_a_question_that_got_another_answer_before_stays_in_the_history():
    assert conversation_in(row_of(history=[Q, A], prompt="Q", response="R")).messages == [Q, A, Q]


def test_a_list_of_passages_in_a_logs_cell_is_a_list(tmp_path):
    for cell, shown in (("['C', 'D']", "C\n\nD"), ("[1] C", "[1] C")):
        path = saved(tmp_path, ".csv", {"prompt": "Q", "contexts": cell, "response": "R"})
        assert conversation_in(read_rows(path, ["response"])[0]).context == shown


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "Q", "response": 13}, said("assistant", "13")),
        ({"prompt": "Q", "response": None, "tool_calls": [AS_LOGGED]}, CALLED),
        ({"prompt": "Q", "response": "A", "tool_calls": [CALL]}, {**CALLED, "content": "A"}),
        ({"messages": [Q, A], "tool_calls": [CALL]}, {**CALLED, "content": "A"}),
        ({"messages": [U, A, Q, A], "prompt": "U"}, A),
        ({"messages": [Q, said("assistant", None, refusal="A")]}, A),
    ],
)
def test_an_answer_is_read_whole(fields, message):
    row = row_of(**fields)
    assert answer_in(row, conversation_in(row)).message == message


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "Q", "response": 13.5}, '"response" must be text, not 13.5'),
        ({"prompt": "Q", "response": {"choices": []}}, '"response" must be text'),
        ({"request": {"messages": [Q]}, "response": {"choices": []}}, "'request', 'response'"),
        ({"custom_id": 1, "body": {"messages": [Q]}}, '"question" is missing'),
        ({"instruction": "Q", "input": "", "output": "A"}, "'instruction', 'input'"),
        ({"messages": [{"from": "human", "value": "Q"}]}, 'needs a "role"'),
        ({"messages": [{"role": "user", "parts": ["Q"]}]}, 'needs a "content"'),
        ({"prompt": [Q], "response": "A"}, '"prompt" must hold text'),
        ({"prompt": "Q", "history": "User: U"}, 'Rename it "context"'),
        ({"messages": [S, Q], "system": "Other"}, "also has the system prompt 'S'"),
        ({"messages": [Q, A], "response": "B"}, '"response" gives another'),
        ({"messages": [said("user", [{"type": "text", "txt": "Q"}])]}, "only text"),
        ({"messages": [said("user", [{"type": "tool_result", "content": "T"}])]}, "only text"),
        ({"messages": [said("user", "Q", images=["a.png"])]}, '"images"'),
        ({"prompt": "Q", "tool_calls": [{"name": "f", "arguments": '{"k'}]}, "a JSON object"),
        ({"prompt": "Q", "tools": ["search"]}, "JSON schemas"),
        ({"prompt": "Q", "chat_template_kwargs": {"truncation": True}}, "cannot set 'truncation'"),
        ({"messages": [Q] * 10_001}, "the limit is 10,000"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(fields, message):
    row = row_of(**fields)
    with pytest.raises(ValueError, match=f"^log, line 1: (?!log).*{message}"):
        answer_in(row, conversation_in(row))


@pytest.mark.parametrize(
    ("record", "reason", "stop"),
    [
        ({}, None, None),
        ({"status": 200}, None, None),
        ({"finish_reason": None}, "unknown", None),
        ({"finish_reason": None, "status": "completed"}, "unknown", None),
        ({"stop_reason": None}, "unknown", None),
        ({"stop_reason": "max_tokens"}, "length", None),
        ({"stop_reason": "maxTokens"}, "length", None),
        ({"done_reason": "length", "done": True}, "length", None),
        ({"done": False}, "aborted", None),
        ({"status": "incomplete"}, "length", None),
        ({"status": "failed"}, "aborted", None),
        ({"incomplete_details": {"reason": "max_output_tokens"}}, "length", None),
        ({"finish_reason": "stop", "native_finish_reason": "MAX_TOKENS"}, "length", None),
        ({"finish_reason": {"type": "length", "length": 8}}, "length", None),
        ({"stop_type": "limit"}, "length", None),
        ({"status": "completed", "incomplete_details": None}, "stop", None),
        ({"finish_reason": "stop", "stop_reason": None, "status": "ok"}, "stop", None),
        ({"finish_reason": "stop", "stop_reason": "128009"}, "stop", None),
        ({"finish_reason": "stop", "stop_reason": "None"}, "stop", None),
        ({"finish_reason": "stop", "stop_reason": "\n\n"}, "stop", "\n\n"),
        ({"stop_reason": "stop_sequence", "stop_sequence": "END"}, "stop", "END"),
    ],
)
def test_every_apis_word_for_the_end_is_read(record, reason, stop):
    assert (finish_reason_in(record), stop_string_in(record)) == (reason, stop)


def test_the_digest_of_questions_is_that_of_stored_runs_and_covers_tools(tmp_path):
    def digest(*rows):
        (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return digest_of(read_questions(str(tmp_path / "q.jsonl")))

    rows = [
        {"question": " Q\n", "context": ["C", {"a": 1}], "answer": "z", "aliases": ["y"]},
        {"messages": [S, U, {**A, "name": "bot"}, Q], "answer": "B", "options": ["x", "y"]},
        {"messages": [U, A], "question": "U", "answer": "z"},
        {"messages": [said("user", " U ")], "question": "Q", "prompt": "P", "answer": "z"},
    ]
    by_version_0_7 = "788b9e7d0d9ad29927eae0890384e7adb4c9735832cf9f4c95d7d9bfa47e248e"
    assert digest(*rows) == by_version_0_7
    varied = [{"tools": [CALL]}, {"chat_template_kwargs": {"a": 1}}, {"system": "S"}, {}]
    varied += [{"messages": [Q, CALLED, said("tool", text)]} for text in "TV"]
    assert len({digest({"question": "Q", **more}) for more in varied}) == len(varied)
