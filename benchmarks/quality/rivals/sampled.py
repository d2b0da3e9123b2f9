"""Semantic Entropy (Kuhn et al. 2023) and SentenceSAR (Duan et al. 2024), from the same samples.

Departures: entailment comes from BART instead of DeBERTa, and similarity from the distilled
STS-B cross-encoder instead of RoBERTa-large. Samples with the same text count as equivalent
without asking either. SentenceSAR takes each pair in one order only. Samples are drawn at Kuhn
et al.'s temperature of 0.5, but from the top 50 tokens and within the run's own token limit, and
those that it cuts off are kept.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp, softmax
from scipy.stats import entropy
from tqdm.auto import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ulens_fast.engines.hf.decoder import Sampling
from ulens_fast.models.loading import default_device

from ..subject import Subject

SAMPLES = 10
ENTAILMENT_MODEL = "facebook/bart-large-mnli"
SIMILARITY_MODEL = "cross-encoder/stsb-distilroberta-base"
_SAR_TEMPERATURE = 0.001

Sample = dict[str, Any]  # "text" with the question before it, "logprob" and "tokens"


def draw(subject: Subject) -> list[list[Sample]]:
    prompts = [prompt for prompt, _ in subject.pairs() for _ in range(SAMPLES)]
    traces = iter(subject.generate(prompts, Sampling(temperature=0.5, top_k=50), 20 * SAMPLES))

    def sample(question: str) -> Sample:
        trace = next(traces)
        ids = trace.token_ids[trace.thinking_steps :]
        text = subject.tokenizer.decode(ids, skip_special_tokens=True).strip()
        logprob = float(trace.logprob.sum(dtype=np.float64))
        return {"text": f"{question} {text}", "logprob": logprob, "tokens": len(trace)}

    return [[sample(question.text) for _ in range(SAMPLES)] for question in subject.questions]


def semantic_entropy(samples: Sequence[Sample], entails: Callable[[str, str], bool]) -> float:
    clusters: dict[str, list[float]] = {}  # by the text of the first member
    for sample in samples:
        text = sample["text"]
        same = (first for first in clusters if entails(first, text) and entails(text, first))
        first = text if text in clusters else next(same, text)
        clusters.setdefault(first, []).append(sample["logprob"] / sample["tokens"])
    return float(entropy(softmax([logsumexp(members) for members in clusters.values()])))


def sentence_sar(samples: Sequence[Sample], similarity: Callable[[str, str], float]) -> float:
    weights = np.eye(len(samples))
    for i, j in itertools.combinations(range(len(samples)), 2):
        a, b = sorted((samples[i]["text"], samples[j]["text"]))
        weights[i, j] = weights[j, i] = (1 if a == b else similarity(a, b)) / _SAR_TEMPERATURE
    return -float(logsumexp([sample["logprob"] for sample in samples], axis=1, b=weights).mean())


def semantic_entropies(drawn: Sequence[Sequence[Sample]]) -> list[float]:
    config, logits = _judge(ENTAILMENT_MODEL)

    def entails(premise: str, hypothesis: str) -> bool:
        return int(logits(premise, hypothesis).argmax()) == config.label2id["entailment"]

    return [semantic_entropy(samples, entails) for samples in tqdm(drawn, "Semantic Entropy")]


def sentence_sars(drawn: Sequence[Sequence[Sample]]) -> list[float]:
    _, logits = _judge(SIMILARITY_MODEL)

    def similarity(a: str, b: str) -> float:
        return 1 / (1 + math.exp(-logits(a, b).item()))

    return [sentence_sar(samples, similarity) for samples in tqdm(drawn, "SentenceSAR")]


def _judge(name: str) -> tuple[Any, Callable[[str, str], torch.Tensor]]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name).to(default_device())

    @functools.cache
    @torch.no_grad()
    def logits(first: str, second: str) -> torch.Tensor:
        # A sample that spells out "</s>" must stay text: BART reads the state at that token.
        options = {"truncation": True, "split_special_tokens": True, "return_tensors": "pt"}
        return model(**tokenizer(first, second, **options).to(model.device)).logits[0]

    return model.config, logits
