"""Question files as people save them, the named benchmarks, and grading."""

import json
import re

import datasets
import pytest

from ulens_fast.evaluation.questions import Question, read_questions

COLOURS = Question("q1", "Red; or, blue?", "choice", "B", ("dark red", "blue, I say", "red"))
CITY = Question("q2", "Où?\nWhere?", "short", "Paris", aliases=("Lutetia", "City of Light"))
SAVED = {
    "clean.jsonl": '{"id": "q1", "question": "Red; or, blue?", "answer": "B", '
    '"options": ["dark red", "blue, I say", "red"]}\n'
    '{"id": "q2", "question": "Où?\\nWhere?", "answer": "Paris", '
    '"aliases": ["Lutetia", "City of Light"]}',
    "export.JSONL": '\ufeff\r\n{"ID": "q2", "Question ": "Où?\\nWhere?", "Answer": "Paris", '
    '"aliases": ["Lutetia", "City of Light"], "options": []}\r\n\r\n{"id": "q1", "answer": "(b)", '
    '"question": "Red; or, blue?", "choices": ["dark red", "blue, I say", "red"]}\r\n',
    "pandas.csv": ",id,question,answer,options,aliases\n"
    "0,q1,\"Red; or, blue?\",B,\"['dark red', 'blue, I say', 'red']\",\n"
    '1,q2,"Où?\nWhere?",Paris,,"[""Lutetia"", ""City of Light""]"\n',
    "excel.csv": "\ufeff;;;\r\nID; Question;ANSWER ;Options;Aliases;\r\n\r\n"
    'q1;"Red; or, blue?";"Blue, I say";dark red | blue, I say | red|\r\n;;;;\r\n'
    'q2;"Où?\r\nWhere?";Paris;;Lutetia|City of Light;\r\n',
    "columns.tsv": "id\tquestion\tA\tB\tC\tD\tanswer\taliases\n"
    "q1\tRed; or, blue?\tdark red\tblue, I say\tred\t\tb\t\n"
    'q2\t"Où?\nWhere?"\t\t\t\t\tParis\tLutetia|City of Light\n',
}


@pytest.fixture
def read(tmp_path):
    def questions(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_questions(str(tmp_path / name), **options)

    return questions


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_questions(read, name):
    assert read(name, SAVED[name]) == [CITY, COLOURS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,question,solution\n\n1,Why?,So", 'line 3: "answer" is missing; rename'),
        ("a.csv", "question,Correct Answer\nWhy?,So", "rename 'correct_answer'"),
        ("a.csv", "question,answer\nWhy?,So\nHow?,", 'line 3: "answer" is empty'),
        ("a.csv", 'id,question,answer\n1,"a\nb",c\n2,,d', 'line 4: "question" is empty'),
        ("a.csv", "id,question,answer\n1,a,b\n1,c,d", "line 3: the id '1' is also on line 2"),
        ("a.csv", "id,question,answer\n1,a,b\n,c,d", 'line 3: "id" is empty'),
        ("a.csv", "question,answer\nRed, or blue?,red", "line 2 has 3 cells under 2 columns"),
        ("a.csv", 'question,answer\n"Why?,b\nHow?,c', "line 2 is not valid CSV"),
        ("a.csv", "question,Answer,answer\na,b,c", "'answer' appears twice"),
        ("a.csv", "question,answer\n", "holds no rows"),
        ("a.csv", "question,answer\nOù?,b".encode("cp1252"), "save it as UTF-8"),
        (
            "a.csv",
            "question,answer,options\na,C,x|y",
            "line 2: the answer must be a letter from A to B",
        ),
        ("a.csv", "question,answer,options\na,1,x|y", "counted from 0 or from 1"),
        ("a.csv", "question,answer,options\na,A,x|y\nb,A,", 'line 3: "options" is empty'),
        ("a.csv", "question,answer,options\na,A,x", "2 to 26 options, not 1"),
        ("a.csv", "question,answer,aliases\na,b,['x' 'y']", "starts like a list"),
        ("a.jsonl", '{"question": "a", "answer": "b"}\n\n{"question"', "line 3 is not valid JSON"),
        ("a.jsonl", '{"question": ["a"], "answer": "b"}', 'line 1: "question" must hold text'),
        ("a.jsonl", '{"id": 1, "question": "a", "answer": "b"}\n' * 2, "line 2: the id '1'"),
        ("a.csv", "question,answer,aliases\nIn 1990, who?,Germany,", "line 2 has 4 cells"),
        ("a.csv", "question,A,B,C,answer\nq,x,,z,C", 'line 2: "b" is empty'),
        ("a.csv", "question,first,second,answer\nq,x,y,B", 'line 2: "options" is missing'),
        ("a.csv", "question,Option A,Option B,answer\nq,x,y,C", "a letter from A to B"),
        ("a.csv", "question;answer\nq;1,125", "decimals or thousands"),
        ("a.jsonl", SAVED["clean.jsonl"] + '\n{"id": 3, "question": "a", "answer": "B"}', "line 3"),
        (
            "a.jsonl",
            '{"question": "a", "answer": NaN}\n{"question": "b", "answer": 1}',
            '"answer" is empty',
        ),
        ("a.csv", "sep=;\nquestion;answer\na;b", "other line above the header"),
        ("a.csv", "Quiz\nquestion,answer\na,b", "It begins 'Quiz"),
        ("a.csv", "question,answer\na,1\nTOTAL,1", "line 3: a 'TOTAL' row"),
        ("a.json", '[{"question": "a", "answer": "b"}, {"question": "c"}]', "item 2"),
        ("a.xlsx", "PK", "must be JSON Lines"),
    ],
)
def test_a_bad_row_is_named_with_its_line(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_the_grader_follows_the_answers_unless_it_is_given(read):
    maths = "question,answer\na,18\nb,\\frac{1}{2}\nc,n\nd,1.2E+03\ne,x"
    assert {q.grader for q in read("a.csv", maths)} == {"math"}
    assert {q.grader for q in read("a.csv", maths, grader="short")} == {"short"}
    assert {q.grader for q in read("a.csv", "question,answer\na,1066\nb,Hastings")} == {"short"}


def test_a_limit_takes_the_same_sample_in_any_order_of_rows(read):
    rows = [json.dumps({"id": n, "question": "q", "answer": "a"}) for n in range(50)]
    sample = read("a.jsonl", "\n".join(rows), limit=10)
    assert sample == read("a.jsonl", "\n".join(reversed(rows)), limit=20)[:10]
    assert max(int(question.id) for question in sample) > 25


# In each set's published layout. The loaders do not read "answer_index", SuperGPQA's "answer" or
# "normalized_aliases", so those say independently what is right.
PLANETS = {"question": "Which is red?", "options": ["Venus", "Earth", "Mars"]}
TRIVIA = {
    "question": "Which is red?",
    "answer": {"value": "Mars", "aliases": ["Sol IV"], "normalized_aliases": ["mars", "sol iv"]},
}
HUB = {
    ("TIGER-Lab/MMLU-Pro", "test"): [
        PLANETS | {"question_id": 7, "answer": "C", "answer_index": 2}
    ],
    ("m-a-p/SuperGPQA", "train"): [
        PLANETS | {"uuid": level, "difficulty": level, "answer": "Mars", "answer_letter": "C"}
        for level in ("easy", "middle", "hard")
    ],
    ("mandarjoshi/trivia_qa", "validation"): [TRIVIA | {"question_id": "t"}] * 2,
    ("json", "train"): [
        {"problem": "What is 2 to the 10?", "answer": "2^{10}", "difficulty": level}
        for level in (4.0, 4.25, 9.5)
    ],
}


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("MMLU-Pro", 1),
        ("supergpqa", 3),
        ("supergpqa-hard", 1),
        ("triviaqa", 1),
        ("omni-math", 3),
        ("omni-math-hard", 2),
    ],
)
def test_named_sets_are_pinned_and_grade_as_their_other_columns_say(monkeypatch, name, count):
    def load(path, *_, split, revision="", data_files=""):
        assert re.search("[0-9a-f]{40}", revision + data_files)
        loaded.extend(HUB[path, split])
        return datasets.Dataset.from_list(loaded)

    loaded = []
    monkeypatch.setattr(datasets, "load_dataset", load)
    questions, row = read_questions(name), loaded[0]
    if "answer_index" in row:
        right = [row["options"][row["answer_index"]]]
    elif "problem" in row:
        right = [f"\\boxed{{{2**10}}}"]
    else:
        right = [row["answer"]] if "uuid" in row else row["answer"]["normalized_aliases"]
    assert len(questions) == count
    for question in questions:
        assert [question.is_wrong(response) for response in right] == [False] * len(right)
        assert question.is_wrong("\\boxed{1000}" if "problem" in row else "Venus")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Question\nWhy?\n"),
        ("a.csv", "question;answer\nWhy?;\n"),
        ("a.jsonl", '{"prompt": "Why?", "topic": "x"}'),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "Why?"}]}'),
    ],
)
def test_questions_need_no_answers(read, name, content):
    assert read(name, content) == [Question("1", "Why?", "none", None)]
    with pytest.raises(ValueError, match="nothing for --grader short"):
        read(name, content, grader="short")
