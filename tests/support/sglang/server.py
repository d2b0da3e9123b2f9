"""SGLang's server on one CPU thread, on loopback."""

import contextlib
import json
import os
import shlex
import sys
import uuid
from pathlib import Path

from benchmarks.serving.launch import running
from tests.support.serving import MADE_UP_PACKAGES, Served

ROOT = Path(__file__).parents[3]
# Without the first three and the store below, SGLang reaches for addresses outside this machine.
VARIABLES = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
# Prompts of over 32 tokens are read in chunks.
OPTIONS = shlex.split(
    "--device cpu --dtype float32 --attention-backend torch_native --disable-decode-cuda-graph "
    "--disable-prefill-cuda-graph --context-length 128 --max-running-requests 8 "
    "--chunked-prefill-size 32 --max-total-tokens 512 --skip-server-warmup --enable-metrics "
    "--sampling-defaults openai"
)


def variables_for(settings, packages=()):
    """`settings` is None to leave the plugin out. `packages` are further folders to import from."""
    return VARIABLES | {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, MADE_UP_PACKAGES, *packages])),
        "ULENS_FAST_SERVE": "" if settings is None else json.dumps(settings),
    }


@contextlib.contextmanager
def serve(subject, settings, *options, packages=()):
    name = uuid.uuid4().hex
    variables = variables_for(settings, packages) | {
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{subject.folder}/store-{name}"
    }
    command = [
        sys.executable,
        str(Path(sys.executable).with_name("sglang")),
        "serve",
        "--model-path",
        subject.name,
    ]
    log = subject.folder / f"server-{name}.log"
    with running([*command, *OPTIONS, *options], log, variables) as url:
        yield Served(subject, url, log, "custom_params", subject.name)
