"""The verdict on each claim, and the Markdown table of them all."""

from .claims import NOT_COVERED

_UNFINISHED = {"waiting": "the run ended before it", "running": "the run ended during it"}


def verdict(results, stage, claim):
    """The claim's figure, and what it comes to."""
    entry, found = results["stages"][stage.name], results["claims"].get(claim.key)
    if found is None:
        reason = entry.get("reason") or _UNFINISHED.get(entry["status"])
        return "", f"not run: {reason}" if reason else f"**{entry['status']}**"
    if "not_run" in found:
        return "", f"not run: {found['not_run']}"
    if _is_wrong(claim, found):
        return found["figure"], "**missed**"
    if results["rehearsal"]:
        return found["figure"], "rehearsed"
    if not claim.is_met(found["value"]):
        return found["figure"], "**missed**"
    return found["figure"], "met" if claim.target else "measured"


def _is_wrong(claim, found):
    if "value" not in found:
        return False
    return found["value"] is None or (claim.required and not claim.is_met(found["value"]))


def went_wrong(results, stage):
    """Whether the stage broke, or found a wrong result. A missed speed is neither."""
    return results["stages"][stage.name]["status"] in ("failed", "timed out") or any(
        _is_wrong(claim, results["claims"].get(claim.key, {})) for claim in stage.claims
    )


def markdown(results, stages):
    machine = ", ".join(f"{name} {value}" for name, value in results["machine"].items())
    command = "make gpu-check-rehearsal" if results["rehearsal"] else "make gpu-check"
    caveat = (
        "**These tiny sizes on a CPU say nothing about a GPU.**"
        if results["rehearsal"]
        else "Models have the named shapes and random weights. Kernels read bfloat16, with "
        "V = 248,320 and D = 5,120. The worst of several figures is held against the target."
    )
    rows = [("Claim", "Target", "Figure", "Result"), ("---",) * 4]
    for stage in stages:
        rows += [(c.text, c.target, *verdict(results, stage, c)) for c in stage.claims]
    rows += [(text, "", "", "not covered") for text in NOT_COVERED]
    lines = [f"`{command}` on {results['date']}: {machine or 'an unknown machine'}.", caveat, ""]
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in rows), ""])
