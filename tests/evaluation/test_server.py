"""`eval` on a server's URL, against a small server of the tests' own that can be made to fail."""

import contextlib
import http.server
import json
import threading

import pytest
from transformers import AutoModelForCausalLM

from tests.support import scripted
from ulens_fast import Policy, attach, evaluation
from ulens_fast.cli import main
from ulens_fast.core.serving.scorer import Scorer, ServedModel
from ulens_fast.core.serving.settings import Settings, requested
from ulens_fast.evaluation.runners import server as runner
from ulens_fast.evaluation.usual_answers import UsualAnswers
from ulens_fast.models.checkpoints import checkpoint_fingerprint

QUESTIONS = 8


class Server(http.server.ThreadingHTTPServer):
    """`fault` is given the number of each completion, and may give a status or change the reply."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.models, self.weights, self.key, self.asked = ["tiny"], "first", "none", []
        self.fault = lambda number, choice: None
        self.tokenizer, space = scripted.tokenizer(), scripted.spaces()[0]
        self.lens, self.lock = (
            attach(scripted.model(), self.tokenizer, space=space),
            threading.Lock(),
        )
        model = ServedModel(
            tokenizer=self.tokenizer,
            vocabulary=len(self.tokenizer),
            identity=lambda: {"weights": self.weights},
        )
        self.scorer = Scorer(Settings(space), model)

    def complete(self, body):
        text = body.get("prompt") or body["messages"][-1]["content"]
        with self.lock:
            self.asked.append(body)
            number, prompt = len(self.asked), self.tokenizer.encode(text)
            ids = self.tokenizer.encode(scripted.SCRIPTS[text[-1]])[: body["max_tokens"]]
            [trace] = self.lens.score([prompt], [ids])
            ulens = self.scorer.served(trace, prompt, False, **requested(body["vllm_xargs"]))
        choice = {"index": 0, "ulens": ulens}
        status = self.fault(number, choice) or 200
        return status, {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        found = 200 if self.path == "/v1/models" else 404
        self.reply(found, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(*self.server.complete(body))

    def reply(self, status, body):
        if status == "dead":
            return
        self.send_response(
            status if self.headers["Authorization"].endswith(self.server.key) else 401
        )
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def started():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "RETRIES", 1)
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


def test_a_run_gives_a_reference_for_the_files_that_were_served(server, tmp_path):
    scripted.model().save_pretrained("model")
    model, space = AutoModelForCausalLM.from_pretrained("model"), server.lens.space
    for weights, folder in [(checkpoint_fingerprint("model", None, None), "own"), ("x", "other")]:
        server.weights = weights
        evaluation.run(server.url, "q.jsonl", folder, instruction="", seeds=[1, 2, 3])
    assert len(UsualAnswers(tmp_path / "own", server.tokenizer).references(model, space)) == 2
    with pytest.raises(ValueError, match="is of other weights"):
        UsualAnswers(tmp_path / "other", server.tokenizer).references(model, space)


def test_what_is_set_is_sent(server):
    options = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "chat_template_kwargs": {"a": 1}}
    more = {"prompt_format": "Q: {question}", "max_new_tokens": 9, "seeds": [1, 2]}
    run(server.url, **options, **more, extra_body='{"min_p": 0.1, "vllm_xargs": {"a": 1}}')
    options |= {"min_p": 0.1, "vllm_xargs": {"a": 1, "ulens_trace": True}}
    assert server.asked[-1] | options | {"max_tokens": 9} == server.asked[-1]
    assert server.asked[-1]["prompt"].startswith("Q: ")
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
        (change_weights, "changed during the run: it has other 'weights'"),
        (lambda choice: choice.clear(), "does not run the plugin"),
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
    assert len(server.asked) <= 6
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
    with pytest.raises(ValueError, match="weights was 'first', and is now 'second'"):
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
