"""Throughput of `vllm serve` with the plugin on and off, under `vllm bench serve`.

    python -m benchmarks.serving.throughput MODEL space.safetensors -- [options of vllm serve]

Servers start in the order off, on, on, off, so that a drift in the machine cancels. It exits with
1 if the plugin costs more than 1%.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from .launch import VLLM, running

TARGET = 0.01
_NOT_PASSED_ON = ("--additional-config", "--api-key", "--served-model-name", "--trust-remote-code")


def main() -> int:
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
    arguments = parser.parse_intermixed_args()
    for option in arguments.serve_options:
        if option.replace("_", "-").startswith(_NOT_PASSED_ON):
            parser.error(f"{option} cannot be passed on to vllm serve; see --help")

    rates: dict[bool, list[float]] = {False: [], True: []}
    for start in range(arguments.starts):
        on = start % 4 in (1, 2)
        rates[on].append(_measure(arguments, on))
        print(f"plugin {'on' if on else 'off'}: {rates[on][-1]:,.1f} tokens/s", file=sys.stderr)
    cost = 1 - statistics.mean(rates[True]) / statistics.mean(rates[False])
    print(json.dumps({"off": rates[False], "on": rates[True], "cost": cost}))
    return int(cost > TARGET)


def _measure(arguments: argparse.Namespace, on: bool) -> float:
    """Output tokens a second."""
    config = arguments.additional_config | ({"ulens": {"space": arguments.space}} if on else {})
    trust = ["--trust-remote-code"] * arguments.trust_remote_code
    options = [arguments.model, *arguments.serve_options, *trust]
    options += ["--additional-config", json.dumps(config)]
    with (
        tempfile.TemporaryDirectory() as folder,
        running([VLLM, "serve", *options], Path(folder, "log")) as url,
    ):
        if _is_scored(url, arguments.model) != on:
            raise RuntimeError(f"The plugin should be {'on' if on else 'off'}, and is not.")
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
        subprocess.run(command, check=True, stdout=sys.stderr)
        result = json.loads(Path(folder, "result.json").read_text())
    if result["completed"] != arguments.requests:
        raise RuntimeError(f"Only {result['completed']} of {arguments.requests} requests ended.")
    return float(result["output_throughput"])


def _is_scored(url: str, model: str) -> bool:
    body = json.dumps({"model": model, "prompt": "Hello", "max_tokens": 2}).encode()
    request = urllib.request.Request(
        f"{url}/v1/completions", body, {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return (json.load(response)["choices"][0].get("ulens") or {}).get("score") is not None


if __name__ == "__main__":
    sys.exit(main())
