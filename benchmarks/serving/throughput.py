"""Throughput of `vllm serve` with the plugin on and off, under `vllm bench serve`.

    python -m benchmarks.serving.throughput MODEL space.safetensors -- [options of vllm serve]

Servers start in the order off, on, on, off, so that a drift in the machine cancels. It exits with
1 if the plugin costs more than 1%.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from .launch import VLLM, VLLM_OFFLINE, running

TARGET = 0.01
_NOT_PASSED_ON = ("--additional-config", "--api-key", "--served-model-name", "--trust-remote-code")


def main() -> int:
    rates = rates_of(parse(sys.argv[1:]))
    cost = 1 - statistics.mean(rates[True]) / statistics.mean(rates[False])
    print(json.dumps({"off": rates[False], "on": rates[True], "cost": cost}))
    return int(cost > TARGET)


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("space")
    parser.add_argument("serve_options", nargs="*")
    parser.add_argument("--starts", type=int, default=4, choices=range(2, 41, 2), metavar="N")
    parser.add_argument("--requests", type=int, default=2048)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--input-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=512)
    parser.add_argument("--additional-config", type=json.loads, default={}, help="for both")
    parser.add_argument("--trust-remote-code", action="store_true")
    arguments = parser.parse_intermixed_args(words)
    for option in arguments.serve_options:
        if option.replace("_", "-").startswith(_NOT_PASSED_ON):
            parser.error(f"{option} cannot be passed on to vllm serve; see --help")
    return arguments


def rates_of(arguments: argparse.Namespace) -> dict[bool, list[float]]:
    """Whether the plugin was on -> the output tokens a second of each start."""
    rates: dict[bool, list[float]] = {False: [], True: []}
    for start in range(arguments.starts):
        on = start % 4 in (1, 2)
        rates[on].append(_measure(arguments, on))
        print(f"plugin {'on' if on else 'off'}: {rates[on][-1]:,.1f} tokens/s", file=sys.stderr)
    return rates


def _measure(arguments: argparse.Namespace, on: bool) -> float:
    """Output tokens a second."""
    config = arguments.additional_config | ({"ulens": {"space": arguments.space}} if on else {})
    trust = ["--trust-remote-code"] * arguments.trust_remote_code
    options = [arguments.model, *arguments.serve_options, *trust]
    options += ["--additional-config", json.dumps(config)]
    variables = VLLM_OFFLINE | dict(os.environ)
    with (
        tempfile.TemporaryDirectory() as folder,
        running([VLLM, "serve", *options], Path(folder, "log"), variables) as url,
    ):
        load = {
            "base-url": url,
            "model": arguments.model,
            "dataset-name": "random",
            "random-input-len": arguments.input_tokens,
            "random-output-len": arguments.output_tokens,
            "num-prompts": arguments.requests,
            "max-concurrency": arguments.concurrency,
            "num-warmups": arguments.concurrency,
            "result-dir": folder,
            "result-filename": "result.json",
        }
        command = [VLLM, "bench", "serve", "--ignore-eos", "--save-result", *trust]
        command += [f"--{name}={value}" for name, value in load.items()]
        subprocess.run(command, check=True, stdout=sys.stderr, env=variables)
        result = json.loads(Path(folder, "result.json").read_text())
        scored = _scored_answers(url)
    if result["completed"] != arguments.requests:
        raise RuntimeError(f"Only {result['completed']} of {arguments.requests} requests ended.")
    # A step that the plugin gives up on costs nothing, and would flatter it.
    sent = arguments.requests + arguments.concurrency
    if not (scored >= 0.99 * sent if on else scored == 0):  # one that ends on its marker has none
        raise RuntimeError(
            f"With the plugin {'on' if on else 'off'}, {scored:.0f} of {sent} answers had a score."
        )
    return float(result["output_throughput"])


def _scored_answers(url: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as page:
        counts = re.findall(r"^ulens_score_count\b.* (\S+)$", page.read().decode(), re.MULTILINE)
    return sum(map(float, counts))


if __name__ == "__main__":
    sys.exit(main())
