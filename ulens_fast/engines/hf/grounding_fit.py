"""Fitting a grounding: a transformers model answers the corpus, and its mistakes are learned."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ...core.flags import id_list
from ...core.grounding import Grounding
from ...core.scorer import Keywords
from ...core.space import Space
from ...core.thinking import MarkerLike, find_marker
from ...fitting.grounding import (
    Answered,
    Example,
    Progress,
    Question,
    examples_in,
    finding,
    frames,
    is_a_clear_gain,
    learn,
    space_and_probes,
)
from ...fitting.stored import cache_grounding, entry_of, lock, stored_grounding
from ...models.anatomy import Anatomy
from ...models.chat import Message, TemplatedChat, can_chat
from ...models.identity import identity_of
from ...models.loading import context_of
from ...models.shared_starts import shared_start
from ...models.tokenizer import text_tokenizer
from .decoder import Decoder, Request, Sampling
from .model import TracedModel

MOST_FORWARD_TOKENS = 40_000  # without thinking

_AT_ONCE = 32  # answers
_OPENING = 16  # tokens, within which a model shows whether it thinks
_SWITCHES = ("enable_thinking", "thinking")  # the options by which chat templates turn it on

_log = logging.getLogger("ulens_fast")


class Quiz:
    """Answers are greedy. Each batch's examples are kept in `progress`, and taken from there.

    Attributes:
        block: The one whose states are kept.
        marker_ids: The tokens that end a thinking, or None.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        tokenizer: PreTrainedTokenizerBase,
        think_end: MarkerLike,
        progress: Progress,
    ) -> None:
        self._tokenizer, self._progress = tokenizer, progress
        if not can_chat(self._tokenizer):
            raise ValueError("A grounding is fitted on chats, and this tokenizer has no template.")
        self.block, self._context = anatomy.readout_block(None), context_of(anatomy.model)
        # Only the states and entropies are wanted, so any two directions at that block will do.
        stand_in = Space(torch.eye(anatomy.shape.width, 2), ("a", "b"), self.block)
        keywords = Keywords(space=stand_in, think_end=think_end, reference=None)
        traced = TracedModel(anatomy.model, self._tokenizer, keywords)
        config = anatomy.model.generation_config
        ends = id_list(config.eos_token_id) or id_list(self._tokenizer.eos_token_id)
        self._thinking = traced.scorer.thinking
        self.marker_ids = None if self._thinking.marker is None else self._thinking.marker.ids
        # What decides the answers beside the questions. Not the prompts, which may hold the date.
        template = getattr(tokenizer, "chat_template", None)
        self._setting = [template, ends, self._context, self.marker_ids]
        self._decoder = Decoder(traced, Sampling(), ends, keeps_all_states=True)

    def rules(self) -> list[str]:
        """The readout rules under which the model can be made to answer. "prompt_end" is first."""
        if self.marker_ids is None:
            return ["prompt_end"]
        # If a switch does nothing, the model shows the same rule both times.
        return sorted({self._rule_seen("prompt_end"), self._rule_seen("think_end")})

    def ask(self, rule: str) -> Answered:
        """The examples among the answers that were read by `rule`."""
        planned = [(frame.tokens, list(frame.batches())) for frame in frames(rule)]
        total = sum(len(batch) for _, batches in planned for batch in batches)
        title = "Fitting a grounding" + (", with thinking" if rule == "think_end" else "")
        examples: list[Example] = []
        with tqdm(desc=title, total=total, unit="answer", smoothing=0) as bar:
            for tokens, batches in planned:
                examples += self._ask_in_one_frame(batches, tokens, rule, bar)
        answered = Answered(examples, self._decoder.forward_tokens)
        self._decoder.forward_tokens = 0
        return answered

    def _ask_in_one_frame(
        self, batches: list[list[Question]], tokens: int, rule: str, bar: tqdm
    ) -> Iterator[Example]:
        prompts = [[self._prompt(question.chat, rule) for question in batch] for batch in batches]
        if not any(self._can_afford(ids, tokens, rule) for ids in prompts):
            bar.update(sum(map(len, batches)))
            return
        with self._decoder.sharing([prompt for ids in prompts for prompt in ids]):
            for batch, ids in zip(batches, prompts, strict=True):
                if self._can_afford(ids, tokens, rule):
                    yield from self._examples(batch, ids, tokens, rule)
                bar.update(len(batch))

    def _can_afford(self, prompts: list[list[int]], tokens: int, rule: str) -> bool:
        shared = len(shared_start(prompts))
        at_most = shared + sum(len(prompt) - shared + tokens for prompt in prompts)
        return rule == "think_end" or self._decoder.forward_tokens + at_most <= MOST_FORWARD_TOKENS

    def _examples(
        self, batch: list[Question], prompts: list[list[int]], tokens: int, rule: str
    ) -> list[Example]:
        decoder = self._decoder
        name = [self._setting, rule, tokens, *map(dataclasses.astuple, batch)]
        if earlier := self._progress.load(name):
            decoder.forward_tokens += earlier.forward_tokens
            return earlier.examples
        fitting = [n for n, prompt in enumerate(prompts) if len(prompt) + tokens <= self._context]
        requests = [Request(prompts[n], "", tokens) for n in fitting]
        before = decoder.forward_tokens
        examples = []
        for reply in decoder.answer(requests, _AT_ONCE):
            trace, place = reply.trace, fitting[reply.index]
            if trace.readout_at == rule:
                response = self._thinking.response(prompts[place], trace.token_ids.tolist())
                states = np.stack([reply.states[step] for step in range(len(trace))])
                examples += examples_in(batch[place], trace, response, states)
        self._progress.save(name, Answered(examples, decoder.forward_tokens - before))
        return examples

    def _rule_seen(self, wanted: str) -> str:
        [question, *_] = next(frames("think_end")[0].batches())
        prompt = self._prompt(question.chat, wanted)
        [reply] = self._decoder.answer([Request(prompt, "", _OPENING)], 1)
        thinking = self._thinking.find(prompt, reply.trace.token_ids.tolist())
        return "think_end" if thinking.unclosed or thinking.steps else "prompt_end"

    def _prompt(self, chat: Sequence[Message], rule: str) -> list[int]:
        options = dict.fromkeys(_SWITCHES, rule == "think_end")
        try:
            return TemplatedChat(self._tokenizer, chat, options).ids
        except ValueError:
            if chat[0]["role"] != "system":
                raise
        # Some templates refuse a system prompt, or drop it.
        system, first, *rest = chat
        joined = {**first, "content": f"{system['content']}\n\n{first['content']}"}
        return self._prompt([joined, *rest], rule)


def grounding_for(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, think_end: MarkerLike
) -> Grounding:
    """See `Grounding.fit`."""
    anatomy, tokenizer = Anatomy.of(model), text_tokenizer(tokenizer)
    marker = find_marker(think_end, tokenizer, anatomy.vocabulary)
    weights = str(identity_of(anatomy).weights)
    if grounding := stored_grounding(weights, marker):
        return grounding
    entry = entry_of(weights, None if marker is None else marker.ids)
    with lock(entry.with_suffix(".lock"), "grounding"), torch.device("cpu"):
        if grounding := stored_grounding(weights, marker):  # another process was first
            return grounding
        progress = Progress(entry.with_suffix(".partial"))
        grounding = _fit(anatomy, tokenizer, think_end, weights, progress)
        cache_grounding(grounding)
        progress.remove()
    return grounding


def _fit(
    anatomy: Anatomy,
    tokenizer: PreTrainedTokenizerBase,
    think_end: MarkerLike,
    weights: str,
    progress: Progress,
) -> Grounding:
    quiz = Quiz(anatomy, tokenizer, think_end, progress)
    lessons, report = {}, {}
    earlier: list[Example] = []  # the answers without thinking, which are many, come first
    for rule in quiz.rules():
        examples, forward_tokens = quiz.ask(rule)
        lesson, found = learn(examples, earlier)
        earlier = examples
        report[rule] = {**found, "forward_tokens": forward_tokens}
        if lesson is not None:
            lessons[rule] = lesson
    if not lessons:
        findings = " ".join(finding(rule, found) for rule, found in report.items())
        raise ValueError(f"No grounding can be fitted for this model. {findings}")
    for rule, found in report.items():
        if not is_a_clear_gain(found):
            _log.warning("%s", finding(rule, found))
    shape = {"architecture": anatomy.shape.architecture, "depth": anatomy.depth}
    space, probes = space_and_probes(lessons, quiz.block, shape)
    return Grounding(space, probes, weights, report, quiz.marker_ids)
