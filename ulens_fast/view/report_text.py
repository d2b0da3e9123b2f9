"""An evaluation report, and a policy that has just been fitted, as text."""

from __future__ import annotations

import decimal
import math
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..core.policy import Policy
from ..core.signals import reads_grounding
from ..evaluation.calibrating import Outcome, shares_accepted
from ..evaluation.ranking import METRICS
from ..evaluation.report import METHOD_NAMES, Table, View
from .captions import why_held_back

_NAMED = 3  # rivals, in the verdict


def report_text(source: Path, report: Mapping[str, Any], full: bool) -> str:
    """The report for a terminal: three lines of verdict, the counts, and if `full`, the tables."""
    lines = [*verdict_lines(report), _next_line(source, report), "", *_on_the_command(report)]
    lines += _counts(report)
    if report["left_out"] is None:
        return "\n".join(lines)
    if not full:
        return "\n".join([*lines, "--full adds the tables of every method."])
    if report["left_out"]["answers"] == report["answers"]:
        lines += _view("All answers", report["left_out"])
    else:
        lines += _view("Cut-off and ungradable answers left out", report["left_out"])
        lines += _view("Cut-off and ungradable answers counted wrong", report["counted_wrong"])
    lines += [
        "",
        f"Percent, with {report['confidence']:.0%} intervals from {report['resamples']:,} "
        "resamples of the questions. Lower AURC is better.",
        "Lead: the U-lens's AUROC less this method's, on the same resamples.",
    ]
    return "\n".join(lines)


def verdict_lines(report: Mapping[str, Any]) -> tuple[str, str]:
    """Which signal is best, and how sure that is."""
    if (view := report["left_out"]) is None:
        return (
            "No signal can be called best here: the answers have no labels.",
            "With no labels, a policy can defer the most doubtful share but promise no error rate.",
        )
    if (verdict := report["verdict"]) is None:
        return "No signal can be called best here: the graded answers are all alike.", view["note"]
    found = estimate(verdict["auroc"], verdict["interval"])
    best = (
        f"Best signal here: {method_name(verdict['best'])}, with an AUROC of {found} "
        f"on {view['answers']:,} graded answers (50 is guessing)."
    )
    if not verdict["beats_chance"]:
        return best, (
            "Not sure: on these answers, that could be luck. Label more, and at least ten right "
            "and ten wrong ones."
        )
    leads = verdict["leads"]
    close = [method_name(name) for name, lead in leads.items() if not lead["lead_interval"][0] > 0]
    sure = "It clearly beats guessing"
    if lead := leads.get("ulens"):
        sure += f", and leads the U-lens by {estimate(lead['lead'], lead['lead_interval'], '+')}"
    if close:
        more = f" and {len(close) - _NAMED} more" if len(close) > _NAMED else ""
        return best, f"{sure}. Too close to call: {', '.join(close[:_NAMED])}{more}."
    return best, f"{sure}. It is ahead of all the others." if leads else f"{sure}."


def _next_line(source: Path, report: Mapping[str, Any]) -> str:
    if (options := report["calibrate"]) is None:
        return f"Next: none of the answers in {source} could be accepted; see the counts below."
    words = [f"--{name.replace('_', '-')} {value}" for name, value in options.items()]
    return f"Next: ulens-fast calibrate {shlex.quote(str(source))} {' '.join(words)} -o policy.json"


def _on_the_command(report: Mapping[str, Any]) -> Iterator[str]:
    verdict, options = report["verdict"], report["calibrate"] or {}
    signal = options.get("signal", "score")
    if verdict and options and verdict["best"] != ("ulens" if signal == "score" else signal):
        best = method_name(verdict["best"])
        yield f"That command uses {signal}, since no policy on {best} could be certified here."
        if verdict["best"] not in METHOD_NAMES:
            yield 'A policy takes a signal of your own if it stands in the "score" column.'
    if "confidence" in options:
        yield (
            "Its --confidence comes to 90% once the choice of its signal and rate is counted. If "
            "you had chosen both beforehand, leave it out, and more answers will be accepted."
        )


def method_name(method: str) -> str:
    """What a reader knows it by, on one line."""
    return " ".join(METHOD_NAMES.get(method, method).split())


def estimate(value: float, interval: list[float], sign: str = "") -> str:
    """A share and its interval in percent, such as "75.5 [72.6, 78.4]"."""
    low, high = interval
    return f"{100 * value:{sign}.1f} [{100 * low:{sign}.1f}, {100 * high:{sign}.1f}]"


def flag_counts(report: Mapping[str, Any]) -> str:
    """A sentence on the flagged answers, or "" if there are none."""
    counts = ", ".join(f"{flag} {count:,}" for flag, count in report["flags"].items())
    return f"Flagged, and ranked by their scores all the same: {counts}." if counts else ""


def unlabelled_advice(count: int, treatment: str) -> str:
    """Says what became of the answers that have no label, and what to do about them."""
    return (
        f"{count:,} answers have no label (it is blank, or the grader could not tell), and "
        f"{treatment}. Label them, or delete their rows if they were passed over at random."
    )


def sample_notice(count: int) -> str:
    """Says that so many answers were left out for having no label."""
    return (
        f"{count:,} answers have no label, and are left out. That is sound if the labelled "
        "ones were picked at random, so mark as wrong any that you could not judge."
    )


def _counts(report: Mapping[str, Any]) -> Iterator[str]:
    yield (
        f"{report['answers']:,} answers to {report['questions']:,} questions: "
        f"{report['cut_off']:,} cut off, {report['ungradable']:,} ungradable, "
        f"{report['looping']:,} looping, {report['nan_scores']:,} with a NaN score."
    )
    if report["ungradable"]:
        yield unlabelled_advice(report["ungradable"], "are left out, and then counted wrong")
    if report.get("not_sampled"):
        yield sample_notice(report["not_sampled"])
    if flagged := flag_counts(report):
        yield flagged
    costs = [
        f"{report[name]:.{digits}f} {name.partition('_')[0]}"
        for name, digits in (("tokens_per_answer", 1), ("seconds_per_answer", 2))
        if report[name] is not None
    ]
    if costs:
        yield f"An answer took {' and '.join(costs)} on average."
    if (median := report["median_percentile"]) is not None:
        yield f"The median answer is more doubtful than {median:.0%} of the model's usual ones."
    if rules := report["readout_at"]:
        yield f"Read at: {', '.join(f'{rule} {count:,}' for rule, count in rules.items())}."
    if kinds := report["dominant"]:
        count = "{answers:,}" if report["left_out"] is None else "{answers:,} ({wrong:,} wrong)"
        listed = (f"{kind} {count.format_map(found)}" for kind, found in kinds.items())
        yield f"Kinds of doubt that stood out: {', '.join(listed)}."
    if names := report["incomplete_methods"]:
        yield f"Not compared, since some records lack them: {', '.join(names)}."


def _view(title: str, view: View) -> Iterator[str]:
    yield f"\n{title}: {view['wrong']:,} of {view['answers']:,} are wrong."
    for heading, table in (("Raw", view["raw"]), ("Length-controlled", view["length_controlled"])):
        if table is not None:
            yield ""
            yield from _table(heading, table)
    if view["answers_in_bins"] not in (None, view["answers"]):
        yield f"Only {view['answers_in_bins']:,} of the answers are in length bins of 20 or more."
    if view["note"]:
        yield f"\n{view['note']}"


def _table(heading: str, methods: Table) -> Iterator[str]:
    rows = [[heading, *map(str.upper, METRICS), "Lead"]]
    for name, found in methods.items():
        cells = [estimate(found[metric]["value"], found[metric]["interval"]) for metric in METRICS]
        lead = estimate(found["auroc"]["lead"], found["auroc"]["lead_interval"], "+")
        rows.append([method_name(name), *cells, "" if name == "ulens" else lead])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def policy_lines(policy: Policy) -> Iterator[str]:
    """What it was fitted on, and with labels, what could be accepted at several error rates."""
    counts = policy.calibration
    judged = counts["usable"] + counts["trained"]
    yield f"{judged:,} of {counts['answers']:,} answers can be judged by their signal."
    if left_out := ", ".join(f"{why} {count:,}" for why, count in counts["left_out"].items()):
        yield f"Left out, and always deferred: {left_out}."
    if counts["trained"]:
        yield f"The combined signal learned from {counts['trained']:,}, and the rest certify it."
    if overridden := ", ".join(f"{why} {n:,}" for why, n in counts["overridden"].items()):
        yield f"Overridden, and judged like the rest: {overridden}."
    if policy.signal is None:
        yield (
            "Nothing shows whose score this is, so the policy takes plain numbers and no trace. "
            "If it is the U-lens score, add --signal score."
        )
    elif policy.space_id is None:
        yield "The answers name no space_id, so the policy cannot refuse another space."
    elif policy.space is None:
        yield f"Space {policy.space_id} is not at hand. Give --space for the policy to carry."
    if reads_grounding(policy.signal, policy.combination) and policy.grounding is None:
        yield "The answers' grounding is not at hand. Give --grounding for the policy to carry."
    if policy.defer is None:
        yield f"{counts['usable_wrong']:,} of {counts['usable']:,} count as wrong."
        shares = shares_accepted(policy)
        yield "\n  At most wrong" + "".join(f"{f'{100 * rate:.3g}%':>7}" for rate in shares)
        yield "  Accepted     " + "".join(f"{share:7.0%}" for share in shares.values())
        yield (
            "  Each column holds for a rate that was chosen beforehand. If you pick among k of "
            "them, give --confidence 1 - 0.1/k.\n"
        )


def promise_of(policy: Policy) -> str:
    """What it guarantees, as a sentence."""
    if policy.max_error is None or policy.confidence is None:
        return "The policy was fitted without labels, so it promises no error rate."
    return (
        f"The policy promises, with {100 * policy.confidence:g}% confidence, that at most "
        f"{100 * policy.max_error:g}% of the answers that it serves are wrong."
    )


def served_lines(outcome: Outcome) -> list[str]:
    """How many answers a policy serves, and how many of those are wrong."""
    served, share = outcome.served, outcome.served / outcome.answers
    lines = [f"{served:,} of {outcome.answers:,} answers are served ({share:.0%})."]
    if outcome.served_labelled:
        wrong, labelled = outcome.served_wrong, outcome.served_labelled
        lines.append(
            f"Of the {labelled:,} served answers that have a label, {wrong:,} "
            f"{'is' if wrong == 1 else 'are'} wrong ({wrong / labelled:.0%}). "
            f"Without the policy, that would be {outcome.wrong:,} of {outcome.labelled:,} "
            f"({outcome.wrong / outcome.labelled:.0%})."
        )
    elif served:
        lines.append("None of them has a label, so nothing shows how many are wrong.")
    return lines


def outcome_lines(policy: Policy, outcome: Outcome) -> list[str]:
    """What it will do. One that defers every answer says so last."""
    counts = policy.calibration
    if policy.max_error is None or policy.confidence is None:
        promise = "with no labels, that promises no error rate"
    else:
        rate, confidence = 100 * policy.max_error, 100 * policy.confidence
        promise = f"at most {rate:g}% wrong, with {confidence:g}% confidence"
    if policy.threshold > -math.inf:
        # Rounding up would take in values that were not certified.
        shown = decimal.Context(6, decimal.ROUND_FLOOR).create_decimal(policy.threshold)
        values = "scores" if policy.signal in (None, "score") else policy.signal
        lines = [f"Accept {values} up to {shown}: {promise}.", *served_lines(outcome)]
        for reason, count in outcome.held_back.items():
            lines.append(f"{count:,} held back: {why_held_back(reason, policy.signal)}")
        if policy.defer is not None and counts["accepted"] == counts["usable"]:
            lines.append("That serves all that can be judged: the signal defers none of these.")
        return lines
    if policy.defer is not None:
        return ["No threshold comes nearer to that share, so the policy defers every answer."]
    lowest = counts["lowest_max_error"]
    reach = (
        f"These answers support --max-error {lowest:g}" if lowest < 1 else "No bound is in reach"
    )
    return [
        f"{reach}; more answers, or a better --signal, give tighter bounds.",
        f"Nothing can be certified as {promise}, so the policy defers every answer.",
    ]
