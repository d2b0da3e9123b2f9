"""Settles the package's claims about GPUs, offline, into a JSON file and a Markdown table.

No GPU has run this check; it has been rehearsed on a CPU. It exits with 1 if a stage breaks, a
result is wrong, or there is no GPU. A speed that misses its target is only reported.
"""

import argparse
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

from .claims import ESSENTIAL, STAGES
from .running import ROOT, Run
from .table import went_wrong


def carry_out(run, chosen):
    """Returns whether all went well. A rehearsal that cannot run a chosen stage has not."""
    for index, stage in enumerate(ESSENTIAL):
        if not run.execute(stage):
            reason = run.results["stages"][stage.name].get("reason")
            for later in run.stages[index + 1 :]:
                run.leave_out(later, reason or f"the {stage.name} stage did not finish")
            return False
    wanted = []
    for stage in run.stages[len(ESSENTIAL) :]:
        if stage.name in chosen:
            wanted.append(stage)
        else:
            run.leave_out(stage, "it was not asked for")
    # No timing of a rehearsal counts, so all its stages go two at a time, the slowest first.
    order, finished = wanted[::-1] if run.rehearse else wanted, []
    for alone, stages in groupby(order, lambda stage: stage.alone and not run.rehearse):
        with ThreadPoolExecutor(1 if alone else 2) as pool:
            finished += pool.map(run.execute, stages)
    if run.stopped or (run.rehearse and not all(finished)):
        return False
    return not any(went_wrong(run.results, stage) for stage in run.stages)


def main():
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    parser.add_argument("--output", type=Path, default=os.environ.get("RESULTS") or None)
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.stages) - set(names)):
        parser.error(f"there is no stage {', '.join(unknown)}; choose from {', '.join(names)}")
    default = "build/gpu-rehearsal.json" if arguments.rehearse else "benchmarks/results/gpu.json"
    output = (arguments.output or ROOT / default).with_suffix(".json")
    with tempfile.TemporaryDirectory() as work:
        run = Run(STAGES, output, Path(work), arguments.rehearse)
        for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(ending, lambda *_: run.stop())
        sound = carry_out(run, arguments.stages or names)
    print(f"\n{output.with_suffix('.md').read_text('utf-8')}\nThe table is beside {output}")
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
