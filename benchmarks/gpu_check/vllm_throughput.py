"""The throughput that the plugin costs `vllm serve`, with dummy weights."""

from statistics import mean

from ..serving import throughput
from .stage import REAL, report, require_memory
from .vllm_setup import prepare


def measure():
    folder, space = prepare("served")
    require_memory(22)
    if REAL:
        load = "--starts 4 --requests 1024 --concurrency 256 --input-tokens 128 --output-tokens 256"
        options = ["--dtype=bfloat16", "--max-model-len=1024", "--max-num-seqs=256"]
    else:
        from tests.support.vllm.server import OPTIONS

        load = "--starts 2 --requests 2 --concurrency 2 --input-tokens 8 --output-tokens 3"
        options = [*OPTIONS, "--enforce-eager"]
    arguments = [folder, space, *load.split(), "--", "--load-format=dummy", *options]
    rates = throughput.rates_of(throughput.parse(arguments))
    cost = 100 * (1 - mean(rates[True]) / mean(rates[False]))
    on, off = (" and ".join(f"{rate:,.0f}" for rate in rates[arm]) for arm in (True, False))
    report("vllm-cost", cost, f"{cost:.2f}%: {on} tokens/s, against {off}")
