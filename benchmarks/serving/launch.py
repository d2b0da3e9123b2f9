"""Starting a server on loopback, and stopping it."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

VLLM = shutil.which("vllm", path=Path(sys.executable).parent) or "vllm"
# Without these, vLLM and its libraries reach for addresses outside this machine.
VLLM_OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "none",  # not a URL, so nothing is asked for its kernels
    "no_proxy": "127.0.0.1",
}
_START_SECONDS = 1800


@contextlib.contextmanager
def running(
    command: Sequence[object],
    log: Path,
    variables: Mapping[str, str] | None = None,
    health: str = "/health",
) -> Iterator[str]:
    """Yields the server's URL once its page `health` opens. The command takes --host and --port."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with log.open("w") as file:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, **(variables or {})},
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
        while not _opens(url + health):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{log.read_text()[-6000:]}")
            time.sleep(0.5)
        yield url
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):  # any worker that outlived it
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _opens(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=30).close()
    except OSError:
        return False
    return True
