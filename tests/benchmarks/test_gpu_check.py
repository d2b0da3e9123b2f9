"""The GPU check keeps going, and keeps what it has, when a stage goes wrong."""

import json
import sys

from benchmarks.gpu_check.__main__ import Check, run_waves


def test_stages_are_independent_and_results_are_written_as_they_come(tmp_path, monkeypatch):
    scripts = {
        "crashes": "raise SystemExit('out of memory')",
        "hangs": "print('RESULT {\"batch\": 1}'); import time; time.sleep(600)",
        "looks": "print(open('results.json').read().count('batch'))",
    }
    check = Check(tmp_path / "results.json", tmp_path, rehearse=False)
    monkeypatch.setattr(check, "command", lambda stage: [sys.executable, "-c", scripts[stage]])
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    run_waves(check, [(["crashes", "hangs", "sanitizer"], 1), (["looks"], 11)], seconds=100)

    stages = json.loads(check.output.read_text())["stages"]
    assert {name: stage["status"] for name, stage in stages.items()} == {
        "crashes": "failed",
        "hangs": "timed out",
        "sanitizer": "unavailable",
        "looks": "passed",
    }
    assert stages["crashes"]["log"] == ["out of memory"]
    assert stages["hangs"]["figures"] == [{"batch": 1}]
    assert stages["looks"]["log"] == ["1"]
