"""Whether two pieces of mathematics are equal, within a time limit.

math-verify runs in a process of its own. Its time limit is a signal, which works only on the main
thread and cancels the caller's own alarm, and it logs a response as it is, escape codes included.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import os
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from ...extras import require_extra

SECONDS = 3.0  # for one comparison
_LONGEST = 2_000  # characters
_PLAIN = re.compile(r"-?(?:\d+|\d{1,3}(?:,\d{3})+)(?:\.\d{1,5})?")
# By its path, so that the process imports neither this package nor torch.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; import runpy; runpy.run_path(sys.argv[1])['serve']()"
)

_log = logging.getLogger(__name__)


def equal(result: str, keys: Sequence[str]) -> bool | None:
    """Whether `result` equals one of `keys`. None if that could not be worked out."""
    require_extra("eval", "math_verify")
    verdicts = set()
    for key in keys:
        for pair in _readings(_latex(key), _latex(result)):
            if verdict := _compare(*pair):
                return True
            verdicts.add(verdict)
    return None if None in verdicts else False


def _latex(text: str) -> str:
    text = text.replace("\n", " ").replace("\\%", "%").strip()
    if inner := re.fullmatch(r"\$+([^$]+)\$+", text):
        text = inner[1].strip()
    text = re.sub(r"^(-?[\d.,]+)(?: [a-z]{3,})(?: [a-z]{2,})*$", r"\1", text)  # "18 dollars"
    text = re.sub(r"(?<![\\a-zA-Z])pi\b", r"\\pi", text)
    if re.fullmatch(r"-?\d{1,3}(\s\d{3})+", text):
        return "".join(text.split())
    if mixed := re.fullmatch(r"(-?)(\d+) (\d+)/(\d+)", text):
        return r"{}({}+\frac{{{}}}{{{}}})".format(*mixed.groups())
    text = re.sub(r"\^(-?\d+)|\^\((-?\d+)\)", r"^{\1\2}", text)
    # math-verify would read the e of 1.6e-19 as Euler's number.
    return re.sub(r"(?<=\d)[eE]\+?(-?)0*(\d+)\b", r"\\times 10^{\1\2}", text)


def _readings(key: str, result: str) -> list[tuple[str, str]]:
    """12.5% may answer a question whose key is 12.5, or one whose key is 0.125."""
    pairs = [(key, result)]
    if key.endswith("%") != result.endswith("%"):
        pairs.insert(0, (key.removesuffix("%"), result.removesuffix("%")))
    return pairs


def _compare(key: str, result: str) -> bool | None:
    if key == result:
        return True
    if _PLAIN.fullmatch(key) and _PLAIN.fullmatch(result):
        return Decimal(key.replace(",", "")) == Decimal(result.replace(",", ""))
    return _verifier.ask(key, result) if len(result) <= _LONGEST else None


class _Verifier:
    """The process that runs math-verify. It starts on first use, and again after a time-out."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, key: str, result: str) -> bool | None:
        with self._lock:
            reply = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                assert self._process and self._process.stdin and self._process.stdout
                self._process.stdin.write(json.dumps([key, result, SECONDS]).encode() + b"\n")
                self._process.stdin.flush()
                reply = self._process.stdout.readline()
            finally:
                if not reply:  # after an interrupt too, or the next caller would get this reply
                    self.stop()
        if not reply:
            _log.warning("math-verify gave up on %.80a; it has no grade.", result)
        verdict: bool | None = json.loads(reply or "null")
        return verdict

    def _start(self) -> None:
        self.stop()
        script = Path(__file__).with_name("verifier.py")
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, str(script), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._process.stdout
        if (greeting := self._process.stdout.readline().strip()) != b"ready":
            cause = greeting.decode(errors="replace") or "its process ended"
            raise RuntimeError(
                f"math-verify did not start ({cause}); reinstall 'ulens_fast[eval]'."
            )

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:  # closes the pipes and waits
                process.kill()


_verifier = _Verifier()
atexit.register(_verifier.stop)
if hasattr(os, "register_at_fork"):  # two processes on one pipe would take each other's replies
    os.register_at_fork(after_in_child=_verifier.forget)
