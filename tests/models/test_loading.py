"""How the commands load a model: its class, also if it reads images, its devices and its dtype."""

import json
import shutil

import pytest
import torch
import transformers as tf

from tests.support import tiny
from ulens_fast import Space, attach, evaluation
from ulens_fast.cli import main
from ulens_fast.models.loading import load_model

TEXT = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": tiny.WIDTH,
    "num_hidden_layers": tiny.DEPTH,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 48,
    "initializer_range": 0.2,
    "pad_token_id": tiny.PAD,
    "eos_token_id": tiny.EOS,
    "bos_token_id": None,
}
VISION = {"hidden_size": 16, "intermediate_size": 8}
CONFIGS = {
    "mistral3": lambda: tf.Mistral3Config(
        text_config={**TEXT, "head_dim": 16},
        vision_config={**VISION, "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "qwen2.5-vl": lambda: tf.Qwen2_5_VLConfig(
        text_config={
            **TEXT,
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]},
        },
        vision_config={**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": tiny.WIDTH},
    ),
}


@pytest.fixture(params=CONFIGS)
def model(request, tmp_path, monkeypatch):
    """It is saved in the folder "model"."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    made = tf.AutoModelForImageTextToText.from_config(CONFIGS[request.param]()).eval()
    made.generation_config.update(pad_token_id=tiny.PAD, eos_token_id=tiny.EOS)
    made.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    return made


def test_every_command_loads_it_and_eval_answers_as_generate_does(model, tmp_path):
    (tmp_path / "words.json").write_text(json.dumps(tiny.WORDS))
    (tmp_path / "corpus.txt").write_text("\n".join(tiny.CORPUS))
    given = ["--model", "model", "--dtype", "float32"]
    assert main(["fit", *given, "--words=words.json", "--corpus=corpus.txt", "-o", "space"]) == 0
    given += ["--space", "space"]
    assert main(["ask", "Why?", *given, "--max-new-tokens", "3"]) == 0
    (tmp_path / "log.jsonl").write_text('{"prompt": "Why?", "response": "So."}')
    assert main(["score", "log.jsonl", *given]) == 0

    questions = ["Why?", "And why is that so?", "Who says?"]
    (tmp_path / "q.jsonl").write_text("\n".join(json.dumps({"question": q}) for q in questions))
    settings = {"space": "space", "dtype": "float32", "max_new_tokens": 6, "batch_size": 2}
    evaluation.run("model", "q.jsonl", "run", **settings)
    lens = attach(model, tiny.tokenizer(), space=Space.load("space"))
    for record in map(json.loads, (tmp_path / "run" / "answers.jsonl").read_text().splitlines()):
        prompt = tiny.batch(f"user: {record['question']}<eos>\nassistant: ")
        model.generate(**prompt, max_new_tokens=6, do_sample=False)
        assert record["token_ids"] == lens.last[0].token_ids.tolist()
        assert record["score"] == pytest.approx(lens.last[0].score, rel=1e-3)


def test_an_adapter_of_it_loads(model):
    base = load_model("model", dtype="float32", device="cpu")
    adapted = tiny.with_adapters(base, targets=["q_proj"])
    adapted.save_pretrained("adapter", selected_adapters=["default"])
    loaded, inputs = load_model("adapter", dtype="float32", device="cpu"), tiny.batch("Why?")
    torch.testing.assert_close(loaded(**inputs).logits, adapted(**inputs).logits)
    assert not torch.allclose(loaded(**inputs).logits, model(**inputs).logits, atol=1e-3)


def test_a_model_that_generates_no_text_is_refused_by_its_type(tmp_path):
    tf.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is of the type 'vit'; only decoder-only"):
        load_model(str(tmp_path))


def test_device_auto_leaves_the_places_to_accelerate(cache, tmp_path, monkeypatch, capsys):
    """It is given a machine whose second device is the disk."""
    monkeypatch.chdir(tmp_path)
    tiny.model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    spread, load = [], tf.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(kind, name, device_map=None, **options):
        assert device_map == "auto"
        places = {"model": "cpu", "lm_head": "disk"}
        spread.append(load(kind, name, device_map=places, offload_folder="offload", **options))
        return spread[-1]

    (tmp_path / "words.json").write_text(json.dumps(tiny.WORDS))
    (tmp_path / "corpus.txt").write_text("\n".join(tiny.CORPUS))

    def score(*device):
        shutil.rmtree(cache, ignore_errors=True)
        given = ["--model", "model", "--dtype", "float32", *device]
        assert main(["fit", *given, "--words=words.json", "--corpus=corpus.txt", "-o", "s"]) == 0
        assert main(["ask", "Why?", *given, "--space=s", "--max-new-tokens=3", "--json"]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])["score"]

    want = score("--device", "cpu")
    assert score("--device", "auto") == pytest.approx(want, rel=1e-3)
    monkeypatch.setattr(tf.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))
    assert score("--device", "auto") == pytest.approx(want, rel=1e-3)
    assert [one.lm_head.weight.is_meta for one in spread] == [True, True]


def test_a_model_that_does_not_fit_is_pointed_to_device_auto(model, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(tf.PreTrainedModel, "to", too_large)
    with pytest.raises(RuntimeError, match=r"does not fit on cpu\. With --device auto"):
        load_model("model", device="cpu")


@pytest.mark.parametrize(
    ("name", "has_bfloat16", "command", "dtype"),
    [
        ("llama", False, "ask Why?", torch.float16),
        ("llama", False, "ask Why? --dtype float32", torch.float32),
        ("llama", False, "fit", torch.float32),
        ("gemma3", False, "ask Why?", torch.float32),
        ("llama", True, "ask Why?", torch.bfloat16),
    ],
)
def test_a_gpu_without_bfloat16_answers_in_float16(
    name, has_bfloat16, command, dtype, tmp_path, monkeypatch
):
    def moved(model, place):
        raise SystemExit((model.dtype, place.type))

    tiny.model(name).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("ulens_fast.cli.fit.tokenize_words", lambda *_: None)
    monkeypatch.setattr("ulens_fast.models.loading.default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    monkeypatch.setattr(tf.PreTrainedModel, "to", moved)
    with pytest.raises(SystemExit) as stopped:
        main([*command.split(), "--model", str(tmp_path)])
    assert stopped.value.code == (dtype, "cuda")
