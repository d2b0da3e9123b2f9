"""SmolLM2-135M-Instruct and GPT-2, in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import oracle
from tests.support.policies import lenient_policy
from ulens_fast import Space, attach
from ulens_fast.core.thinking import ThinkingFinder
from ulens_fast.fitting import fit
from ulens_fast.fitting.corpus import read_corpus
from ulens_fast.fitting.words import read_words

pytestmark = pytest.mark.hub
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def real(request):
    tokenizer = AutoTokenizer.from_pretrained(request.param, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32), tokenizer


@pytest.fixture
def no_fitting(monkeypatch):
    monkeypatch.setattr(
        fit, "fit_directions", lambda *_: pytest.fail("the bundled space was missed")
    )


@pytest.mark.parametrize("do_sample", [False, True])
def test_the_main_job_equals_teacher_forcing(real, do_sample, no_fitting):
    model, tokenizer = real
    texts = ["Hello there", "The capital of the small country of Bhutan is"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")

    def generate():
        torch.manual_seed(0)
        return model.generate(**inputs, max_new_tokens=12, do_sample=do_sample)

    plain, prompts = generate(), oracle.unpadded(inputs)
    with attach(model) as lens:
        assert torch.equal(generate(), plain)
        scored = lens.score(prompts, [trace.token_ids for trace in lens.last])
    assert lens.think_end is None
    assert lens.space.block == {30: 19, 12: 7}[model.config.num_hidden_layers]
    for trace, prompt in zip(lens.last + scored, prompts * 2, strict=True):
        oracle.assert_teacher_forced(trace, model, lens.space, prompt, tolerance=5e-4)
        assert "".join(trace.tokens) == tokenizer.decode(trace.token_ids)


def test_fast_fit_is_close_to_exact(real):
    """A reduced word list and corpus. benchmarks/fit_quality.py takes the whole list."""
    words = {
        name: {side: listed[:8] for side, listed in sides.items()}
        for name, sides in read_words(None).items()
    }
    corpus = read_corpus(None)[:2]
    fast, exact = (Space.fit(*real, words=words, corpus=corpus, exact=e) for e in (False, True))
    assert 0.99 <= oracle.lowest_cosine(fast, exact.basis) < 1 - 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_default_model_needs_no_fit(dtype, no_fitting):
    from ulens_fast.cli.options import DEFAULT_MODEL

    lens = attach(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype))
    assert lens.space.provenance["model"] == DEFAULT_MODEL


def test_smollm3s_marker_is_found():
    from ulens_fast.core.thinking import find_marker

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")
    assert find_marker("auto", tokenizer, len(tokenizer)).ids == (128003,)


def test_granites_marker_is_found_in_its_ordinary_tokens():
    tokenizer = AutoTokenizer.from_pretrained("ibm-granite/granite-3.3-2b-instruct")
    finder = ThinkingFinder("auto", tokenizer, len(tokenizer))
    chat = [{"role": "user", "content": "Why?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, thinking=True)
    answer = tokenizer.encode("<think>abc.</think><response>So</response>")
    end = finder.find(prompt["input_ids"], answer).steps
    assert [tokenizer.decode(token) for token in answer[end - 3 : end]] == [".</", "think", "><"]
    assert finder.response(prompt["input_ids"], answer) == "<response>So</response>"
    assert not finder.find(prompt["input_ids"], tokenizer.encode("So")).opened


def test_a_policy_accepts_no_row_that_this_tokenizers_default_padding_spoils():
    model, tokenizer = (
        kind.from_pretrained(SMOL) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    chats = [[{"role": "user", "content": f"Capital of {c}?"}] for c in ("Peru", "Burkina Faso")]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    with attach(model, tokenizer) as lens:
        inputs = tokenizer.apply_chat_template(chats, **options)
        model.generate(**inputs, max_new_tokens=24)
        assert [lenient_policy().decide(trace).reason for trace in lens.last] == ["padded", None]
        tokens = list(lens.stream(inputs["input_ids"][1:], max_new_tokens=24))
    assert "".join(token.text for token in tokens) + "<|im_end|>" == "".join(lens.last[0].tokens)
