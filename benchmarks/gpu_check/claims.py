"""The stages of the GPU check in the order of their value, and the claims that each settles."""

from dataclasses import dataclass

TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Claim:
    """A `required` one is about correctness: the run fails if it is missed. Speed only reports."""

    key: str
    text: str
    least: float | None = None
    most: float | None = None
    unit: str = ""
    required: bool = False

    @property
    def target(self):
        if self.least is not None:
            return f"at least {self.least}{self.unit}"
        return (
            "" if self.most is None else f"at most {self.most}{self.unit}" if self.most else "none"
        )

    def is_met(self, value):
        too_low = self.least is not None and value < self.least
        return not too_low and (self.most is None or value <= self.most)


@dataclass(frozen=True)
class Stage:
    """`call` is a module, its function and any arguments. It is stopped after `seconds`."""

    name: str
    call: str
    seconds: float
    claims: list[Claim]
    alone: bool = True  # or else it may share the GPU with a neighbour that is not alone either


KERNELS = {"cuda": "CUDA", "triton": "Triton"}
NOT_COVERED = ("SGLang", "llama.cpp on a GPU", "Quantized models", "A server on several GPUs")


def _none(key, text):
    return Claim(key, text, most=0, required=True)


def _of_kernels(key, text, **target):
    return [
        Claim(f"{k}-{key}", f"{title} kernel: {text}", **target) for k, title in KERNELS.items()
    ]


def _of_rivals(key, batches):
    rivals = {"compiled": "`torch.compile`", "rows": "one Triton program for each row"}
    return [
        claim
        for rival, title in rivals.items()
        for claim in _of_kernels(
            f"{key}-{rival}", f"speed-up on {title}, batch {batches}", least=1, unit=TIMES
        )
    ]


def _of_generate(key, title, most=None, compiled=False):
    """A compiler may round a 16-bit model otherwise once its states are asked for."""
    changed = f"{title}: answers that `attach` changes"
    return [
        Claim(f"{key}-tokens", changed, most=0, required=not compiled),
        Claim(f"{key}-plain", f"{title}: time that `attach` adds to a step", most=most, unit="%"),
        Claim(f"{key}-everything", f"{title}: the same with `deepconf` and a further space"),
    ]


def _of_model(key, title, most=None, least=None):
    claims = [
        *_of_generate(key, title, most),
        Claim(f"{key}-attach", f"{title}: the first `attach`, with its fit"),
        Claim(f"{key}-jacobian", f"{title}: its speed-up on a full Jacobian", least, unit=TIMES),
    ]
    return Stage(key, f"generating eager_and_fit {key}", 900, claims)


def _of_tests(key, call, title):
    claim = _none(f"{key}-tests", f"{title}: tests that fail")
    return Stage(claim.key, call, 420, [claim], alone=key not in KERNELS)


_KERNEL_SPEED = [
    *_of_kernels("small", "time at batch 1 and 8", most=5, unit=" µs"),
    *_of_kernels("eager", "speed-up on eager PyTorch, batch 1 and 8", least=8, unit=TIMES),
    *_of_kernels("copy", "share of copy bandwidth, batch 512", least=90, unit="%"),
    Claim(
        "cuda-plans",
        "CUDA kernel: speed-up of four tiles for a ticket on one, batch 512",
        least=1,
        unit=TIMES,
    ),
    *_of_kernels("host", "host time of a call"),
    *_of_rivals("headline", "1, 8 and 512"),
]
_ERROR = "largest error against a teacher-forced pass"
_VLLM_ANSWERS = [
    Claim("vllm-float32-scores", f"vLLM under graphs, float32: {_ERROR}", most=1e-3, required=True),
    _none("vllm-float32-tokens", "vLLM under graphs, float32: answers that the plugin changes"),
    _none("vllm-syncs", "vLLM under graphs: syncs that the plugin adds"),
    Claim("vllm-bfloat16-scores", f"vLLM under graphs, bfloat16: {_ERROR}"),
    Claim(
        "vllm-bfloat16-tokens",
        "vLLM under graphs, bfloat16: answers that the plugin changes",
        most=0,
    ),
]
_SANITIZER = [_none(tool, f"Kernels: errors under {tool}") for tool in ("memcheck", "racecheck")]
_VLLM_COST = Claim("vllm-cost", "vLLM, Qwen3-8B, 256 streams: throughput lost", most=1, unit="%")

# Every run begins with these, and cannot go on without them.
ESSENTIAL = (
    Stage("environment", "environment describe", 120, []),
    Stage("build", "building install", 600, [_none("build", "Errors in the build")]),
)
STAGES = (
    *ESSENTIAL,
    *(_of_tests(k, f"suites kernel {k}", f"{title} kernel") for k, title in KERNELS.items()),
    Stage("kernel-speed", "kernels headline", 240, _KERNEL_SPEED),
    _of_tests(
        "model", "suites models", "Streams, graphs, one launch, no sync, `generate`, the fit"
    ),
    _of_model("dense", "Dense 7B", most=0.5),
    Stage("vllm-answers", "vllm_answers compare", 1200, _VLLM_ANSWERS),
    _of_model("hybrid", "Qwen3.5-27B", least=400),
    _of_model("experts", "Qwen3-30B-A3B"),
    Stage(
        "graphs",
        "generating graphs",
        900,
        _of_generate("graphs", "Dense 7B, graphs", 0.5, compiled=True),
    ),
    Stage("sanitizer", "suites sanitizer", 900, _SANITIZER),
    Stage("kernel-sweep", "kernels sweep", 420, _of_rivals("sweep", "2 to 256")),
    Stage("vllm-throughput", "vllm_throughput measure", 1800, [_VLLM_COST]),
)
