"""Real chat templates: a logged answer scores as it did live, and no message is lost."""

import datetime
import json

import pytest
import tokenizers
import torch
import transformers as tf

from tests.support import templates, tiny
from tests.support.made_up import write
from ulens_fast import Trace, attach
from ulens_fast.cli import main
from ulens_fast.evaluation.questions import Chat, Prompter, request_fields
from ulens_fast.models.chat import TemplatedChat


def said(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, USER = said("system", "Be brief."), said("user", "Weather?")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "sky", "description": "Look", "parameters": PARAMETERS},
    }
]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "sky", "arguments": {"city": "Liège"}},
}
LOGGED_CALL = {**CALL, "function": {"name": "sky", "arguments": json.dumps({"city": "Liège"})}}
RESULT = said("tool", "Rainy", tool_call_id="abcdefghi")
NO_THINKING = {"enable_thinking": False}
HERMES = '<tool_call>\n{"name": "sky", "arguments": {"city": "Liège"}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HARMONY_CALL = ' to=functions.sky<|channel|>commentary json<|message|>{"city": "Liège"}<|call|>'
ENDS = {
    "qwen": ["<|im_end|>"],
    "smol": ["<|im_end|>"],
    "llam": ["<|eot_id|>"],
    "gpto": ["<|return|>", "<|call|>"],
    "glm4": ["<|user|>", "<|observation|>"],
    "gemm": ["<end_of_turn>"],
    "phi3": ["<|end|>"],
    "deep": ["<\uff5cend▁of▁sentence\uff5c>"],
    "mist": [],
}
CALLED = {"response": None, "tool_calls": [LOGGED_CALL]}
THOUGHT = {"reasoning": "Hm.", "response": "Rain."}
# A template, what the model generated, the log's account of that, and the template's options.
ANSWERS = [
    ("smollm2", "Rain. <|im_end|>", {"response": "Rain. "}, {}),
    ("smollm2", "Rain.<|im_end|>", {"response": "Rain.<|im_end|>\n"}, {}),
    ("gemma3", "Rain.\n<end_of_turn>", {"response": "Rain.\n"}, {}),
    ("phi3", "Rain.<|end|>", {"response": "Rain."}, {}),
    ("llama3_1_v2", "Rain.<|eot_id|>", {"response": "Rain."}, {}),
    ("mistral_nemo", "Rain.<eos>", {"response": "Rain."}, {}),
    ("qwen2_5", f"{HERMES}<|im_end|>", CALLED, {}),
    ("qwen2_5", f"So:\n{HERMES}<|im_end|>", {**CALLED, "response": "So:"}, {}),
    ("qwen2_5", f"{HERMES}<|im_end|>", {**CALLED, "response": HERMES}, {}),
    ("qwen3", "Rain.<|im_end|>", {"response": "Rain."}, NO_THINKING),
    ("qwen3", "<think>\nHm.\n</think>\n\nRain.<|im_end|>", THOUGHT, {}),
    ("qwen3", "<think>Hm.</think>Rain.<|im_end|>", {"response": "<think>Hm.</think>Rain."}, {}),
    ("qwen3", f"<think>\nHm.\n</think>\n\n{HERMES}<|im_end|>", {**THOUGHT, **CALLED}, {}),
    ("qwen3", "<think>\nHm.", {"reasoning": "Hm.", "response": None, "status": "incomplete"}, {}),
    ("qwen3", "<think>\nHm.\n</think>\n\nRain.", {**THOUGHT, "done_reason": "length"}, {}),
    ("qwen3_thinking_2507", "Hm.\n</think>\n\nRain.<|im_end|>", THOUGHT, {}),
    ("llama3_1", '{"name": "sky", "parameters": {"city": "Liège"}}<|eot_id|>', CALLED, {}),
    ("gptoss", HARMONY_CALL, CALLED, {}),
    ("gptoss", ANALYSIS + HARMONY_CALL, {**THOUGHT, **CALLED}, {}),
    ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>Rain.<|return|>", THOUGHT, {}),
    ("glm4moe", "\n<think>Hm.</think>\nRain.<|user|>", THOUGHT, {}),
    (
        "glm4_7",
        "<tool_call>sky<arg_key>city</arg_key><arg_value>Liège</arg_value></tool_call>"
        "<|observation|>",
        CALLED,
        NO_THINKING,
    ),
    (
        "deepseek_r1_distill",
        f"Hm.\n</think>\n\nRain.{ENDS['deep'][0]}",
        {"reasoning": "Hm.\n", "response": "\n\nRain."},
        {},
    ),
]


@pytest.fixture
def served(tmp_path, monkeypatch, capsys):
    """Saves a model for a tokenizer, and gives it with a function that runs `score` on rows."""
    monkeypatch.chdir(tmp_path)

    def make(tokenizer, ends=()):
        model = tiny.model(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id)
        model.generation_config.update(
            pad_token_id=tokenizer.pad_token_id,
            eos_token_id=[tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(ends))],
        )
        model.save_pretrained("model")
        tokenizer.save_pretrained("model")
        tiny.space().save("space")
        return model, score

    def score(rows, *options):
        write("log.jsonl", rows)
        capsys.readouterr()
        read = ["--model", "model", "--space", "space", "--dtype", "float32", "--device", "cpu"]
        status, printed = (
            main(["score", "log.jsonl", "--trace", *read, *options]),
            capsys.readouterr(),
        )
        assert status == 0, printed.err
        return [Trace.from_dict(json.loads(line)["trace"]) for line in printed.out.splitlines()]

    return make


def live(model, tokenizer, prompt, generated):
    """The trace of `generate`, made to write these tokens."""
    with attach(model, tokenizer, space=tiny.space()) as lens:
        model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=len(generated) + (generated[-1] in model.generation_config.eos_token_id),
            prefix_allowed_tokens_fn=lambda _, ids: [generated[len(ids) - len(prompt)]],
        )
    return lens.last[0]


def assert_as_live(logged, trace):
    assert logged.token_ids.tolist() == trace.token_ids.tolist()
    assert (logged.finish_reason, logged.readout_at) == (trace.finish_reason, trace.readout_at)
    assert logged.entropy == pytest.approx(trace.entropy, abs=1e-4)
    assert logged.score == pytest.approx(trace.score, rel=1e-3)


@pytest.mark.parametrize(("name", "generated", "answer", "options"), ANSWERS)
def test_a_logged_answer_scores_as_it_did_live(served, name, generated, answer, options):
    tokenizer = templates.tokenizer(name)
    model, score = served(tokenizer, ENDS[name[:4]])
    earlier = [said("user", "Hello"), said("assistant", "Hi")]
    tools = TOOLS if "tool_calls" in answer else None
    prompt = tokenizer.apply_chat_template(
        [SYSTEM, *earlier, USER], tools, add_generation_prompt=True, return_dict=False, **options
    )
    trace = live(model, tokenizer, prompt, tokenizer.encode(generated))

    common = {"tools": tools, "chat_template_kwargs": options}
    columns = {"system": SYSTEM["content"], "history": earlier, "prompt": USER["content"]}
    last = said("assistant", answer["response"], **answer)
    rows = [{**columns, **answer, **common}, {"messages": [SYSTEM, *earlier, USER, last], **common}]
    for logged in score(rows):
        assert_as_live(logged, trace)


def test_a_raw_answer_scores_as_it_did_live(served):
    tokenizer = templates.tokenizer("gemma3")
    model, score = served(tokenizer, ["<end_of_turn>"])
    templated = tokenizer.apply_chat_template([USER], add_generation_prompt=True, tokenize=False)
    for prompt, ending, more in [
        (templated, "<end_of_turn>", {"finish_reason": "stop"}),
        ("Weather:", "<eos>", {}),
        ("Weather:", "", {"finish_reason": "length"}),
    ]:
        [logged] = score([{"prompt": prompt, "response": " Rain.", **more}], "--raw")
        generated = tokenizer.encode(f" Rain.{ending}")
        assert_as_live(logged, live(model, tokenizer, tokenizer.encode(prompt), generated))


def test_a_stop_string_is_scored_in_place_of_the_end_token(served):
    _, score = served(tiny.tokenizer())
    row = {"prompt": "a", "finish_reason": "stop", "stop_reason": "\nQ"}
    said_it, empty = score([{**row, "response": "b"}, {**row, "response": ""}])
    assert (said_it.tokens, said_it.finish_reason) == (["b", "\n", "Q"], "stop")
    assert "empty" in empty.flags


def test_an_answer_that_quotes_its_end_token_is_whole(served):
    tokenizer = templates.tokenizer("smollm2")
    _, score = served(tokenizer, ["<|im_end|>"])
    text, end = "It is <|im_end|> there.", tokenizer.convert_tokens_to_ids("<|im_end|>")
    rows = [{"prompt": "a", "response": text}, {"messages": [USER, said("assistant", text)]}]
    for logged in (*score(rows), *score(rows[:1], "--raw")):
        assert logged.token_ids.tolist()[:-1] == tiny.ids(text)  # one token for each byte
        assert logged.finish_reason == "stop"
    [logged] = score([{"prompt_ids": [1], "response_ids": [2, end, 3, end, tiny.PAD, tiny.EOS]}])
    assert logged.token_ids.tolist() == [2, end, 3, end]
    [logged] = score([{"prompt": "a", "response": "b<|im_end|>\n<|im_start|>"}])
    assert logged.token_ids.tolist() == [*tiny.ids("b"), end]


def sentencepiece(scheme, template):
    pieces = ["<pad>", "<eos>", "▁", "\n", *'[]:"/INSTQAabo', "▁a", "▁b", "▁A"]
    merges = [("▁", letter) for letter in "abA"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, merges)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme=scheme)
    backend.add_tokens(["<think>", "</think>"])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", chat_template=template
    )


TURNS = (
    "{% for m in messages %}{{ m.content + ('%s' if m.role == 'user' else '<eos>') }}{% endfor %}"
)
SPACED = (
    "{% for m in messages %}"
    "{{ m.content + ']' if m.role == 'user' else ' ' + m.content + '<eos>' }}{% endfor %}"
)


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize(
    ("template", "prompt", "response", "pieces"),
    [
        (TURNS.replace("%s", "\\n"), "Q", "ab a", ["a", "b", "▁a"]),
        (TURNS.replace("%s", "\\n"), "Q", "<think>a</think>b", ["<think>", "a", "</think>", "b"]),
        (None, "Q\n", "ab", ["a", "b"]),
        (None, "Q\n", " ab", ["▁a", "b"]),
        (None, 'Q: "', "ab", ["a", "b"]),
        # Decoding drops the space that these begin with, and vLLM puts it back.
        (SPACED, "Q", "ab", ["▁a", "b"]),
        (SPACED, "Q", " ab", ["▁a", "b"]),
        (None, "Q:", "ab", ["▁a", "b"]),
    ],
)
def test_sentencepiece_gives_the_tokens_that_were_generated(
    served, scheme, template, prompt, response, pieces
):
    tokenizer = sentencepiece(scheme, template)
    _, score = served(tokenizer)
    [logged] = score([{"prompt": prompt, "response": response}])
    assert tokenizer.convert_ids_to_tokens(logged.token_ids.tolist()) == [*pieces, "<eos>"]


CHATS = [
    [SYSTEM, USER],
    [said("developer", "Be brief."), USER],
    [USER, said("assistant", "Wet"), said("system", "Be brief."), said("user", "And?")],
    [USER, said("narrator", "Thunder"), said("user", "And?")],
    [USER, said("assistant", "Looking", tool_calls=[CALL]), RESULT],
    [USER, said("assistant", "", tool_calls=[CALL]), said("function", "Rainy", name="f")],
]


@pytest.mark.parametrize("name", templates.NAMES)
def test_a_message_is_shown_or_refused_and_a_whole_prompt_is_left_as_it_is(name):
    tokenizer = templates.tokenizer(name)
    for messages in CHATS:
        texts = [m["content"] for m in messages] + ["sky" for m in messages if "tool_calls" in m]
        try:
            plain = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception:
            plain = ""
        is_whole = all(text in plain for text in texts)
        try:
            shown = tokenizer.decode(TemplatedChat(tokenizer, messages, {}).ids)
        except ValueError:
            assert not is_whole
        else:
            assert all(text in shown for text in texts)
            assert shown == plain or not is_whole


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe", "gemma3", "phi3", "smolvlm"])
def test_a_developer_is_the_system_where_the_template_knows_none(name):
    tokenizer = templates.tokenizer(name)
    developer = TemplatedChat(tokenizer, [said("developer", SYSTEM["content"]), USER], {})
    assert SYSTEM["content"] in developer.text
    if name != "smolvlm":  # it prints any role, but only of a list of parts
        assert developer.ids == TemplatedChat(tokenizer, [SYSTEM, USER], {}).ids


def test_a_questions_tools_and_options_reach_the_template(capsys):
    tokenizer, today = templates.tokenizer("qwen3"), datetime.date.today()
    chat = Chat([USER], {"tools": TOOLS, **NO_THINKING})
    want = tokenizer.apply_chat_template(
        [USER], TOOLS, add_generation_prompt=True, return_dict=False, **NO_THINKING
    )
    assert Prompter(tokenizer, today).ids(chat) == want
    assert repr(chat) != repr(Chat([USER], {}))  # by which a run tells questions apart
    with pytest.raises(ValueError, match="sets it to True"):
        Prompter(tokenizer, today, {"enable_thinking": True}).ids(chat)
    with pytest.raises(ValueError, match="no place for a question's 'tools'"):
        Prompter(tokenizer, today, {}, "{question}").ids(chat)
    assert not capsys.readouterr().err
    prompter = Prompter(templates.tokenizer("smollm2"), today)
    assert prompter.ids(chat) == prompter.ids(chat) == prompter.ids([USER])
    assert capsys.readouterr().err.count("no place for 'tools'") == 1


def test_a_server_is_asked_in_openais_form():
    chat = Chat([USER, said("assistant", "", tool_calls=[CALL]), RESULT], {"tools": TOOLS, "a": 1})
    fields = request_fields(chat, NO_THINKING)
    [call] = fields["messages"][1]["tool_calls"]
    assert call["function"]["arguments"] == '{"city": "Liège"}'
    assert (fields["tools"], fields["chat_template_kwargs"]) == (TOOLS, {**NO_THINKING, "a": 1})
    assert request_fields([USER], {}) == {"messages": [USER]}


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("gptoss", {"tool_calls": [CALL, CALL]}, "drops tool calls"),
        ("llama3_1", {"tool_calls": [CALL], "response": "So:"}, "drops the 'assistant' message"),
        ("qwen2_5", {"history": [said("narrator", "Thunder")], "response": "a"}, "'Thunder'"),
        ("qwen3", {"tool_calls": [CALL]}, "enable_thinking"),
        ("deepseek_r1_distill", THOUGHT, "strips the reasoning"),
    ],
)
def test_what_a_template_would_lose_is_refused(served, name, row, message):
    _, score = served(templates.tokenizer(name))
    with pytest.raises(AssertionError, match=f"line 1: .*{message}"):
        score([{"prompt": "Weather?", **row}])
