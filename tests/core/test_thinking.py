"""The thinking is found in the decoded text, however its tags are spelled."""

import copy
import string

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import oracle, tiny
from ulens_fast import attach
from ulens_fast.core.thinking import ThinkingFinder
from ulens_fast.engines.hf.decoder import Decoder, Request, Sampling

PIECES = (".</", "</", "think", "><", ">\n\n", "<th")
THINKS = tiny.TEMPLATE + "{# <think></think> #}"
HARMONY = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>")
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


def tokenizer_with(*tokens, template=tiny.TEMPLATE):
    return tiny.tokenizer((*tiny.SPECIAL[:3], *tokens), template, PIECES)


def spelled(tokenizer, text):
    """The ids of a text in which ¦ stands around each token that is to be whole."""
    ids = []
    for part in text.split("¦"):
        ids += [256 + PIECES.index(part)] if part in PIECES else tokenizer.encode(part)
    return ids


@pytest.mark.parametrize(
    ("tokens", "template", "think_end"),
    [
        ((), THINKS, "auto"),
        ((), tiny.TEMPLATE, "auto"),
        ((), tiny.TEMPLATE, "</think>"),
        (("<tool_call>",), tiny.TEMPLATE + "<think>", "auto"),
        (("[THINK]", "[/THINK]"), tiny.TEMPLATE, "auto"),
    ],
)
@pytest.mark.parametrize(
    ("thought", "rest", "response"),
    [
        ("<think>ab¦.</¦think¦><", "b>So", "<b>So"),
        ("\n¦<th¦ink>ab¦</¦think¦>\n\n", "So </think>", "So </think>"),
        ("<think>ab</think>", "So", "So"),
    ],
)
def test_the_markers_last_token_is_the_one_that_completes_it(
    tokens, template, think_end, thought, rest, response
):
    model, tokenizer = tiny.model(), tokenizer_with(*tokens, template=template)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    thinking, prompt = spelled(tokenizer, thought), [1, 2]
    for answer in (thinking + tokenizer.encode(rest), thinking):
        with attach(model, tokenizer, space=tiny.space(), think_end=think_end) as lens:
            model.generate(
                torch.tensor([prompt]),
                max_new_tokens=len(answer),
                eos_token_id=-1,
                prefix_allowed_tokens_fn=lambda _, ids, answer=answer: [answer[len(ids) - 2]],
            )
            traces = [*lens.last, *lens.score([prompt], [answer])]
        for trace in traces:
            oracle.assert_teacher_forced(trace, model, lens.space, prompt, len(thinking) - 1)
    finder = ThinkingFinder(think_end, tokenizer, tiny.VOCABULARY)
    assert finder.response(prompt, thinking + tokenizer.encode(rest)) == response


def test_the_decoder_of_eval_keeps_the_state_that_read_such_a_marker():
    class Scripted(Sampling):
        def choose(self, scores, uniforms):
            return torch.tensor([next(script)])

    model, tokenizer = tiny.model(), tokenizer_with(template=THINKS)
    answer = spelled(tokenizer, "<think>a>b¦.</¦think¦><¦b>So")
    script = iter(answer)
    with attach(model, tokenizer, space=tiny.space()) as lens:
        decoder = Decoder(lens._attached(), Scripted(), [])
        [reply] = decoder.answer([Request([1], "", len(answer))], 1)
    oracle.assert_teacher_forced(reply.trace, model, lens.space, [1], 12)
    want = oracle.states(model, tiny.BLOCK, [1, *answer])[13]
    assert reply.state == pytest.approx(want.numpy(), abs=1e-4)


@given(st.integers(1, 600), st.sampled_from(["</think>", "◁/think▷", "<|end_of_thought|>"]))
def test_it_is_found_at_any_depth_and_only_where_it_ends(length, marker):
    tokenizer = tokenizer_with()
    opening = {"<|end_of_thought|>": "<|begin_of_thought|>"}.get(marker, marker.replace("/", ""))
    thinking = tokenizer.encode(f"{opening}{('é>' * length)[:length]}{marker}")
    ids = thinking + tokenizer.encode(f"a{marker}")
    finder = ThinkingFinder("auto", tokenizer, tiny.VOCABULARY)
    assert finder.find([], ids).steps == len(thinking)
    near_the_end = range(len(thinking) - 15, len(ids) + 1)
    assert [n for n in near_the_end if finder.just_ended([], ids[:n])] == [len(thinking)]


@pytest.mark.parametrize(
    ("tokens", "thought"),
    [
        (HARMONY, f"{ANALYSIS}<|channel|>final json<|message|>"),
        (HARMONY, f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>"),
        (HARMONY, f"{ANALYSIS}<|channel|>final<|constrain|>json<|message|>"),
        (("<|inner_prefix|>", "<|inner_suffix|>"), "<|inner_prefix|>hm<|inner_suffix|>"),
    ],
)
def test_other_families(tokens, thought):
    tokenizer = tokenizer_with(*tokens, template="{{ enable_thinking }}")
    finder, thinking = ThinkingFinder("auto", tokenizer, tiny.VOCABULARY), tokenizer.encode(thought)
    assert finder.find([], [*thinking, 1]).steps == len(thinking)
    assert finder.response([], thinking + tokenizer.encode("{}")) == "{}"


def ends_seen_live(finder, ids):
    return [n for n in range(1, len(ids) + 1) if finder.just_ended([], ids[:n])]


NEXT = "<|end|><|start|>assistant"
CALL_HEADERS = [
    "<|channel|>commentary to=functions.book<|message|>",
    "<|channel|>commentary to=functions.book <|constrain|>json<|message|>",
    f"<|channel|>commentary to=functions.{string.ascii_letters}<|constrain|>json<|message|>",
    " to=functions.book<|channel|>commentary json<|message|>",
    " to=functions.book<|channel|>commentary <|constrain|> json<|message|>",
    "<|channel|>analysis to=browser.search code<|message|>",
    " to=python<|channel|>analysis<|message|>",
]


@pytest.mark.parametrize("header", CALL_HEADERS)
def test_gpt_osss_thinking_ends_at_the_header_of_a_call(header):
    model, tokenizer = tiny.model(), tokenizer_with(*HARMONY)
    thinking, call = tokenizer.encode(ANALYSIS + header), tokenizer.encode('{"city": "Ghent"}<eos>')
    with attach(model, tokenizer, space=tiny.space()) as lens:
        [trace] = lens.score([[1]], [thinking + call])
    oracle.assert_teacher_forced(trace, model, lens.space, [1], len(thinking) - 1)
    assert trace.flags == ()
    assert [(span.path, span.text) for span in trace.spans("json")] == [(("city",), "Ghent")]

    finder = ThinkingFinder("auto", tokenizer, tiny.VOCABULARY)
    assert ends_seen_live(finder, thinking + call) == [len(thinking)]
    assert finder.response([], thinking + call) == '{"city": "Ghent"}'
    assert finder.find([], thinking[:-1]).unclosed
    without_thinking = finder.find([], tokenizer.encode(header) + call)
    assert (without_thinking.steps, without_thinking.unclosed) == (0, False)


@pytest.mark.parametrize(
    ("rest", "response"),
    [
        (f"{NEXT}{CALL_HEADERS[1]}{{}}", "Wait.\n{}"),
        (f"{NEXT}{CALL_HEADERS[3]}{{}}", "Wait.\n{}"),
        (f"{NEXT}<|channel|>final<|message|>So", "Wait.\nSo"),
        (f"{NEXT}{ANALYSIS}<|channel|>final<|message|>So", "So"),
        (f"{NEXT}<|channel|>analysis<|message|>hm", ""),
    ],
)
def test_gpt_osss_remark_to_the_user_ends_its_thinking_and_a_second_analysis_does_not(
    rest, response
):
    tokenizer = copy.deepcopy(tokenizer_with(*HARMONY))
    tokenizer.add_tokens(list(HARMONY), special_tokens=True)
    thinking = tokenizer.encode(f"{ANALYSIS}{ANALYSIS}<|channel|>commentary<|message|>")
    finder = ThinkingFinder("auto", tokenizer, tiny.VOCABULARY)
    ids = thinking + tokenizer.encode(f"Wait.{rest}")
    assert ends_seen_live(finder, ids) == [finder.find([], ids).steps] == [len(thinking)]
    assert finder.response([], ids) == response


@pytest.mark.parametrize(
    ("tags", "call"),
    [
        (("<think>", "</think>", "<tool_call>"), '\n{"a": 1}\n</tool_call>'),
        (("<think>", "</think>", "<tool_call>"), "<arg_key>a</arg_key><arg_value>1</tool_call>"),
        (("<|channel>", "<channel|>", "<|tool_call>"), "call:f{a:1}<tool_call|>"),
        (("[THINK]", "[/THINK]", "[TOOL_CALLS]"), '[{"a": 1}]'),
    ],
)
def test_a_whole_tool_call_ends_a_thinking_that_has_no_marker(tags, call):
    (opening, marker, call_tag), model, tokenizer = tags, tiny.model(), tokenizer_with(*tags)
    thinking = tokenizer.encode(f'{opening}{{"no": 0}}{call_tag}')
    ids = thinking + tokenizer.encode(f"{call}<eos>")
    with attach(model, tokenizer, space=tiny.space()) as lens:
        [trace] = lens.score([[1]], [ids])
    oracle.assert_teacher_forced(trace, model, lens.space, [1], len(thinking) - 1)
    assert trace.flags == ()
    assert [span.text for span in trace.spans("json") if span.path != ("name",)] == ["1"]

    finder = ThinkingFinder("auto", tokenizer, tiny.VOCABULARY)
    assert ends_seen_live(finder, ids) == [len(thinking)]
    assert finder.response([], ids) == call_tag + call
    assert finder.find([], tokenizer.encode(f"{opening}\n{call_tag}{call}")).blank
    drafted = thinking + tokenizer.encode(f"{call} or perhaps")
    assert finder.find([], drafted).unclosed
    closed = drafted + tokenizer.encode(marker)
    assert finder.find([], closed + ids[len(thinking) - 1 :]).steps == len(closed)


def test_a_thinking_that_phrases_set_apart():
    thought = "Here is my thought process:\nhm\n\nHere is my response:"
    tokenizer = tokenizer_with(template=f"{{# {thought} #}}")
    finder = ThinkingFinder("auto", tokenizer, tiny.VOCABULARY)
    assert finder.find([], tokenizer.encode(f"{thought}\nSo")).steps == len(thought)


def test_a_marker_token_that_the_model_spells_out_counts_too():
    tokenizer = tokenizer_with("<think>", "</think>")
    thinking = spelled(tokenizer, "<think>ab¦</¦think¦>\n\n")
    assert ThinkingFinder("auto", tokenizer, 272).find([], [*thinking, 1]).steps == len(thinking)


LONG = "I wonder whether it is so, or whether it is otherwise."


@pytest.mark.parametrize(
    "tokenizer",
    [
        tokenizer_with("<think>", "</think>", "<tool_call>"),
        tokenizer_with(template=THINKS),
        tokenizer_with(),
    ],
    ids=["tokens", "text", "no sign"],
)
@pytest.mark.parametrize(
    ("prompt", "answer", "rule", "flags"),
    [
        ("?", "<think>abc</think>So", "think_end", ()),
        ("?<think>\n", "abc</think>So", "think_end", ()),
        ("?<think>", "\n</think>So", "prompt_end", ()),
        ("?", "<think>abc", "prompt_end", ("unclosed_thinking",)),
        ("?", "<think>abc<tool_call>{}", "prompt_end", ("unclosed_thinking",)),
        ("?<think>\n", "abc", "prompt_end", ("unclosed_thinking",)),
        ("?", "<think>abc</think>", "think_end", ("empty",)),
        (f"?<think>{LONG}", ".</think>So", "think_end", ("prefilled_thinking",)),
        (f"?<think>{LONG}", "</think>So", "prompt_end", ("prefilled_thinking",)),
        ("?<think>Ok", f"{LONG}</think>So", "think_end", ()),
        ("?<think>\n\n</think>\n\n", "Write </think> there", "prompt_end", ()),
        ("?</think>", "Write </think> there", "prompt_end", ()),
        ("?<think></think>", "<think>abc</think>So", "think_end", ()),
        ("What is <think> for?<end>bot: ", "A tag", "prompt_end", ()),
        ("<think>a</think>b<end>bot: <think>", "abc</think>So", "think_end", ()),
        ("?</think>So:", "Write </think> there", "prompt_end", ()),
        ("USER: What does <think> mean?\nBOT: ", "A tag", "prompt_end", ()),
        ("?", "<think>abc</think><think>def", "think_end", ("unclosed_thinking",)),
        (f"?<think>{LONG}<tool_call>", ".</think>So", "think_end", ("prefilled_thinking",)),
        ("?", "The <think> tag", "prompt_end", ()),
        (f"{LONG * 9}<thi", "nk>abc", "prompt_end", ("unclosed_thinking",)),
        (f"?<think>{LONG * 9}", ".</think>So", "think_end", ("prefilled_thinking",)),
        (f"?</think>{LONG * 9}", "Write </think> there", "prompt_end", ()),
    ],
)
def test_what_the_prompt_and_the_answer_make_of_the_thinking(
    tokenizer, prompt, answer, rule, flags
):
    model = tiny.model()
    model.config.pad_token_id = model.generation_config.pad_token_id = None
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    with attach(model, tokenizer, space=tiny.space()) as lens:
        [trace] = lens.score([tokenizer.encode(prompt)], [tokenizer.encode(f"{answer}<eos>")])
    assert (trace.readout_at, trace.flags) == (rule, flags)


def test_a_tag_in_ordinary_tokens_with_no_opening_is_a_mention_unless_the_caller_names_it():
    tokenizer = tokenizer_with(template=THINKS)
    ids = tokenizer.encode("Write </think> there")
    steps = [ThinkingFinder(e, tokenizer, 272).find([], ids).steps for e in ("auto", "</think>")]
    assert steps == [0, 14]


def test_a_mistyped_marker_shows_as_unclosed_and_no_marker_as_no_thinking():
    ids = tiny.ids("<think>abc</think>So")
    assert ThinkingFinder("</thnik>", tiny.tokenizer(), 272).find([], ids).unclosed
    assert not ThinkingFinder(None, tiny.tokenizer(), 272).find([], ids).opened
