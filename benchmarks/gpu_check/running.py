"""Runs each stage in a process of its own, so that one that fails or hangs spares the rest."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from . import table
from .stage import PREFIX, REHEARSAL_VARIABLE

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 10
_FOLDERS = re.compile(r"(?<![\w.])/(?:[\w.@+-]+/)+")


class Run:
    """Rewrites `output` and the table beside it whenever a stage finds anything."""

    def __init__(self, stages, output, work, rehearse):
        self.stages, self.output, self.work, self.rehearse = stages, output, work, rehearse
        self._began, self._lock = time.monotonic(), threading.Lock()
        self.stopped = False
        self.results = {
            "date": time.strftime("%Y-%m-%d"),
            "rehearsal": rehearse,
            "machine": {},
            "stages": {stage.name: {"status": "waiting"} for stage in stages},
            "claims": {},
        }
        # Stages start in `work`, where the checkout's package cannot hide the one that was built.
        for name in ("benchmarks", "tests", "csrc", "pyproject.toml"):
            (work / name).symlink_to(ROOT / name)

    def leave_out(self, stage, reason):
        self._update(self.results["stages"][stage.name], status="not run", reason=reason)

    def stop(self):
        """Ends the stages under way. No other will start."""
        self.stopped = True

    def execute(self, stage):
        """Returns whether the stage finished."""
        if self.stopped:
            return False
        entry, began, log = self.results["stages"][stage.name], time.monotonic(), []
        self._update(entry, status="running")
        with self._process(stage) as process:
            for line in process.stdout:
                if line.startswith(PREFIX):
                    self._record(entry, json.loads(line.removeprefix(PREFIX)))
                elif line.strip():
                    log.append(_FOLDERS.sub("", line.rstrip().replace(str(Path.home()), "~"))[:300])
        now = time.monotonic()
        if process.returncode == 0 and "reason" in entry:
            status = "not run"
        elif process.returncode == 0 and all(c.key in self.results["claims"] for c in stage.claims):
            status = "finished"
        elif self.stopped:
            return False
        else:
            status = "timed out" if now - began >= stage.seconds else "failed"
        seconds = round(now - began)
        self._update(entry, status=status, seconds=seconds, ended_at=round(now - self._began))
        if table.went_wrong(self.results, stage):
            self._update(entry, log=log[-200:])
            print(*log[-40:], sep="\n")
        print(f"{stage.name}: {entry.get('reason', status)} ({seconds} s)", flush=True)
        return status == "finished"

    def _record(self, entry, told):
        if "claim" in told:
            self._update(self.results["claims"], **{told.pop("claim"): told})
        elif "not_run" in told:
            self._update(entry, reason=told["not_run"])
        elif "machine" in told:
            self._update(self.results, **told)
        else:
            self._update(entry, details=[*entry.get("details", []), told])

    def _update(self, part, **fields):
        self.output.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.output.with_suffix(".tmp")
        with self._lock:
            part.update(fields)
            for path, text in (
                (self.output, json.dumps(self.results, indent=1) + "\n"),
                (self.output.with_suffix(".md"), table.markdown(self.results, self.stages)),
            ):
                temporary.write_text(text, "utf-8")
                temporary.replace(path)

    def _command(self, stage):
        return [sys.executable, "-m", f"{__package__}.stage", *stage.call.split()]

    @contextlib.contextmanager
    def _process(self, stage):
        variables = {
            REHEARSAL_VARIABLE: str(int(self.rehearse)),
            "TRITON_INTERPRET": str(int(self.rehearse)),
            "HF_HUB_OFFLINE": "1",
            "ULENS_FAST_CACHE": str(self.work / "cache"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self.work), os.getenv("PYTHONPATH")])),
            **({"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if self.rehearse else {}),
        }
        process = subprocess.Popen(
            self._command(stage),
            cwd=self.work,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        watchdog = threading.Thread(target=self._watch, args=(process, stage.seconds))
        watchdog.start()
        with process:
            yield process
        watchdog.join()

    def _watch(self, process, seconds):
        """Ends a stage that is late, and any worker that outlives its stage."""
        deadline = time.monotonic() + seconds
        while process.poll() is None and time.monotonic() < deadline and not self.stopped:
            time.sleep(0.1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)  # pytest prints its failures; a server is stopped
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            os.killpg(process.pid, signal.SIGKILL)
