"""Puts the checkout's package in the working folder, where the other stages import it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from .running import ROOT
from .stage import REAL, report, skip


def install():
    if REAL and is_built(ROOT):
        Path("ulens_fast").symlink_to(ROOT / "ulens_fast")
        skip("build", "the checkout's own build is up to date")
        return
    left_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "__pycache__", "results")
    source = shutil.copytree(ROOT, "source", ignore=left_out)
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    pip += ["--disable-pip-version-check", "--no-build-isolation", "--target", ".", f"./{source}"]
    strict = os.environ | {"ULENS_FAST_REQUIRE_EXTENSION": "1"}
    if subprocess.run(pip, env=strict).returncode == 0:
        report("build", 0, "none")
    else:  # Triton can still be checked
        subprocess.run(pip, env=strict | {"CMAKE_ARGS": "-DULENS_CUDA=OFF"}, check=True)
        report("build", 1, "it builds only without the CUDA kernel")


def is_built(root):
    """Whether `pip install -e` built it for this Python, and no source has changed since."""
    module = root / "ulens_fast" / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    origins = (d.read_text("direct_url.json") for d in metadata.distributions(name="ulens_fast"))
    if not module.exists() or not any(f'"{root.as_uri()}"' in (url or "") for url in origins):
        return False
    sources = [root / "CMakeLists.txt", *(root / "csrc").rglob("*.*")]
    return all(source.stat().st_mtime <= module.stat().st_mtime for source in sources)
