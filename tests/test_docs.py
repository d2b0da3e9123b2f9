"""The manual's examples run, and its links lead somewhere.

Each page goes on from the README's quick start. That runs as written, and so do the guides to
JSON and to sources; on other pages a smaller model stands in for any that is named.
"""

import json
import re
import shlex
from pathlib import Path

import pytest
import transformers as tf

from tests.support import made_up, tiny
from ulens_fast import cli
from ulens_fast.fitting import corpus

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMED_MODEL = re.compile(r"HuggingFaceTB/[\w.-]+|\bMODEL\b")
# What each must have come to.
GUIDES = {
    "check-json": "usable and list(suspect) == [('ceo',)]",
    "check-sources": "reply('When does the shop open?') == 'The shop opens at nine.'"
    " and 'could not find' in reply('When does the shop close?')",
    "gate-a-bot": "'Paris' in reply(France) and vote(France, lambda text: 'Paris' in text)",
    "set-a-threshold": "policy.signal == 'max_entropy' and decision == policy.decide(trace)",
}
QUESTIONS = {"What is the capital of France?": "Paris", "What is my cat's name?": "Quillfeather"}


def examples(page):
    return re.findall(r"```(python|sh|yaml)\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds the files that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    rows = [{"question": question, "answer": answer} for question, answer in QUESTIONS.items()]
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("answers.jsonl").write_text(json.dumps({"prompt": "Why?", "response": "Because."}))
    sums = [(a, b, (a + b) % 2 == 1) for a in range(5) for b in range(5)]
    log = [
        {"prompt": f"What is {a} + {b}?", "response": f"It is {a + b + 5 * off}.", "wrong": off}
        for a, b, off in sums
    ]
    made_up.write("log.jsonl", log)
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


@pytest.mark.hub
@pytest.mark.parametrize("page", [p for p in sorted(PAGES) if p != "serving" and examples(p)])
def test_the_examples_run(page, folder, monkeypatch, capsys):
    """The engines' tests have the serving page's."""
    needs_right_answers = page in ("README", "evaluation", "reference", *GUIDES)
    model = SMOL if needs_right_answers else random_model(folder, monkeypatch)
    blocks, names = examples(page), {}
    if page != "README":
        start = next(code for language, code in examples("README") if language == "python")
        blocks.insert(
            0, ("python", start if page.startswith("check-") else NAMED_MODEL.sub(model, start))
        )
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        elif language == "sh":
            run_shell(code, model, capsys)
        elif named := re.match(r"# (\S+)\n", code):
            Path(named[1]).write_text(code)
    assert names["trace"].score > 0
    assert eval(GUIDES.get(page, "True"), names | {"France": next(iter(QUESTIONS))})


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    path = PAGES[page]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
        file = path.parent / target if target else path
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
