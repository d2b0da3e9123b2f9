"""The `ulens-fast` command, on a tiny model in a folder."""

import copy
import csv
import json
import math
import subprocess
import sys

import pytest
import tokenizers
import transformers as tf
import yaml

from tests.support import oracle, tiny
from ulens_fast import Policy, Space, Trace, attach
from ulens_fast.cli import main

CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "hm</think>So."}]


@pytest.fixture
def run(model, tmp_path, capsys):
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    tiny.space().save(tmp_path / "space")

    def command(name, *arguments, fails=False):
        options = ["--model", tmp_path / "model", "--dtype", "float32", "--device", "cpu"]
        options += [] if name == "fit" else ["--space", tmp_path / "space"]
        assert main([name, *map(str, (*options, *arguments))]) == int(fails)
        printed = capsys.readouterr()
        return printed.err if fails else printed.out

    return command


@pytest.fixture
def score(run, tmp_path):
    def command(*records, options=(), template=None, fails=False):
        if template:
            tokenizer = copy.deepcopy(tiny.tokenizer())
            tokenizer.chat_template = template
            tokenizer.save_pretrained(tmp_path / "model")
        lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
        (tmp_path / "answers.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
        printed = run("score", tmp_path / "answers.jsonl", "--trace", *options, fails=fails)
        return printed if fails else [json.loads(line) for line in printed.splitlines()]

    return command


def test_ask(run, model):
    result = json.loads(run("ask", "Why?", "--max-new-tokens", 6, "--json"))
    trace = Trace.from_dict(result["trace"])
    prompt = tiny.ids("user: Why?<eos>\nassistant: ")
    oracle.assert_teacher_forced(trace, model, tiny.space(), prompt)
    assert result["score"] == trace.score
    assert list(result["shares"].values()) == pytest.approx(trace.shares.mean(0))

    assert "north" not in run("ask", "Why?", "--max-new-tokens", 6)
    printed = run("ask", "Why?", "--max-new-tokens", 6, "--full")
    assert f"Score {trace.score:.2f}" in printed
    assert f"north  {result['shares']['north']:4.0%}" in printed
    assert "averaged over the answer" in printed
    assert "cut off" in printed


def test_ask_shows_the_shares_at_the_marker_and_spells_out_escape_codes(run, model, tmp_path):
    script = tiny.ids("\x1b[2J</think>ok<eos>")
    before = tiny.ids(" ") + script
    model.generation_config.sequence_bias = [[before[i : i + 2], 99.0] for i in range(len(script))]
    model.save_pretrained(tmp_path / "model")
    printed = run("ask", "Why?", "--full")
    assert printed.startswith("\\x1b[2J</think>ok\n")
    assert "where the thinking ends" in printed
    assert "cut off" not in printed
    run("ask", "Why?", "--html", tmp_path / "answer.html")
    assert "<title>Why?</title>" in (tmp_path / "answer.html").read_text("utf-8")
    assert json.loads(run("ask", "Why?", "--json"))["answer"] == "ok"


@pytest.mark.parametrize(("limit", "decision"), [(1000, "accept"), (0.001, "defer")])
def test_ask_and_score_give_a_policys_decision(run, score, model, tmp_path, limit, decision):
    model.generation_config.eos_token_id = list(range(tiny.VOCABULARY))
    model.save_pretrained(tmp_path / "model")
    Policy.fit([limit] * 9 + [2 * limit], defer=0.1, signal="score").save(tmp_path / "policy.json")
    policy = ["--policy", tmp_path / "policy.json"]
    assert json.loads(run("ask", "Why?", *policy, "--json"))["decision"] == "defer"
    assert "Held back. The answer is empty." in run("ask", "Why?", *policy)
    assert score({"prompt": "Why?", "response": "So."}, options=policy)[0]["decision"] == decision


def test_spans_come_on_request(run, score):
    asked = json.loads(run("ask", "Why?", "--max-new-tokens", 9, "--json", "--spans", "word"))
    want = Trace.from_dict(asked["trace"]).spans("word")
    assert want
    assert asked["spans"] == [vars(span) for span in want]
    assert "spans" not in json.loads(run("ask", "Why?", "--max-new-tokens", 1, "--json"))

    row = {"prompt": "Who?", "response": '<think>{"a": 0}</think>{"who": ["Zoë"]}'}
    [record] = score(row, options=["--spans", "json"])
    [span] = record["spans"]
    assert span["path"] == ["who", 0]
    assert span["text"] == record["text"][span["start"] : span["end"]] == "Zoë"
    assert span["doubt"] == Trace.from_dict(record["trace"]).spans("json")[0].doubt
    assert "spans" not in score(row)[0]


def test_fit(run, model, tmp_path):
    (tmp_path / "words.json").write_text(json.dumps(tiny.WORDS))
    (tmp_path / "corpus.txt").write_text("\n".join(tiny.CORPUS))
    files = ["--words", tmp_path / "words.json", "--corpus", tmp_path / "corpus.txt"]
    result = json.loads(run("fit", *files, "--block", 1, "-o", tmp_path / "out", "--json"))
    want = Space.fit(model, tiny.tokenizer(), words=tiny.WORDS, corpus=tiny.CORPUS, block=1)
    assert Space.load(tmp_path / "out").id == result["space_id"] == want.id
    printed = run("fit", *files)
    assert "first, second, third" in printed
    assert "sampled fit on 3 passages" in printed
    assert "short of 0.97, and the corpus ran out" in printed
    assert "full fit on 3 passages" in run("fit", *files, "--full")


def test_fit_a_reference_for_a_saved_space(run, model, tmp_path, passes):
    rows = [json.dumps({"prompt": f"Why {n}?", "response": f"So {n}."}) for n in range(12)]
    (tmp_path / "log.jsonl").write_text("\n".join(rows))
    space, reference = ["--space", tmp_path / "space"], ["--reference", tmp_path / "log.jsonl"]
    result = json.loads(run("fit", *space, *reference, "--json"))
    assert (result["space_id"], result["references"][0]["answers"]) == (tiny.space().id, 12)
    assert not passes
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        assert lens.score([[1, 2]], [tiny.ids("ok<eos>")])[0].percentile is not None

    assert "--space needs --reference" in run("fit", *space, fails=True)
    for option in (["--block", 0], ["--exact"], ["--words", "emotions"], ["-o", tmp_path / "out"]):
        assert "--space cannot go with" in run("fit", *space, *reference, *option, fails=True)
    onto_it = ["--save-reference", tmp_path / "space"]
    assert "would overwrite" in run("fit", *space, *reference, *onto_it, fails=True)
    tiny.space(block=9).save(tmp_path / "space")
    assert "for another model" in run("fit", *space, *reference, fails=True)


def test_fit_reports_dropped_words_and_angles(run, model, tmp_path):
    (tmp_path / "words.yaml").write_text(yaml.safe_dump(tiny.WORDS))
    printed = run("fit", "--words", tmp_path / "words.yaml", "-o", tmp_path / "out")
    assert (
        "first: 3 of 4 anchors and 2 of 2 poles are single tokens.\n    Dropped: several" in printed
    )
    cosine = Space.load(tmp_path / "out").provenance["cosines"][0][2]
    assert f"{math.degrees(math.acos(cosine)):.0f} degrees  first, third" in printed


def test_fit_saves_a_lens_and_takes_a_space_from_it(run, model, tmp_path):
    (tmp_path / "words.json").write_text(json.dumps(tiny.WORDS))
    (tmp_path / "corpus.txt").write_text("\n".join(tiny.CORPUS))
    words, lens = ["--words", tmp_path / "words.json", "--json"], tmp_path / "lens.pt"
    first = run("fit", *words, "--corpus", tmp_path / "corpus.txt", "--save-lens", lens, "--r-lens")
    second = run("fit", *words, "--lens", lens)
    want = Space.from_lens(lens, model, tiny.tokenizer(), words=tiny.WORDS)
    assert json.loads(first)["space_id"] == json.loads(second)["space_id"] == want.id
    assert want.provenance["estimator"] == "r-lens"
    assert "--r-lens needs --save-lens" in run("fit", "--r-lens", fails=True)
    assert "cannot go with" in run("fit", "--lens", lens, "--exact", fails=True)
    assert "overwrite the lens" in run("fit", "--lens", lens, "-o", lens, fails=True)


@pytest.mark.parametrize(("window", "after"), [([], None), (["--steer-window", "0-1"], 2)])
def test_ask_steers(run, model, tmp_path, window, after):
    (tmp_path / "words.json").write_text(json.dumps(tiny.WORDS))
    options = ["--steer-words", tmp_path / "words.json", "--steer-blocks", "1-2", *window]
    printed = run("ask", "Why?", "--steer", "third=0.3", *options, "--max-new-tokens", 5, "--json")
    prompt = tiny.ids("user: Why?<eos>\nassistant: ")
    positions = range(len(prompt), len(prompt) + after) if after else range(len(prompt))
    spaces = Space.fit_blocks(model, tiny.tokenizer(), [1, 2], words=tiny.WORDS)
    steered = oracle.steered(model, spaces, {"third": 0.3}, positions)
    trace = Trace.from_dict(json.loads(printed)["trace"])
    oracle.assert_teacher_forced(trace, steered, tiny.space(), prompt)
    assert "no category 'doubt'" in run("ask", "Why?", "--steer", "doubt=1", fails=True)


def test_errors_are_one_line_with_no_traceback(run, tmp_path):
    assert "question is empty" in run("ask", " ", fails=True)
    assert "no space file" in run("ask", "Why?", "--space", tmp_path / "absent", fails=True)
    assert "unknown to the tokenizer" in run("ask", "Why?", "--think-end", "", fails=True)
    assert "--output" in run("fit", "-o", tmp_path / "absent" / "file", fails=True)


def test_score_guesses_no_model(tmp_path, capsys):
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"prompt": "Why?", "response": "So."}))
    assert main(["score", str(log)]) == 1
    assert "score needs --model" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["ask", "score", "eval", "fit"])
def test_a_mistake_in_a_file_or_an_option_shows_before_the_weights_load(
    run, tmp_path, monkeypatch, command
):
    monkeypatch.setattr(
        "ulens_fast.evaluation.opening.load_model", lambda *_: pytest.fail("loaded")
    )
    rows = [json.dumps({"prompt": f"Why {n}?", "response": "So."}) for n in range(12)]
    (log := tmp_path / "log.jsonl").write_text("\n".join(rows))
    given = {
        "ask": ["Why?", "--max-new-tokens", 3],
        "score": [log],
        "eval": ["--data", log, "-o", tmp_path / "run"],
        "fit": ["--reference", log, "--space", tmp_path / "space"],
    }[command]
    for option in ("--space", "--reference", "--grounding"):
        assert "absent" in run(command, *given, option, tmp_path / "absent.safetensors", fails=True)
    assert "unknown to the tokenizer" in run(command, *given, "--think-end", "", fails=True)


@pytest.mark.launches
def test_importing_the_commands_does_not_import_transformers():
    code = "import sys, ulens_fast.cli; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["backends"].keys() == {"cpu", "cuda", "triton", "torch"}
    assert report["backends"]["cpu"] == "ready"
    assert main(["doctor"]) == 0
    assert report["versions"]["transformers"] in capsys.readouterr().out


def test_score_reads_each_form_alike(score, model):
    prompt, response = tiny.ids("user: Why?<eos>\nassistant: "), tiny.ids("hm</think>So.<eos>")
    parts = [{"Role": "User", "content": [{"type": "text", "text": "Why?"}]}, CHAT[1]]
    results = score(
        {"id": "a", "messages": CHAT},
        "",
        {"Prompt": "Why?", "RESPONSE": "hm</think>So."},
        {"prompt_ids": prompt, "response_ids": response},
        {"messages": parts},
        options=["--batch-tokens", 3],
    )
    assert [(r["line"], r["id"]) for r in results] == [(1, "a"), (3, None), (4, None), (5, None)]
    for result in results:
        trace = Trace.from_dict(result["trace"])
        assert (trace.token_ids.tolist(), result["finish_reason"]) == (response, "stop")
        oracle.assert_teacher_forced(trace, model, tiny.space(), prompt, 2)


def test_score_adds_no_end_of_turn_to_a_cut_off_answer(score):
    row = {"prompt": "a", "response": "b\n", "finish_reason": None}
    [raw] = score(row, options=["--raw", "--deepconf"])
    assert (raw["trace"]["tokens"], raw["finish_reason"]) == (["b", "\n"], "unknown")
    assert "deepconf" in raw["baselines"]
    [cut] = score({"prompt": "a", "response": "e ", "finish_reason": "Length"})
    assert (cut["trace"]["tokens"], cut["finish_reason"]) == (["e", " "], "length")


def test_score_cuts_a_message_where_its_text_ends(score):
    messages = [CHAT[0], {"role": "assistant", "content": "e "}]
    [cut] = score({"messages": messages, "finish_reason": "length"})
    assert cut["trace"]["tokens"] == ["e", " "]


def test_score_takes_a_response_as_it_is_whatever_the_template_would_do_to_it(score):
    template = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    [result] = score({"messages": CHAT[:1], "response": "hm</think>So."}, template=template)
    assert "".join(result["trace"]["tokens"]) == "hm</think>So.<eos>"


def test_score_refuses_a_marker_that_the_template_made_up(score):
    template = tiny.TEMPLATE.replace("{{ m.content }}", "<think></think>{{ m.content }}")
    messages = [CHAT[0], {"role": "assistant", "content": "So."}]
    assert "enable_thinking" in score({"messages": messages}, template=template, fails=True)


def test_score_takes_reasoning_from_its_own_field(score):
    thinking = (
        "{% if m.reasoning_content %}{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    )
    template = tiny.TEMPLATE.replace("{{ m.content }}", thinking)
    [result] = score({"prompt": "Why?", "reasoning": "hm", "response": "So."}, template=template)
    assert "".join(result["trace"]["tokens"]) == "hm</think>So.<eos>"


@pytest.mark.parametrize(
    "answer", [CHAT[1], {"role": "assistant", "content": "Oh, hm.", "reasoning_content": "hm"}]
)
def test_score_refuses_a_template_that_strips_the_reasoning(score, answer):
    template = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    printed = score({"messages": [CHAT[0], answer]}, template=template, fails=True)
    assert "line 1: the chat template strips the reasoning" in printed


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("{", "not valid JSON"),
        ([1], "must be an object"),
        ({"prompt": "a"}, '"prompt" and "response"'),
        ({"prompt": "user: Why?<eos>\nassistant: ", "response": "So."}, "add --raw"),
        ({"messages": [CHAT[0], {"role": "assistant", "tool_calls": [{}]}]}, 'needs a "name"'),
        ({"prompt": "a", "tool_calls": [{"name": "f"}]}, "drops tool calls"),
        ({"messages": CHAT[::-1]}, "last message"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}, CHAT[1]]}, "only text"),
        ({"prompt_ids": [1], "response_ids": [999]}, "id 999"),
    ],
)
def test_score_names_a_bad_line(score, record, message):
    printed = score({"messages": CHAT}, record, fails=True)
    assert "line 2" in printed
    assert message in printed


def test_score_reads_a_csv_file_and_calibrate_takes_its_labels(run, score, tmp_path, capsys):
    rows = [
        {"id": f"{n}-{k}", "prompt": f"Why {n}?", "response": f" So, {k}", "correct": n > 0}
        for n in range(5)
        for k in range(2)
    ]
    with (tmp_path / "answers.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "messages", "finish_reason"], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    printed = run("score", tmp_path / "answers.csv")
    found, want = [json.loads(line) for line in printed.splitlines()], score(*rows)
    for name in ("id", "question_id", "score", "finish_reason"):
        assert [record[name] for record in found] == [record[name] for record in want]
    (tmp_path / "scores.jsonl").write_text(printed)
    options = ["--space", tmp_path / "space", "--max-error", 0.5, "-o", tmp_path / "p", "--json"]
    assert main(["calibrate", *map(str, (tmp_path / "scores.jsonl", *options))]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["questions"], result["calibration"]["usable_wrong"]) == (5, 2)
    assert Policy.load(tmp_path / "p").space.id == tiny.space().id


def test_score_takes_any_engines_finish_reason(score):
    reasons = ["end_turn", "repetition", "tired"]
    results = score(*({"messages": CHAT, "finish_reason": reason} for reason in reasons))
    assert [result["finish_reason"] for result in results] == ["stop", "aborted", "unknown"]


def test_a_raw_prompt_gets_one_opening_token(score, model, tmp_path):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<end> $A", special_tokens=[("<end>", tiny.END)]
    )
    tokenizer.save_pretrained(tmp_path / "model")
    rows = [{"prompt": prompt, "response": "b"} for prompt in ("a", "<end>a")]
    for result in score(*rows, options=["--raw"]):
        trace = Trace.from_dict(result["trace"])
        oracle.assert_teacher_forced(trace, model, tiny.space(), tiny.ids("<end>a"))


def test_an_adapter_takes_the_tokenizer_of_its_base_model(run, tmp_path):
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    adapted = tiny.with_adapters(base)
    adapted.save_pretrained(tmp_path / "adapter")
    printed = run("ask", "Why?", "--model", tmp_path / "adapter", "--max-new-tokens", 3, "--json")
    trace = Trace.from_dict(json.loads(printed)["trace"])
    prompt = tiny.ids("user: Why?<eos>\nassistant: ")
    oracle.assert_teacher_forced(trace, adapted, tiny.space(), prompt)


@pytest.mark.parametrize("name", ["llama3.2:1b", "model.Q4.gguf", "http://localhost/v1", "./gone"])
def test_a_model_that_is_no_hub_name_or_folder_is_told_what_is_supported(run, name):
    assert "Hugging Face name" in run("ask", "Why?", "--model", name, fails=True)


def test_no_output_overwrites_an_input(run, tmp_path):
    (words := tmp_path / "words.json").write_text(json.dumps(tiny.WORDS))
    assert "this command reads" in run("fit", "--words", words, "-o", words, fails=True)
    weights, space = tmp_path / "model" / "model.safetensors", tmp_path / "model" / "space"
    assert "this command reads" in run("fit", "-o", weights, fails=True)
    tiny.space().save(space)
    run("fit", "--words", words, "-o", space)
    assert "this command reads" in run("ask", "Why?", "--html", tmp_path / "space", fails=True)


def test_score_drops_the_space_after_a_separator_if_the_header_has_it_too(run, tmp_path):
    (tmp_path / "answers.csv").write_text('prompt, response\nWhy?, "a, b"')
    result = json.loads(run("score", tmp_path / "answers.csv", "--trace"))
    assert "".join(result["trace"]["tokens"]) == "a, b<eos>"


def test_score_keeps_the_users_own_grouping(score):
    rows = [{"id": n // 2, "seed": n, "prompt": f"Why {n}?", "response": "So."} for n in range(4)]
    assert [result["question_id"] for result in score(*rows)] == ["0", "0", "1", "1"]


def test_score_takes_the_whole_prompt_for_the_question(score):
    rows = [{"question": "Why?", "context": text, "response": "So."} for text in "aab"]
    rows.append({"question": "a\n\nWhy?", "response": "No.", "id": "x", "seed": 3})
    results = score(*rows)
    first, second, third, fourth = (result["question_id"] for result in results)
    assert first == second == fourth != third
    assert (results[3]["id"], results[3]["seed"]) == ("x", 3)


def test_score_takes_no_answer_for_finished_that_a_column_says_is_not(run, score, tmp_path):
    endings = [{"finish_reason": None}, {"stop_reason": "max_tokens"}, {"status": "incomplete"}]
    results = score(*({"prompt": "a", "response": "b", **ending} for ending in endings))
    assert [result["finish_reason"] for result in results] == ["unknown", "length", "length"]
    assert all(result["trace"]["tokens"] == ["b"] for result in results)
    [nothing] = score({"prompt": "a", "response": "", "finish_reason": "length"})
    assert (nothing["finish_reason"], nothing["flags"]) == ("length", ["empty"])

    (tmp_path / "log.csv").write_text("prompt,response,Finish Reason\na,b,stop\na,b,\n")
    results = map(json.loads, run("score", tmp_path / "log.csv").splitlines())
    assert [result["finish_reason"] for result in results] == ["stop", "unknown"]


def test_score_names_what_it_leaves_and_what_a_log_lacks(run, score, tmp_path, capsys):
    def notices(template):
        tiny.tokenizer(template=template).save_pretrained(tmp_path / "model")
        options = ["--model", tmp_path / "model", "--space", tmp_path / "space"]
        assert main(["score", *map(str, (tmp_path / "log.csv", *options))]) == 0
        return capsys.readouterr().err

    (tmp_path / "log.csv").write_text(
        'id,prompt,response,wrong,tools,status,blank,\n1,a,b,no,"[{""name"": ""f""}]",200,,note\n'
    )
    printed = notices(tiny.TEMPLATE)
    assert "does not see them: ['column 8', 'status', 'tools']" in printed
    assert "lack" not in printed
    thinking = tiny.TEMPLATE.replace("{{ m.content }}", "<think></think>{{ m.content }}")
    assert "'<think></think>', which 1 of the responses lack" in notices(thinking)
    (tmp_path / "log.csv").write_text("prompt,response,finish_reason\na,b,stop\na,b,stop.\n")
    assert "line 3: {'finish_reason': 'stop.'}" in notices(tiny.TEMPLATE)


def test_a_log_of_the_api_gets_a_plain_ones_score_and_keeps_its_text_and_columns(score):
    [plain] = score({"question": "Why?", "response": CHAT[1]["content"], "score": 5})
    response = {"choices": [{"message": CHAT[1], "finish_reason": "stop"}]}
    [logged] = score({"request": {"messages": CHAT[:1]}, "response": response, "team": "red"})
    assert logged["score"] == plain["score"] != 5
    assert (plain["question"], plain["logged_score"]) == ("Why?", 5)
    assert (logged["messages"], logged["response"]) == (CHAT[:1], CHAT[1]["content"])
    assert logged["team"] == "red"
    assert "as --requests" in score({"custom_id": "a", "response": {"body": response}}, fails=True)
