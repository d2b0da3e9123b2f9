"""A model's own tokenizer, whichever revision it came from, and Mistral's tokenizers."""

import importlib.resources
import json
import shutil

import huggingface_hub
import pytest
import transformers as tf

from tests.support import oracle, tiny
from ulens_fast import Trace, attach, evaluation
from ulens_fast.cli import main
from ulens_fast.models.loading import load_tokenizer

MAIN, OTHER = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Saves a revision of "ours/tiny" in an offline cache. Only one has [/THINK] for its marker."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (repository := tmp_path / "models--ours--tiny" / "refs").mkdir(parents=True)
    (repository / "main").write_text(MAIN)

    def save(commit, marker, weights=True):
        folder = repository.parent / "snapshots" / commit
        tiny.tokenizer((*tiny.SPECIAL[:4], marker)).save_pretrained(folder)
        (tiny.model() if weights else tiny.model().config).save_pretrained(folder)

    return save


def marker_of_revision(commit):
    model = tf.AutoModelForCausalLM.from_pretrained("ours/tiny", revision=commit)
    with attach(model, space=tiny.space()) as lens:
        return lens.score([[1]], [lens.think_end])[0].tokens


def test_the_tokenizer_is_that_of_the_revision_whose_weights_were_loaded(hub):
    hub(MAIN, "</think>", weights=False)
    hub(OTHER, "[/THINK]")
    assert marker_of_revision(OTHER) == ["[/THINK]"]


def test_revisions_that_cannot_be_told_apart_must_agree(hub):
    hub(MAIN, "</think>")
    hub(OTHER, "</think>")
    assert marker_of_revision(OTHER) == ["</think>"]
    hub(OTHER, "[/THINK]")
    with pytest.raises(ValueError, match="different tokenizers"):
        marker_of_revision(OTHER)


def test_weights_from_elsewhere_get_the_main_branchs_tokenizer_with_a_warning(hub, model, caplog):
    hub(MAIN, "</think>", weights=False)
    model.name_or_path = "ours/tiny"
    assert attach(model, space=tiny.space()).think_end == [tiny.MARKER]
    assert "main branch" in caplog.text


def test_mistrals_own_tokenizer_formats_chats_for_every_command(tmp_path, monkeypatch, capsys):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    monkeypatch.chdir(tmp_path)
    model = tiny.model("mistral", vocab_size=131072, pad_token_id=11, bos_token_id=1)
    model.generation_config.update(pad_token_id=11, eos_token_id=2)
    model.save_pretrained("model")
    tekken = importlib.resources.files("mistral_common") / "data" / "tekken_240911.json"
    shutil.copy(tekken, "model/tekken.json")
    tiny.space().save("space")
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Why?"}])
    prompt = MistralTokenizer.from_file("model/tekken.json").encode_chat_completion(request).tokens
    row = {"prompt": "Why?", "response": "So.", "question": "Why?", "answer": "So"}
    (tmp_path / "row.jsonl").write_text(json.dumps(row))

    options = ["--model", "model", "--space", "space", "--dtype", "float32", "--device", "cpu"]
    assert main(["ask", "Why?", "--max-new-tokens", "2", "--json", *options]) == 0
    assert main(["score", "row.jsonl", "--trace", *options]) == 0
    records = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert records[1]["trace"]["tokens"] == ["So", ".", "</s>"]
    settings = {"space": "space", "max_new_tokens": 2, "instruction": "", "trace": True}
    with pytest.raises(ValueError, match="did not finish"):
        evaluation.run(model, "row.jsonl", "run", tokenizer=load_tokenizer("model"), **settings)
    records.append(json.loads((tmp_path / "run" / "answers.jsonl").read_text()))
    for record in records:
        oracle.assert_teacher_forced(Trace.from_dict(record["trace"]), model, tiny.space(), prompt)
