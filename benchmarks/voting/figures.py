"""Prints the tables on voting and stopping in docs/results.md and in tried.md.

python -m benchmarks.voting.figures

It also draws docs/voting.png, and needs no model.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ulens_fast.view.captions import COLOURS

from .recipes import LEADS, by_agreement, by_doubt, by_doubt_too, cross_validated, stopped_early
from .samples import Samples, mean
from .sets import SAMPLES
from .stopping import stopping_table
from .votes import Outcome, Poll, auroc_within

TITLES = {"triviaqa": "TriviaQA", "gsm8k": "GSM8K"}
SIGNALS = {
    "mean_nll": "mean NLL",
    "score": "U-lens",
    "max_entropy": "max entropy",
    "self_certainty": "Self-Certainty",
    "deepconf": "DeepConf",
    "deepconf_worst_tenth": "DeepConf, worst tenth",
}
SHARPNESSES = (0.5, 1, 2)


def weighted(samples: Samples, name: str, sharpness: float) -> Outcome:
    """Each sample's weight falls with its signal, in standard deviations of its question's."""
    signal = samples.columns[name]
    centred = signal - signal[:, :SAMPLES].mean(1, keepdims=True)
    standard = centred / (signal[:, :SAMPLES].std(1, keepdims=True) + 1e-9)
    return Poll.of(samples, np.exp(-sharpness * standard.clip(-9, 9))).after(SAMPLES)


def weights_table(parts: list[Samples]) -> Iterator[str]:
    dev = Samples.load("triviaqa", "dev")
    plain = [Poll.of(samples).after(SAMPLES).right for samples in parts]
    yield "| Weights | " + " | ".join(f"Gain, {t} | AUROC, {t}" for t in TITLES.values()) + " |"
    yield "| --- " * 5 + "|"
    for name, title in SIGNALS.items():
        sharpness = max(SHARPNESSES, key=lambda s: weighted(dev, name, s).right.mean())
        cells = [
            f"{mean(weighted(samples, name, sharpness).right - base, '+')} | "
            f"{100 * auroc_within(samples, samples.columns[name]).mean():.0f}"
            for samples, base in zip(parts, plain, strict=True)
        ]
        yield f"| {title} | {' | '.join(cells)} |"


def recipes(samples: Samples) -> dict[str, Outcome]:
    plain, full = Poll.of(samples), Poll.of(samples).after(SAMPLES)
    return {
        "One greedy answer": Poll.of(samples, greedy=True).after(1),
        "Until one answer leads by 2": plain.until_lead(2),
        "Until Adaptive-Consistency is 95% sure": plain.until_likely(0.95),
        "Tuned on other TriviaQA questions": by_doubt(samples, "mean_nll", 3, True).until_lead(0.1),
        "Cross-validated, by agreement alone": cross_validated(by_agreement(samples), full),
        "Cross-validated, by doubt too": cross_validated(by_doubt_too(samples), full),
        "The guide's recipe": by_doubt(samples).until_lead(1),
        "The same, stopping doubtful samples": by_doubt(stopped_early(samples)).until_lead(1),
    }


def recipes_table(parts: list[Samples]) -> Iterator[str]:
    plain = [Poll.of(samples).after(SAMPLES) for samples in parts]
    yield "| | " + " | ".join(f"Accuracy, {t} | Tokens, {t}" for t in TITLES.values()) + " |"
    yield "| --- " * 5 + "|"
    cells = [f"{mean(base.right)} | {base.tokens.mean():.0f}" for base in plain]
    yield f"| 16 plain votes | {' | '.join(cells)} |"
    found = list(map(recipes, parts))
    for title in found[0]:
        cells = [
            f"{mean(one[title].right - base.right, '+')} | "
            f"{one[title].tokens.mean() / base.tokens.mean():.0%}"
            for one, base in zip(found, plain, strict=True)
        ]
        yield f"| {title} | {' | '.join(cells)} |"


def curves(samples: Samples) -> dict[str, list[Outcome]]:
    plain, doubt = Poll.of(samples), by_doubt(stopped_early(samples))
    return {
        "a fixed number of plain votes": [plain.after(n + 1) for n in range(SAMPLES)],
        "until one answer leads by 1 to 6": [plain.until_lead(n) for n in range(1, 7)],
        "weighted by the U-lens, and stopped early": [doubt.until_lead(n) for n in LEADS],
    }


def draw(parts: list[Samples], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9.5, 3.4), layout="constrained")
    for ax, title, samples in zip(figure.subplots(1, 2), TITLES.values(), parts, strict=True):
        full = Poll.of(samples).after(SAMPLES)
        for (label, curve), colour in zip(curves(samples).items(), COLOURS, strict=False):
            tokens = [100 * point.tokens.mean() / full.tokens.mean() for point in curve]
            right = [100 * point.right.mean() for point in curve]
            ax.plot(tokens, right, ".-", color=colour, label=label)
        ax.axhline(100 * full.right.mean(), color="grey", linestyle=":")
        ax.set(title=title, xlabel="tokens, in % of 16 samples'", ylabel="accuracy, %")
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    tested = [Samples.load(name, "test") for name in TITLES]
    for table in (weights_table(tested), recipes_table(tested), stopping_table()):
        print(*table, sep="\n", end="\n\n")
    draw(tested, Path(__file__).parents[2] / "docs" / "voting.png")
