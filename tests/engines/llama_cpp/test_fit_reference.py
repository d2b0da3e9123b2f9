"""`ulens-fast fit --reference --space` on a GGUF file."""

import json

import llama_cpp
import pytest

from tests.support import tiny
from ulens_fast import Reference, attach
from ulens_fast.cli import main
from ulens_fast.evaluation.usual_answers import EVERYDAY
from ulens_fast.models import loading


@pytest.fixture
def fit(smol, smol_q8, monkeypatch, capsys):
    monkeypatch.setattr(loading, "_from_gguf", lambda *_, **__: pytest.fail("it was unpacked"))

    def command(*options, fails=False):
        given = ["--model", smol_q8, "--space", smol.space, "--reference", *options]
        assert main(["fit", *map(str, given)]) == int(fails)
        printed = capsys.readouterr()
        return printed.err if fails else printed.out

    return command


def test_the_file_is_loaded_once_and_then_gives_percentiles(
    fit, smol, smol_q8, tmp_path, monkeypatch
):
    questions = EVERYDAY.read_text().splitlines()[:12]
    (tmp_path / "questions.txt").write_text("\n".join(questions))
    loads, load = [], llama_cpp.Llama.__init__

    def counted(*args, **options):
        loads.append(options["n_gpu_layers"])
        load(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(llama_cpp.Llama, "__init__", counted)
        printed = fit(tmp_path / "questions.txt", "--max-new-tokens", 4, "--device=cpu", "--json")
    assert loads == [0]
    reference = Reference.load(json.loads(printed)["references"][0]["file"])
    assert (reference.space_id, reference.answers) == (smol.lens.space.id, 12)

    llm = llama_cpp.Llama(smol_q8, n_ctx=128, n_threads=1, n_threads_batch=1, verbose=False)
    with attach(llm, space=smol.space) as lens:
        chat = [{"role": "user", "content": questions[0]}]
        llm.create_chat_completion(chat, max_tokens=4, temperature=0)
    assert (reference.weights, reference.quantization) == (
        lens.last[0].weights,
        "gguf-Q8_0-8.51bpw",
    )
    assert 0 <= lens.last[0].percentile <= 1
    assert min(abs(score - lens.last[0].score) for score in reference.scores) < 1e-4


def test_what_llama_cpp_cannot_do_is_named(fit, tmp_path):
    (tmp_path / "log.jsonl").write_text(json.dumps({"prompt": "Why?", "response": "So."}))
    assert "give the questions alone" in fit(tmp_path / "log.jsonl", fails=True)
    assert "no revision or dtype" in fit("--dtype", "float32", fails=True)
    tiny.space().save(tmp_path / "space")
    assert "for another model" in fit("--space", tmp_path / "space", fails=True)
