"""`attach` on a `Llama`, and the commands on a GGUF file."""

import contextlib
import json
import re
import runpy
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest
import torch
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from transformers import AutoModelForCausalLM

from tests.support import scripted, tiny
from tests.support.groundings import random_grounding
from tests.support.llama_cpp.convert import SOURCE, converted
from tests.support.subjects import retrained_copy
from ulens_fast import Grounding, Policy, Space, Trace, UnsupportedModelError, attach, evaluation
from ulens_fast.cli import main
from ulens_fast.core.identity import Identity, why_differ
from ulens_fast.engines.hf import grounding_fit
from ulens_fast.engines.llama_cpp import loading, tap
from ulens_fast.engines.llama_cpp.loading import GgufTokenizer
from ulens_fast.files.formats import unpack_floats
from ulens_fast.fitting.stored import BUNDLED
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.identity import identity_of, name_of
from ulens_fast.models.patch import Patch
from ulens_fast.ops import no_extension


def load(path, **options):
    threads = {"n_threads": 1, "n_threads_batch": 1}
    exact = {"type_k": 0, "type_v": 0}  # a cache in float32
    return llama_cpp.Llama(path, **{"n_ctx": 128, "verbose": False, **threads, **exact, **options})


@pytest.fixture(params=["llama", "smollm3"])
def subject(request):
    """The first is read through layer inputs, and the second through the callback."""
    return request.getfixturevalue(request.param)


def complete(subject, llm, prompt, **options):
    """The trace, once it has been compared with a teacher-forced pass."""
    [choice] = llm.create_completion(prompt, **{"temperature": 0, **options})["choices"]
    [trace] = subject.attached.last
    want = subject.trace(subject.prompt(prompt, False), trace.token_ids)
    np.testing.assert_allclose(trace.alignment, want.alignment, 0, 1e-4)
    assert choice["ulens"]["score"] == trace.score == pytest.approx(want.score, rel=1e-3)
    return trace


def attached(subject, llm=None, **options):
    llm = llm or load(subject.gguf, **options)
    subject.attached = attach(llm, space=subject.space)
    return llm


def test_the_manuals_example(smol):
    page = (Path(__file__).parents[3] / "docs" / "serving.md").read_text("utf-8")
    [code] = [c for c in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "Llama(" in c]
    names = {}
    exec(code.replace("model.gguf", smol.gguf).replace("space.safetensors", smol.space), names)
    assert names["reply"]["choices"][0]["ulens"]["score"] == names["lens"].last[0].score > 0


# With the settings that llama.cpp takes for granted.
ARCHITECTURES = {
    **{name: {} for name in ("qwen3", "granite", "mixtral", "bloom")},
    "gemma3": {"query_pre_attn_scalar": 16, "layer_types": ["sliding_attention"] * tiny.DEPTH},
    "qwen3.5": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
        }
    },
    "gpt2": {"n_ctx": 128, "n_positions": 128},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_other_architectures(name, tmp_path):
    tokenizer, space = scripted.tokenizer(), tiny.space()
    words = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = tiny.model(name, **words, **ARCHITECTURES[name])
    model.save_pretrained(tmp_path / "model"), tokenizer.save_pretrained(tmp_path / "model")
    lens = attach(
        llm := load(
            converted(
                tmp_path / "model", tmp_path / "m.gguf", "f32", *["--no-mtp"] * (name == "qwen3.5")
            )
        ),
        space=space,
    )
    forced = attach(model, tokenizer, space=space)
    for prompt in ("A prompt", "A prompt, and more", "A prompt"):
        llm(prompt, max_tokens=4, temperature=0)
        [want] = forced.score([tokenizer.encode(prompt)], [lens.last[0].token_ids.tolist()])
        np.testing.assert_allclose(lens.last[0].alignment, want.alignment, 0, 1e-3)
        assert lens.last[0].score == pytest.approx(want.score, rel=1e-3)
    # The converter transposes or reorders the columns of the others' matrices.
    is_known = why_differ(Identity.of(want), Identity.of(lens.last[0])) is None
    assert is_known == (name not in ("gpt2", "qwen3.5"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call(llama, stream):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"const": 7}}}
    asked = {"tools": [tool], "tool_choice": tool, "temperature": 0, "stream": stream}
    reply = attached(llama).create_chat_completion([{"role": "user", "content": "2"}], **asked)
    [choice] = (list(reply)[-1] if stream else reply)["choices"]
    assert (choice["finish_reason"], choice["ulens"]["flags"]) == ("tool_calls", ["forced"])
    assert choice["ulens"]["score"] == llama.attached.last[0].score


def test_a_prompt_in_many_batches_and_parts(subject):
    complete(subject, attached(subject, n_batch=16, n_ubatch=4), "abcdefg " * 5 + "abcde 1")


def test_without_the_extension(subject, monkeypatch):
    monkeypatch.setattr(tap, "native", no_extension)
    llm = load(subject.gguf, n_batch=8, n_ubatch=3)
    subject.attached = attach(llm, space=subject.space, backend="torch")
    complete(subject, llm, "A prompt that takes several batches.", max_tokens=4)


def test_every_kind_of_cache_hit(subject):
    llm = load(subject.gguf)
    llm.create_completion("Say 2", max_tokens=1)  # whose step nothing read
    attached(subject, llm)
    for prompt, length in [("Say 2", 1), ("Say 2", 9), ("Say 2", 9), ("Say 1", 9), ("Go 2", 9)]:
        complete(subject, llm, prompt, max_tokens=length)
    llm.set_cache(llama_cpp.LlamaRAMCache())
    for prompt in ("A long prompt 1", "Other 2", "A long prompt 1"):
        complete(subject, llm, prompt)


def test_speculation(subject):
    llm = attached(subject, draft_model=LlamaPromptLookupDecoding(1, 4))
    evaluate, sizes = llm.eval, []
    llm.eval = lambda tokens: (sizes.append(len(tokens)), evaluate(tokens))
    trace = complete(subject, llm, "No, X hm</think>Y. Say 2")
    assert max(sizes[1:]) > 1
    assert len(sizes) < len(trace)  # so some drafts were right
    assert complete(subject, llm, "m</think>X<eos>1", max_tokens=4).thinking_steps == 4


def test_an_end_token_among_the_drafts_does_not_finish_an_answer(llama):
    llm = attached(llama, draft_model=lambda _: np.array([llama.tokenizer.eos_token_id]))
    llm.create_chat_completion([{"role": "user", "content": "2"}], max_tokens=3, temperature=0)
    assert llama.attached.last[0].finish_reason == "length"


def test_what_was_evaluated_before_attach_stays(subject):
    prompt, llm = subject.prompt("A prompt 2", False), load(subject.gguf, logits_all=True)
    llm.eval(prompt)
    want = llm.scores[len(prompt) - 1].copy()
    llm.n_tokens -= 1
    attached(subject, llm).eval(prompt[-1:])
    np.testing.assert_allclose(llm.scores[len(prompt) - 1], want, 0, 1e-4)


def test_an_adapter_stays_and_has_no_space_of_its_own(smollm3, tmp_path, monkeypatch):
    adapted = tiny.with_adapters(AutoModelForCausalLM.from_pretrained(smollm3.name), ["o_proj"])
    adapted.save_pretrained(tmp_path, selected_adapters=["default"])
    monkeypatch.syspath_prepend(SOURCE)
    arguments = [str(tmp_path), "--base", smollm3.name, "--outfile", str(tmp_path / "lora.gguf")]
    monkeypatch.setattr("sys.argv", ["convert", *arguments])
    runpy.run_path(str(SOURCE / "convert_lora_to_gguf.py"), run_name="__main__")
    llm = load(smollm3.gguf, lora_path=str(tmp_path / "lora.gguf"))
    with pytest.raises(ValueError, match="adapter; pass space="):
        attach(llm)
    with attach(llm, space=smollm3.space) as lens:
        llm.create_completion("Say 2", max_tokens=3, temperature=0)
    given = [smollm3.prompt("Say 2", False)], [lens.last[0].token_ids.tolist()]
    [want] = attach(adapted, smollm3.tokenizer, space=smollm3.space).score(*given)
    np.testing.assert_allclose(lens.last[0].alignment, want.alignment, 0, 1e-4)
    assert abs(want.alignment - smollm3.lens.score(*given)[0].alignment).max() > 1e-3


def test_each_sampler_is_judged_and_named(llama):
    llm, grammar = attached(llama), llama_cpp.LlamaGrammar.from_string

    def judged(prompt, **options):
        trace = complete(llama, llm, prompt, **options)
        return trace.overrides, trace.flags

    class Reverse:
        def __call__(self, ids, scores):
            return -scores

    assert judged("2", grammar=grammar('root ::= "No, OK"')) == ((), ())
    for penalty in (1, 1.05):
        asked = {"grammar": grammar('root ::= "Yes"'), "repeat_penalty": penalty}
        assert judged("2", **asked) == (("grammar",), ("forced",))
    assert judged("2", repeat_penalty=1.05) == ((), ())
    letters = {"grammar": grammar("root ::= .*"), "max_tokens": 4}
    assert judged("4", repeat_penalty=50, max_tokens=4) == (("penalty",), ())
    assert "penalty" in judged("4", repeat_penalty=50, **letters)[0]
    typical = {"typical_p": 0.01, "temperature": 1, "seed": 1, "max_tokens": 1, "top_k": 0}
    assert judged("#", **typical) == (("TypicalLogitsWarper",), ("forced",))
    own = {"logits_processor": llama_cpp.LogitsProcessorList([Reverse()]), "max_tokens": 1}
    assert judged("2", **own, repeat_penalty=1.05)[0] == ("Reverse",)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("part", ["tap.Tap.state", "model.Recording.trace"])
def test_a_failure_to_score_costs_only_the_score(llama, monkeypatch, caplog, part, stream):
    llm = attached(llama)
    monkeypatch.setattr(f"ulens_fast.engines.llama_cpp.{part}", lambda *_: 1 / 0)
    reply = llm("2", temperature=0, stream=stream)
    choices = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
    assert ("".join(choice["text"] for choice in choices), choices[-1]["ulens"]) == ("No, OK", None)
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(RuntimeError, match="There are no traces"):
        _ = llama.attached.last


def test_spans_leave_out_the_stop_string(llama):
    trace = complete(llama, attached(llama), "2", stop=["OK"])
    for same in (trace, Trace.from_dict(trace.to_dict())):
        assert [span.text for span in same.spans("word")] == ["No"]


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_a_file_in_half_precision_is_its_checkpoint(smol, worded, tmp_path, kind):
    model, _ = worded
    model.save_pretrained(tmp_path), smol.tokenizer.save_pretrained(tmp_path)
    file = loading.identity_of_llama(load(converted(tmp_path, tmp_path / "m.gguf", kind)))
    assert why_differ(identity_of(Anatomy.of(model)), file) is None
    assert why_differ(Identity(smol.weights, "none"), file)


def test_a_quantized_cache_is_another_quantization(llama):
    llm = attached(llama, type_k=8, type_v=8, flash_attn=True)
    assert llm("2", max_tokens=1)["choices"][0]["ulens"]["quantization"] == "none+kv-q8_0"


def test_every_part_of_a_split_file_counts(tmp_path):
    import gguf as format_

    def weights(last):
        writer = format_.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=1)
        writer.add_tensor("blk.0.attn_q.weight", np.ones((4, 8), np.float32))
        writer.add_tensor("blk.0.attn_v.weight", np.full((4, 8), last, np.float16))
        writer.write_header_to_file(), writer.write_kv_data_to_file()
        writer.write_tensors_to_file(), writer.close()
        llm = SimpleNamespace(model_path=str(tmp_path / "m-00001-of-00002.gguf"), lora_path=None)
        files = list(loading._files_of(llm))
        assert len(files) == 2
        tensors = dict(pair for file in files for pair in loading._tensors_in(file))
        assert tensors["blk.0.attn_v.weight"].equal(torch.full((4, 8), last, dtype=torch.float16))
        return name_of(tensors, 1), loading.earlier_digest_of_llama(llm)

    assert all(ours != theirs for ours, theirs in zip(weights(1), weights(-1), strict=True))


def test_an_abandoned_stream_and_a_stopping_criterion_abort(llama):
    seen, llm = [], load(llama.gguf)
    lens = attach(llm, space=llama.space, on_trace=seen.append)
    chunks = llm.create_chat_completion([{"role": "user", "content": "4"}], stream=True, seed=0)
    next(chunks), next(chunks)
    with pytest.raises(RuntimeError, match="unfinished"):
        _ = lens.last
    chunks.close()
    assert [trace.finish_reason for trace in lens.last] == ["aborted"]
    llm(
        "4",
        temperature=0,
        stopping_criteria=llama_cpp.StoppingCriteriaList([lambda ids, _: len(ids) > 3]),
    )
    assert [(len(trace), trace.finish_reason) for trace in seen[1:]] == [(3, "aborted")]


def test_last_is_never_that_of_another_call(llama):
    llm = attached(llama)
    llm("2", temperature=0)
    thread = threading.Thread(target=llm, args=["1"], kwargs={"temperature": 0})
    thread.start(), thread.join()
    assert llama.attached.last[0].readout_at == "prompt_end"
    for call in (lambda: llm("a" * 200 + "b" * 200), lambda: next(llm.generate([5, 6]))):
        llm("2", temperature=0)
        with contextlib.suppress(ValueError):
            call()
        with pytest.raises(RuntimeError, match="There are no traces"):
            _ = llama.attached.last


def test_an_answer_made_of_several_completions_has_no_object(llama):
    def handler(*, llama, **_):
        llama.create_completion("1", temperature=0)
        return llama.create_completion("2", temperature=0)

    llm = attached(llama, chat_handler=handler)
    assert llm.create_chat_completion([])["choices"][0]["ulens"] is None
    assert len(llama.attached.last) == 2


def test_detach_waits_for_a_stream_and_then_leaves_nothing(subject):
    llm = attached(subject)
    with pytest.raises(RuntimeError, match="already attached"):
        attached(subject, llm)
    chunks = llm("Say 2", stream=True, temperature=0)
    next(chunks)
    subject.attached.detach()
    assert list(chunks)[-1]["choices"][0]["ulens"]["score"] == subject.attached.last[0].score
    assert "ulens" not in llm("Say 1")["choices"][0]
    assert not [name for name, value in vars(llm).items() if isinstance(value, Patch)]
    complete(subject, attached(subject, llm), "Say 1")
    llm.close()
    subject.attached.detach()


def test_what_cannot_be_read_is_refused_and_the_model_still_runs(subject):
    llm = load(subject.gguf)
    for space, message in [
        (tiny.space(), "width 32, but the model has 128"),
        (tiny.space(scripted.WIDTH, scripted.DEPTH - 1), "its last block"),
    ]:
        with pytest.raises(ValueError, match=message):
            attach(llm, space=space)
    with pytest.raises(UnsupportedModelError, match="embedding=True"):
        attach(load(subject.gguf, embedding=True), space=subject.space)
    assert llm("2", temperature=0)["choices"][0]["text"] == "No, OK"


def test_a_graph_without_the_node_is_refused(smollm3):
    llm = load(smollm3.gguf)
    with pytest.raises(UnsupportedModelError, match=r"smollm3 does not have the nodes \['l_out-9"):
        tap.Tap(llm, [9])
    assert llm("2", temperature=0)["choices"][0]["text"] == "No, OK"


def test_each_listed_architecture_has_layer_inputs_in_the_source():
    assert llama_cpp.__version__ == tap.LAYER_INPUT_RELEASE
    names = dict(
        re.findall(r'\{ LLM_ARCH_(\w+), +"([\w-]+)"', (SOURCE / "src/llama-arch.cpp").read_text())
    )
    made = re.findall(
        r"case LLM_ARCH_(\w+):\s+return new (\w+)\(", (SOURCE / "src/llama-model.cpp").read_text()
    )
    sources = [path.read_text() for path in (SOURCE / "src/models").glob("*.cpp")]
    having = {
        names.get(name)
        for name, kind in made
        for text in sources
        if f"{kind}::build_arch_graph" in text and "res->t_layer_inp[il] = " in text
    }
    assert "smollm3" in names.values()
    assert "smollm3" not in having >= set(tap.LAYER_INPUT)


def test_the_files_tokenizer_is_the_models(smol):
    ours, theirs = GgufTokenizer.load(smol.gguf), smol.tokenizer
    chat = [{"role": "user", "content": "Größe 😀 <|im_end|>" + "-" * 70}]
    ids = ours.apply_chat_template(chat, add_generation_prompt=True)
    assert ids == smol.prompt(chat[0]["content"], True)
    for skip in (False, True):
        assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)
    assert ours.decode([-7, *ids, 2**30]) == ours.decode(ids)


def test_a_policy_does_not_pass_between_quantizations(smol, smol_q8):
    traces = []
    for path in (smol.gguf, smol_q8):
        attach(llm := load(path), space=smol.space, on_trace=traces.append)
        llm("1, 2, 3,", stop=["5"], temperature=0)
    assert [trace.quantization for trace in traces] == ["none", "gguf-Q8_0-8.51bpw"]
    for fitted, other in (traces, traces[::-1]):
        policy = Policy.fit([fitted], defer=0.1)
        assert policy.accepts(fitted)
        with pytest.raises(ValueError, match="its quantization is"):
            policy.decide(other)


@pytest.fixture(scope="module")
def worded(smol, tmp_path_factory):
    """A tiny model with real words, as a fit needs, and its file, alone in a folder."""
    model = tiny.model(
        vocab_size=len(smol.tokenizer), bos_token_id=1, eos_token_id=2, pad_token_id=2
    )
    model.save_pretrained(folder := tmp_path_factory.mktemp("worded"))
    smol.tokenizer.save_pretrained(folder)
    return model, converted(folder, tmp_path_factory.mktemp("alone") / "model.gguf", "f32")


def test_the_space_is_fitted_from_the_file_once(smol, worded, tmp_path, monkeypatch):
    model, path = worded
    monkeypatch.setattr("ulens_fast.models.loading.fast_dtype", lambda _: torch.float32)
    fit = ["fit", "--model", path, "-o", str(tmp_path / "space"), "--reference", "--limit", "12"]
    assert main([*fit, "--max-new-tokens", "4"]) == 0
    space = Space.load(tmp_path / "space")
    assert (space.basis * Space.fit(model, smol.tokenizer).basis).sum(0).min() > 0.999
    assert attach(load(path)).space.id == space.id
    monkeypatch.setattr("ulens_fast.engines.llama_cpp.model.load_model", None)
    lens = attach(llm := load(str(shutil.copy(path, tmp_path / "moved.gguf"))))
    llm("Hi", max_tokens=3, temperature=0)
    assert lens.space.id == space.id
    assert 0 <= lens.last[0].percentile <= 1


def test_a_file_that_transformers_cannot_unpack_says_what_to_do(tmp_path, capsys):
    (tmp_path / "odd.gguf").write_bytes(b"GGUF, or so it says")
    assert main(["fit", "--model", str(tmp_path / "odd.gguf")]) == 1
    assert "Fit one on the original model" in capsys.readouterr().err
    assert main(["ask", "Hi", "--model", str(tmp_path / "odd.gguf")]) == 1
    assert "odd.gguf" in capsys.readouterr().err


def test_ask(subject, capsys):
    ask = ["ask", "Say 1", "--model", subject.gguf, "--space", subject.space]
    assert main([*ask, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    want = subject.trace(subject.prompt("Say 1", True), result["trace"]["token_ids"])
    assert (result["answer"], result["score"]) == ("Yes", pytest.approx(want.score, rel=1e-3))
    assert main([*ask, "--seed", "1", "--max-new-tokens", "2"]) == 0
    assert capsys.readouterr().out.startswith("<think>h")
    for option, message in [
        ("--steer=ambiguity=0.1", "cannot be steered"),
        ("--dtype=float16", "no revision or"),
    ]:
        assert main([*ask, option]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("loaded", [False, True])
def test_eval_resumes_and_sees_other_weights(llama, tmp_path, loaded):
    rows = [{"question": f"{n} say {n % 2 + 1}", "answer": "Yes"} for n in range(4)]
    (data := tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    path, answers = (
        str(shutil.copy(llama.gguf, tmp_path / "m.gguf")),
        tmp_path / "run/answers.jsonl",
    )

    def run():
        model = load(path) if loaded else path
        evaluation.run(model, data, tmp_path / "run", space=llama.space, instruction="")
        return [json.loads(line) for line in answers.read_text().splitlines()]

    run()
    answers.write_text("".join(answers.read_text().splitlines(True)[:2]))
    wrong = {record["question"]: record["wrong"] for record in run()}
    assert wrong == {row["question"]: row["question"].endswith("2") for row in rows}
    for record in run():
        want = llama.trace(llama.prompt(record["question"], True), record["token_ids"])
        assert record["baselines"] == pytest.approx(want.baselines, rel=2e-3)
        state = torch.tensor(unpack_floats(record["state"]))
        alignment = state / state.norm() @ llama.lens.space.basis
        np.testing.assert_allclose(alignment, want.readout_alignment, 0, 1e-3)
    Path(converted(retrained_copy(llama), tmp_path / "next.gguf", "f32")).replace(path)
    with pytest.raises(ValueError, match="its weights are"):
        run()


def test_a_quantized_file_gets_a_grounding_of_its_own_and_is_unpacked_once(
    smol, smol_q8, monkeypatch
):
    fits = []

    def fit(anatomy, _tokenizer, _think_end, weights, _progress):
        fits.append(random_grounding(anatomy.model, smol.lens.space.block))
        assert fits[-1].weights == weights
        return fits[-1]

    monkeypatch.setattr(grounding_fit, "_fit", fit)
    original = Grounding.load(BUNDLED / "groundings" / "SmolLM2-135M-Instruct.safetensors")
    with pytest.raises(ValueError, match="allow_weights"):
        attach(load(smol_q8), space=smol.space, grounding=original)
    assert attach(load(smol.gguf), space=smol.space, grounding=True).grounding.id == original.id
    for grounding in (True, True, None):
        llm = load(smol_q8)
        lens = attach(llm, space=smol.space, grounding=grounding or fits[0])
        [choice] = llm.create_completion("Hi", max_tokens=2)["choices"]
        assert choice["ulens"]["grounding_id"] == lens.grounding.id == fits[0].id
    assert len(fits) == 1
