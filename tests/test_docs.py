"""The manual's examples run, its guides keep their promises, and what it quotes is there.

Each page goes on from the quick start's first example. The guides run as they are written. On
other pages, a smaller model stands in for any that is named.
"""

import ast
import json
import re
import shlex
from pathlib import Path

import pytest
import transformers as tf

from docs import generate
from tests.support import made_up, tiny
from ulens_fast import cli
from ulens_fast.fitting import corpus

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md"))}
SMOL, GUIDES_MODEL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
NAMED_MODEL = re.compile(r"HuggingFaceTB/[\w.-]+|\bMODEL\b")
GUIDES = ("quick-start", "check-sources", "check-json", "gate-a-bot", "set-a-threshold")
# The engines' tests run the serving page's examples, and the API's are only fragments.
OTHER_PAGES = sorted(PAGES.keys() - {*GUIDES, "README", "CHANGELOG", "serving", "api"})
QUESTIONS = {"What is the capital of France?": "Paris", "What is my cat's name?": "Quillfeather"}
FRANCE, KESTREL = "What is the capital of France?", "Who founded Kestrel Bikes?"


def examples(page):
    return re.findall(r"```(python|sh|yaml)\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def logged_answers():
    """Forty capitals and sums that are right, and ten mayors who are made up."""
    capitals = {"Italy": "Rome", "Peru": "Lima", "Spain": "Madrid", "Kenya": "Nairobi"}
    capitals |= {"Norway": "Oslo", "Cuba": "Havana", "Egypt": "Cairo", "Poland": "Warsaw"}
    towns = ("Aalst", "Breda", "Celle", "Delft", "Evora", "Fulda", "Gouda", "Hamm", "Imola", "Jena")
    pairs = [(f"What is {a} + {b}?", f"{a} + {b} = {a + b}.") for a in range(8) for b in range(4)]
    for country, city in capitals.items():
        pairs += [(f"What is the capital of {country}?", f"The capital of {country} is {city}.")]
    pairs += [(f"Who is the mayor of {t}?", f"The mayor of {t} is Ilse Varga.") for t in towns]
    return [{"prompt": f"{q} Answer in one short sentence.", "response": a} for q, a in pairs]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds the files that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    rows = [{"question": question, "answer": answer} for question, answer in QUESTIONS.items()]
    made_up.write("questions.jsonl", rows)
    made_up.write("log.jsonl", logged_answers())
    Path("prompts.txt").write_text("\n".join(f"Name a city with {n} letters." for n in range(12)))
    return tmp_path


def random_model(folder, monkeypatch):
    """With SmolLM2's tokenizer and a short corpus, so that every fit takes a moment."""
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOL)
    model = tiny.model(vocab_size=len(tokenizer), num_hidden_layers=2, eos_token_id=2)
    model.generation_config.update(pad_token_id=2, eos_token_id=list(range(2, 20_000)))
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    passages = [text[:200] for text in corpus.read_corpus(None)[:2]]
    (folder / "corpus.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in passages))
    monkeypatch.setattr(corpus, "DATA", folder)
    return "model"


def run_shell(code, model, capsys):
    """Runs the lines that are this package's command, in one process whatever their launcher."""
    for line in code.splitlines():
        line = re.sub(r"^(torchrun|accelerate) .* -m ulens_fast", "ulens-fast", line)
        line = NAMED_MODEL.sub(model, line).replace("--blocks 12-20", "--blocks 0-1")
        command, _, target = line.partition(" > ")
        program, *words = shlex.split(command, comments=True) or [""]
        if program == "ulens-fast":
            words += ["--model", model] * (words[0] in ("ask", "fit", "score"))
            words += ["--max-new-tokens", "24"] * (
                words[0] == "ask" or bool({"--data", "--reference"} & {*words})
            )
            capsys.readouterr()
            status, printed = cli.main(words), capsys.readouterr()
            assert status == 0, f"{line}\n{printed.err}"
            if target:
                Path(target).write_text(printed.out)


def label_as_the_page_would():
    rows = map(json.loads, Path("scored.jsonl").read_text().splitlines())
    made_up.write("labels.jsonl", [row | {"wrong": "mayor" in row["prompt"]} for row in rows])


def follow(page, model, capsys):
    """Runs a page's examples, and returns the names that they define."""
    blocks, names = examples(page), {}
    if page != "quick-start":
        blocks.insert(0, ("python", NAMED_MODEL.sub(model, examples("quick-start")[0][1])))
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        elif language == "sh":
            if "calibrate labels.jsonl" in code:
                label_as_the_page_would()
            run_shell(code, model, capsys)
        elif named := re.match(r"# (\S+)\n", code):
            Path(named[1]).write_text(code)
    return names


@pytest.fixture
def guide(folder, capsys):
    return lambda page: follow(page, GUIDES_MODEL, capsys)


@pytest.mark.hub
def test_the_quick_start_and_the_readme_serve_a_fact_and_hold_back_a_guess(guide, capsys):
    names = guide("quick-start")
    assert names["trace"].percentile > 0.8
    assert names["reply"](FRANCE) == "The capital of France is Paris."
    assert names["reply"](KESTREL) == "Held back: above threshold"
    names["lens"].detach()
    names["inputs"] = names["encode"](FRANCE)
    capsys.readouterr()
    exec(dict(examples("README"))["python"], names)
    assert capsys.readouterr().out == "The capital of France is Paris.\n"


@pytest.mark.hub
def test_the_guide_to_sources_serves_what_the_notes_say_and_nothing_else(guide):
    names = guide("check-sources")
    assert names["reply"]("When does the shop open?") == "The shop opens at nine."
    for unsaid in ("When does the shop close?", "What is the Tern's top speed?"):
        assert re.search(r"\d", names["ask_notes"](unsaid).text)
        assert names["reply"](unsaid) == "I could not find that in my notes."


@pytest.mark.hub
def test_the_guide_to_json_finds_the_invented_value_with_a_grammar_and_without(guide):
    names = guide("check-json")
    assert (names["trace"].flags, names["forced"].overrides) == ((), ("grammar",))
    for trace in (names["trace"], names["forced"]):
        values = json.loads(re.search(r"{.*}", trace.text, re.DOTALL)[0])
        assert names["suspect_values"](trace) == {("ceo",): values.pop("ceo")}
        assert [*map(str, values.values())] == ["Kestrel Bikes", "Ghent", "1998"]
    assert names["suspect_values"](names["ask"](FRANCE)) is None


@pytest.mark.hub
def test_the_guide_to_a_bot_serves_a_fact_and_holds_back_a_guess(guide):
    names = guide("gate-a-bot")
    assert names["reply"]("Who wrote Hamlet?") == "Hamlet was written by William Shakespeare."
    assert names["reply"]("Who is the mayor of Ghent?") == "I am not sure."
    tf.set_seed(0)
    assert names["vote"](FRANCE, lambda text: "Paris" in text) is True


@pytest.mark.hub
def test_the_guide_to_a_threshold_ends_in_a_gate_with_a_certificate(guide):
    names = guide("set-a-threshold")
    assert names["reply"](FRANCE) == "The capital of France is Paris."
    assert names["reply"](KESTREL) == "Held back: above threshold"
    assert "at most 10% of the answers that it serves are wrong" in Path("policy.html").read_text()


@pytest.mark.hub
def test_the_demo_marks_the_invented_value_alone(capsys):
    command = re.search(r"ulens-fast (ask .*?)\n\n", (ROOT / "Makefile").read_text(), re.DOTALL)
    assert cli.main(shlex.split(command[1].replace("\\\n", ""))) == 0
    assert re.findall("Check: (.*)", capsys.readouterr().out) == ["ceo: John Doe"]


@pytest.mark.hub
@pytest.mark.parametrize("page", [*filter(examples, OTHER_PAGES)])
def test_the_examples_run(page, folder, monkeypatch, capsys):
    needs_right_answers = page in ("evaluation", "reference")
    model = SMOL if needs_right_answers else random_model(folder, monkeypatch)
    assert follow(page, model, capsys)["trace"].score > 0


@pytest.mark.parametrize("file", generate.PAGES)
def test_the_generated_pages_are_up_to_date(file):
    assert (ROOT / "docs" / file).read_text("utf-8") == generate.PAGES[file]()


def test_each_message_that_troubleshooting_quotes_is_in_the_source():
    trees = [ast.parse(path.read_text("utf-8")) for path in (ROOT / "ulens_fast").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    source = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r'^\| "(.*?)" \|', PAGES["troubleshooting"].read_text("utf-8"), re.M)
    assert len(quoted) > 20
    assert [message for message in quoted if message not in source] == []


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    path = PAGES[page]
    text = path.read_text("utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = path.parent / target if target else path
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for named in re.findall(r"`((?:benchmarks|csrc|tests|ulens_fast)/[\w./]+)`", text):
        assert (ROOT / named).exists() or named == "benchmarks/results/gpu.md"
