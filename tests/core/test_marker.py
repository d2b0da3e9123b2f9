"""Finding the end-of-thinking marker, and the rule that it selects."""

import copy

import pytest
import torch

from tests.support import oracle, tiny
from ulens_fast import attach
from ulens_fast.core.thinking import ThinkingFinder, find_marker

HARMONY = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>")
ANALYSIS, FINAL = (
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant<|channel|>final<|message|>",
)


def tokenizer_with(*tokens, template=tiny.TEMPLATE, **fields):
    made = copy.deepcopy(tiny.tokenizer((*tiny.SPECIAL[:3], *tokens), template))
    made.response_template = {"fields": fields} if fields else None
    return made


def found(tokenizer, think_end="auto"):
    marker = find_marker(think_end, tokenizer, tiny.VOCABULARY)
    return marker and tokenizer.decode(list(marker.ids))


@pytest.mark.parametrize(
    ("tokenizer", "opening", "closing", "marker"),
    [
        (tokenizer_with("<think>", "</think>"), "<think>", "</think>", None),
        (tokenizer_with("[THINK]", "[/THINK]"), "[THINK]", "[/THINK]", None),
        (tokenizer_with("<|channel>", "<channel|>"), "<|channel>thought\n", "<channel|>", None),
        (tokenizer_with("</seed:think>"), "<seed:think>", "</seed:think>", None),
        (tokenizer_with("<|END_THINKING|>"), "<|START_THINKING|>", "<|END_THINKING|>", None),
        (tokenizer_with(*HARMONY), ANALYSIS, FINAL, "<|channel|>final<|message|>"),
        (tokenizer_with("</think>", "[/THINK]", template="[/THINK]"), "[THINK]", "[/THINK]", None),
        (
            tokenizer_with("</think>", "<b>", thinking={"open": "<a>", "close": "<b>"}),
            "<a>",
            "<b>",
            None,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_family_of_marker(tokenizer, opening, closing, marker):
    assert found(tokenizer) == (marker or closing)
    finder = ThinkingFinder("auto", tokenizer, tiny.VOCABULARY)
    thinking = tokenizer.encode(f"{opening}hm{closing}")
    assert finder.find([], [*thinking, 1, 2]).steps == len(thinking)
    assert finder.find([], tokenizer.encode(f"{opening} \n\n{closing}answer")).steps == 0


def test_a_model_that_does_not_think_has_no_marker():
    assert found(tokenizer_with(template="Think about it. {{ messages }}")) is None


@pytest.mark.parametrize(
    "tokenizer",
    [
        tokenizer_with(template="assistant: <my_thoughts>"),
        tokenizer_with(template="{% if enable_thinking %}{% endif %}"),
        tokenizer_with(reasoning_content={"open": "Hm", "close_pattern": "So+"}),
        tokenizer_with("</think>", "[/THINK]"),
    ],
)
def test_thinking_with_no_clear_marker_is_an_error(tokenizer):
    with pytest.raises(ValueError, match="think_end="):
        found(tokenizer)
    assert found(tokenizer, None) is None


@pytest.mark.parametrize("given", ["</think>", tiny.MARKER, [tiny.MARKER], torch.tensor([260])])
def test_a_marker_given_by_the_caller(given):
    assert found(tiny.tokenizer(), given) == "</think>"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "unknown to the tokenizer"),
        (272, "272 tokens"),
        ([-1], "272 tokens"),
        ([], "must be text"),
        (True, "must be text"),
    ],
)
def test_an_unknown_marker_is_an_error(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        found(tiny.tokenizer(), given)


def test_without_a_tokenizer_a_few_near_certain_steps_are_no_thinking(model):
    answer = tiny.ids("<think>\n\n</think>hello")
    with attach(model, space=tiny.space(), think_end=tiny.MARKER) as lens:
        assert lens.score([[1]], [answer])[0].readout_at == "think_end"
        model.lm_head.weight.data *= 1000
        assert lens.score([[1]], [answer])[0].readout_at == "prompt_end"


def test_a_marker_of_several_tokens_is_read_after_its_last():
    model, tokenizer = tiny.model("gpt-oss"), tokenizer_with(*HARMONY)
    script = tokenizer.encode(f"{ANALYSIS}hm{FINAL}ok")
    with attach(model, tokenizer, space=tiny.space()) as lens:
        model.generate(
            torch.tensor([[1, 2]]),
            max_new_tokens=len(script),
            prefix_allowed_tokens_fn=lambda _, ids: [script[len(ids) - 2]],
        )
    oracle.assert_teacher_forced(lens.last[0], model, lens.space, [1, 2], len(script) - 3)
