"""`eval` on a server's URL, against a small server of the tests' own that can be made to fail."""

import base64
import contextlib
import dataclasses
import http.server
import json
import random
import threading

import pytest
from transformers import AutoModelForCausalLM

from tests.support import scripted
from ulens_fast import Policy, attach, evaluation
from ulens_fast.cli import main
from ulens_fast.core.identity import Identity
from ulens_fast.core.reporter import Reporter, ServedModel
from ulens_fast.core.settings import Settings, ours_in, requested
from ulens_fast.evaluation.opening import open_model
from ulens_fast.evaluation.server import Connection, falling_budgets
from ulens_fast.evaluation.settings import Settings as RunSettings
from ulens_fast.evaluation.usual_answers import UsualAnswers
from ulens_fast.fitting.references import digest_of_folder
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.identity import digest_of_model

QUESTIONS = 8
TOKENIZERS = {"vllm": "/tokenize", "sglang": "/v1/tokenize", "llama.cpp": "/extras/tokenize"}


class Server(http.server.ThreadingHTTPServer):
    """`fault` is given the number of each completion, and may give a status or change the reply.

    It is like SGLang, unless its `kind` is changed. It keeps back `reserved` tokens of its
    `context`, and puts its `opening` token before a prompt that comes as text.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.models, self.weights, self.key, self.asked = ["tiny"], "first", "none", []
        self.fault = lambda number, choice: None
        self.kind, self.context, self.reserved, self.lists_context = "sglang", 10_000, 0, True
        self.template, self.opening, self.prompts, self.headers = "{}", [], [], []
        self.closing = threading.Event()
        self.tokenizer, space = scripted.tokenizer(), scripted.spaces()[0]
        self.lens, self.lock = (
            attach(scripted.model(), self.tokenizer, space=space),
            threading.Lock(),
        )
        model = ServedModel(tokenizer=self.tokenizer, vocabulary=len(self.tokenizer))
        self.reporter = Reporter(Settings(space), model)

    def encode(self, text, body):
        plain = body.get("add_special_tokens") is False and self.kind != "llama.cpp"
        return ([] if plain else self.opening) + self.tokenizer.encode(text)

    def prompt_of(self, body):
        if "messages" in body:
            return self.tokenizer.encode(self.template.format(body["messages"][-1]["content"]))
        if isinstance(body["prompt"], list):
            assert self.kind != "llama.cpp"
            return body["prompt"]
        return self.encode(body["prompt"], {} if self.kind == "sglang" else body)

    def complete(self, body):
        with self.lock:
            self.asked.append(body)
            number, prompt = len(self.asked), self.prompt_of(body)
            self.prompts.append(prompt)
            least = body["max_tokens"] if self.kind == "sglang" else 1  # the others clip it
            if len(prompt) + least > self.context - self.reserved:
                in_stream = {"vllm": "error", "llama.cpp": "cut"}.get(self.kind, 400)
                error = {"message": "The context is too short.", "code": 400}
                return in_stream if body.get("stream") else 400, {"error": error}
            script = scripted.SCRIPTS[self.tokenizer.decode(prompt[-1:])]
            ids = self.tokenizer.encode(script)[: body["max_tokens"]]
            [trace] = self.lens.score([prompt], [ids])
            self.reporter.start(Identity(self.weights, "none"), lambda *_: ())
            trace = dataclasses.replace(trace, weights=self.weights)
            ulens = self.reporter.served(trace, prompt, False, **requested(ours_in(body), True))
        choice = {"index": 0, "finish_reason": "stop", "ulens": ulens}
        status = self.fault(number, choice) or 200
        return status, {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        found = 200 if self.path == "/v1/models" else 404
        context = {"max_model_len": self.server.context} if self.server.lists_context else {}
        self.reply(found, {"data": [{"id": name, **context} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == TOKENIZERS.get(self.server.kind):
            text = body["input" if self.server.kind == "llama.cpp" else "prompt"]
            self.reply(200, {"tokens": self.server.encode(text, body)})
        elif self.path in ("/v1/completions", "/v1/chat/completions"):
            status, reply = self.server.complete(body)
            streams = body.get("stream") and status in (200, "cut", "error", "stalled")
            (self.stream if streams else self.reply)(status, reply)
        else:
            self.reply(404, {})

    def stream(self, status, reply):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        events = [{"choices": [{"index": 0, "text": "a", "finish_reason": None}]}]
        if status == "error":
            events = [reply]
        elif status == 200:
            events += [{"choices": reply["choices"]}, {"choices": [], "usage": reply["usage"]}]
        for event in events:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        if status == "stalled":
            self.server.closing.wait()

    def reply(self, status, body):
        self.server.headers.append(self.headers)
        if status == "silent":
            self.server.closing.wait()
        if status in ("dead", "silent"):
            return
        self.send_response(
            status if self.headers["Authorization"].endswith(self.server.key) else 401
        )
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def started():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ulens_fast.evaluation.server.PAUSES", [0])
    rows = [
        {"id": n, "question": f"{n} say {n % 2 + 1}", "answer": "Yes"} for n in range(QUESTIONS)
    ]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with started() as running:
        yield running


def run(url, **settings):
    return evaluation.run(url, "q.jsonl", "run", **{"instruction": "", "batch_size": 1, **settings})


def stored():
    with open("run/answers.jsonl") as file:
        return {record["id"]: record for record in map(json.loads, file)}


def test_a_run_has_the_servers_answers_and_space_and_leaves_sampling_to_it(server):
    assert run(server.url, trace=True)["answers"] == QUESTIONS
    for name, record in stored().items():
        thinks = int(name) % 2 == 0
        assert (record["response"], record["wrong"]) == (
            ("Yes", False) if thinks else ("No, OK", True)
        )
        assert record["trace"]["score"] == record["score"]
    assert not server.asked[-1].keys() & {"temperature", "top_k", "top_p"}
    assert server.asked[-1]["max_tokens"] == 4096  # since its model thinks
    assert len({body["seed"] for body in server.asked[1:]}) == QUESTIONS
    assert main(["calibrate", "run", "--defer=0.5", "--readout-at=think_end", "-o", "p.json"]) == 0
    assert Policy.load("p.json").space.id == server.lens.space.id
    assert main(["view", "run", "-o", "page.html"]) == 0


def weights_of(server):
    return server.lens.score([[1]], [[1]])[0].weights


def references(folder, server):
    """Those of a run, for the model in the folder "model"."""
    loaded = AutoModelForCausalLM.from_pretrained("model")
    model = open_model(loaded, RunSettings(), server.tokenizer)
    return UsualAnswers(folder, model).references(server.lens.space)


def test_a_run_gives_a_reference_for_the_files_that_were_served(server, tmp_path):
    scripted.model().save_pretrained("model")
    model = AutoModelForCausalLM.from_pretrained("model")
    for weights, folder in [(weights_of(server), "own"), ("x", "other")]:
        server.weights = weights
        evaluation.run(server.url, "q.jsonl", folder, instruction="", seeds=[1, 2, 3])
    assert len(references(tmp_path / "own", server)) == 2
    with pytest.raises(ValueError, match="from another model"):
        references(tmp_path / "other", server)

    # As release 0.7 wrote them: a digest in the header, and no weights in the records.
    answers, header = tmp_path / "own/answers.jsonl", tmp_path / "own/run.json"
    answers.write_text(answers.read_text().replace(f'"weights": "{weights_of(server)}", ', ""))
    assert "weights" not in answers.read_text()
    written = header.read_text()
    for earlier in (digest_of_folder(tmp_path / "model"), digest_of_model(Anatomy.of(model)), "0"):
        header.write_text(written.replace(weights_of(server), earlier))
        with pytest.raises(ValueError) if earlier == "0" else contextlib.nullcontext():
            assert references(tmp_path / "own", server)


def test_what_is_set_is_sent(server):
    evaluation.run(server.url, "q.jsonl", "chats", instruction="", chat_template_kwargs={"a": 1})
    assert server.asked[-1]["chat_template_kwargs"] == {"a": 1}
    server.asked.clear()
    options = {"temperature": 0.5, "top_k": 3, "top_p": 0.9}
    more = {"prompt_format": "Q: {question}", "max_new_tokens": 9, "seeds": [1, 2]}
    run(server.url, **options, **more, extra_body='{"min_p": 0.1, "vllm_xargs": {"a": 1}}')
    options |= {"min_p": 0.1, "vllm_xargs": {"a": 1}, "ulens_trace": True}
    assert server.asked[-1] | options | {"max_tokens": 9} == server.asked[-1]
    assert server.tokenizer.decode(server.asked[-1]["prompt"]).startswith("Q: ")
    assert len(server.asked) == 1 + 2 * QUESTIONS
    with pytest.raises(ValueError, match="is no server"):
        evaluation.run("org/model", "q.jsonl", extra_body={"min_p": 0.1})


def test_questions_are_asked_at_once(server):
    together = threading.Barrier(4, timeout=30)
    server.fault = lambda number, _: number > 1 and together.wait() and None
    assert run(server.url, batch_size=4)["answers"] == QUESTIONS


def test_a_passing_failure_is_tried_again(server):
    server.fault = lambda number, _: {3: 503, 5: 429, 7: "dead"}.get(number)
    assert run(server.url)["answers"] == QUESTIONS


def change_weights(choice):
    choice["ulens"]["model"]["weights"] = "second"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _: "dead", "does not answer"),
        (lambda _: 400, "failed at question"),
        (lambda _: 404, "failed at question"),
        (change_weights, "changed during the run: it has other 'weights'"),
        (lambda choice: choice.pop("ulens") and None, "does not run the plugin"),
        (lambda choice: choice.update(ulens=None), "could not score"),
        (lambda choice: choice["ulens"]["trace"].update(finish_reason="aborted"), "broke off"),
    ],
)
def test_a_failure_loses_nothing_and_the_run_resumes_at_another_address(server, fault, message):
    server.fault = lambda number, choice: fault(choice) if number > 4 else None
    with pytest.raises((RuntimeError, ConnectionError), match=f"{message}.* same command resumes"):
        run(server.url)
    kept = stored()
    assert len(kept) == 3
    assert len({body["seed"] for body in server.asked if "seed" in body}) == 4  # and no fifth
    with started() as other:
        assert run(other.url)["answers"] == QUESTIONS
        assert len(other.asked) == 1 + QUESTIONS - 3
    assert stored() | kept == stored()


def test_an_answer_that_the_server_ends_for_repeating_itself_is_cut_off(server):
    def loop(number, choice):
        if number == 3:
            choice["finish_reason"] = "repetition"
            choice["ulens"]["trace"]["finish_reason"] = "aborted"

    server.fault = loop
    assert run(server.url)["answers"] == QUESTIONS
    assert len(server.asked) == 1 + QUESTIONS


def test_what_was_under_way_at_a_failure_is_kept(server):
    together = threading.Barrier(4, timeout=30)

    def fault(number, _):
        answered = number == 1 or (number <= 5 and together.wait())  # three of the first four
        return None if answered else 400

    server.fault = fault
    with pytest.raises(RuntimeError, match="failed at"):
        run(server.url, batch_size=4)
    assert len(stored()) == 3


def test_other_weights_are_refused_on_resuming_and_a_dead_server_still_reports(server, capsys):
    report, server.weights = run(server.url), "second"
    with pytest.raises(ValueError, match="its weights are second, and not first"):
        run(server.url)
    server.shutdown(), server.server_close()
    assert run(server.url) == report
    assert main(["eval", "--model", server.url, "--data", "q.jsonl"]) == 1
    assert f"The server at {server.url} does not answer" in capsys.readouterr().err


def test_a_server_without_the_plugin_makes_no_run(server, tmp_path):
    server.fault = lambda _, choice: choice.pop("ulens") and None
    with pytest.raises(RuntimeError, match="does not run the plugin"):
        run(server.url)
    assert not (tmp_path / "run").exists()


def test_the_address_picks_the_model(server):
    server.models = ["tiny", "org/other"]
    with pytest.raises(ValueError, match=r"has the models \['tiny', 'org/other'\]"):
        run(server.url)
    with pytest.raises(RuntimeError, match="failed at its list of models"):
        run(f"{server.url}/chat/completions")
    run(server.url.removesuffix("v1") + "#org/other")
    assert server.asked[-1]["model"] == "org/other"


def test_only_the_key_meant_for_it_is_sent_and_no_secret_is_stored(server, monkeypatch, tmp_path):
    server.key = "secret"
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    with pytest.raises(PermissionError, match="ULENS_FAST_API_KEY"):
        run(server.url)
    with pytest.raises(PermissionError, match=f"at {server.url} "):
        run(server.url.replace("//", "//me:password@"))
    monkeypatch.setenv("ULENS_FAST_API_KEY", "secret")
    evaluation.run(server.url, "q.jsonl", instruction="")
    [folder] = (tmp_path / "ulens-eval").iterdir()
    assert "secret" not in (folder / "run.json").read_text()


@pytest.mark.parametrize("setting", [{"dtype": "float32"}, {"think_end": None}, {"block": 1}])
def test_what_the_server_decides_is_refused(server, setting):
    with pytest.raises(ValueError, match=f"The server decides {next(iter(setting))}"):
        run(server.url, **setting)


def lengthen(*names, by=200):
    with open("q.jsonl") as file:
        rows = list(map(json.loads, file))
    for name in names:
        rows[name]["question"] = "x" * by + rows[name]["question"]
    with open("q.jsonl", "w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


@pytest.mark.parametrize("reserved", [0, 1])
def test_a_budget_is_clipped_to_what_the_context_leaves(server, reserved):
    server.context, server.reserved = 100, reserved
    lengthen(2, by=90 - reserved)  # which leaves three tokens
    run(server.url)
    records = stored()
    assert (len(records["2"]["token_ids"]), records["2"]["prompt_tokens"]) == (3, 97 - reserved)
    assert [name for name in records if records[name]["finish_reason"] != "stop"] == ["2"]
    assert server.asked[-1]["max_tokens"] == 100 - reserved - len("7 say 2")


def test_a_budget_is_clipped_where_the_server_lists_no_context(server):
    server.context, server.lists_context = 100, False
    assert run(server.url)["cut_off"] == 0
    assert 93 / 2 <= server.asked[-1]["max_tokens"] <= 93


def test_few_budgets_are_tried_and_the_first_that_fits_has_half_the_room():
    draw = random.Random(0)
    for _ in range(500):
        guess = draw.randint(1, 10 ** draw.randint(0, 6))
        room, budgets = draw.randint(1, guess), list(falling_budgets(guess))
        assert budgets == sorted(set(budgets), reverse=True)
        assert len(budgets) <= 2 * guess.bit_length() + 1
        assert room // 2 <= next(budget for budget in budgets if budget <= room)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_question_that_cannot_be_asked_is_recorded_and_the_run_goes_on(server, kind, cli):
    whole = evaluation.run(server.url, "q.jsonl", "whole", instruction="")
    server.kind, server.context = kind, 100
    lengthen(0, 5)
    report, records = run(server.url, batch_size=3, trace=True), stored()
    for name in ("0", "5"):
        assert records[name]["refused"].endswith(f"'{name}': The context is too short.")
        assert (records[name]["score"], records[name]["wrong"]) == (None, None)
    assert (report["answers"], report["cut_off"], report["nan_scores"]) == (QUESTIONS, 2, 2)
    assert (report["left_out"]["wrong"], report["counted_wrong"]["wrong"]) == (3, 5)
    for view in ("left_out", "counted_wrong"):
        assert report[view]["raw"].keys() == whole[view]["raw"].keys()
    assert report["incomplete_methods"] == []
    assert report["tokens_per_answer"] == whole["tokens_per_answer"]
    assert report["seconds_per_answer"] is not None
    assert "2 cut off" in cli("eval", "--scored", "run", "--full")
    cli("view", "run")
    cli("view", "run/answers.jsonl")
    for aim in ("--defer=0.5", "--max-error=0.5"):
        cli("calibrate", "run", aim, "--readout-at=think_end")
    asked = len(server.asked)
    assert run(server.url, trace=True) == report
    assert len(server.asked) == asked + 1


def test_a_run_with_a_refusal_gives_a_reference(server, tmp_path):
    scripted.model().save_pretrained("model")
    server.weights, server.context = weights_of(server), 100
    lengthen(0)
    run(server.url, seeds=[1, 2, 3], max_new_tokens=12)
    assert references(tmp_path / "run", server)


def test_a_refusal_is_said_and_the_shortest_question_may_be_the_one(server, capsys):
    server.fault = lambda number, _: server.prompts[-1][0] == server.prompts[0][0] and 422
    assert run(server.url)["cut_off"] == 1
    assert "Stored as unfinished, with no score" in capsys.readouterr().err


def test_a_refusal_of_every_request_stops_the_run_in_the_servers_words(server, cli, tmp_path):
    server.complete = lambda body: (400, {"error": {"message": 'Set "allow_traces": true.'}})
    said = cli("eval", "--model", server.url, "--data", "q.jsonl", "-o", "run", fails=True)
    assert said.endswith(': Set "allow_traces": true.\n')
    assert not (tmp_path / "run").exists()


def test_a_refusal_of_every_stream_stops_the_run(server):
    server.fault = lambda *_: server.asked[-1].get("stream") and 400
    with pytest.raises(RuntimeError, match="failed at question"):
        run(server.url, max_new_tokens=12)


@pytest.mark.parametrize(
    ("fault", "message"), [("silent", "timed out"), ("stalled", "timed out"), ("cut", "broke off")]
)
def test_an_answer_is_streamed_and_never_generated_twice(server, monkeypatch, fault, message):
    class Impatient(Connection):
        def events(self, *arguments):
            self._client.timeout = 0.05 if fault != "cut" else 60
            return super().events(*arguments)

    monkeypatch.setattr("ulens_fast.evaluation.server.Connection", Impatient)
    reached = threading.Event()
    server.fault = lambda number, _: number == 2 and (reached.set() or fault)
    with pytest.raises((RuntimeError, ConnectionError), match=f"{message}.* same command resumes"):
        run(server.url)
    assert reached.wait(60)
    assert [body["stream"] for body in server.asked if body["max_tokens"] > 1] == [True]


def test_no_variable_of_the_openai_library_reaches_the_server(server, monkeypatch):
    names = ["Authorization", "User-Agent", "Accept", "Host", "Cookie", "X-Gateway-Key"]
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(f"{name}: private" for name in names))
    for name in ("ORG_ID", "PROJECT_ID", "API_KEY", "ADMIN_KEY", "WEBHOOK_SECRET", "BASE_URL"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    assert run(server.url, prompt_format="{question}")["answers"] == QUESTIONS
    assert "private" not in "".join(map(str, server.headers))


def test_a_password_in_the_address_is_sent(server):
    server.key = base64.b64encode(b"me:p@ss").decode()
    assert run(server.url.replace("//", "//me:p%40ss@"))["answers"] == QUESTIONS


@pytest.mark.parametrize("kind", ["vllm", "sglang", "vllm behind a proxy"])
@pytest.mark.parametrize("start", ["<think>", ""])
def test_a_formatted_prompt_has_only_the_tokens_that_are_written(server, kind, start):
    server.kind, server.opening = kind, server.tokenizer.encode("<think>")
    run(server.url, prompt_format=start + "Q: {question}")
    assert server.prompts[-1] == server.tokenizer.encode(start + "Q: 5 say 2")
    assert isinstance(server.asked[-1]["prompt"], list) == (kind in TOKENIZERS)


def test_a_server_that_takes_no_ids_is_never_given_a_second_opening_token(server):
    server.kind, server.opening = "llama.cpp", server.tokenizer.encode("<think>")
    with pytest.raises(ValueError, match="adds the model's opening token"):
        run(server.url, prompt_format="<think>Q: {question}")
    run(server.url, prompt_format="Q: {question}")
    assert server.prompts[-1] == server.tokenizer.encode("<think>Q: 5 say 2")
    server.opening = []
    evaluation.run(server.url, "q.jsonl", "other", prompt_format="<think><think>{question}")


def test_another_chat_template_is_refused_on_resuming(server):
    run(server.url)
    server.template = "Be brief. {}"
    with pytest.raises(ValueError, match="templated_prompt_tokens was 7, and is now 17"):
        run(server.url)


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_budget_in_the_extra_body_is_clipped_too(server, field):
    server.context = 100
    run(server.url, extra_body={field: 200})
    assert [body["max_tokens"] for body in server.asked[-3:]] == [200, 1, 93]
    assert not any("max_completion_tokens" in body for body in server.asked)
