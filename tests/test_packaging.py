"""Builds from source: the distribution as users get it, and the kernel under sanitizers."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support import tiny

pytestmark = pytest.mark.builds
ROOT = Path(__file__).parents[1]


def python(*arguments, cwd, check=True, **variables):
    tools = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": tools, **{k: str(v) for k, v in variables.items()}}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.fixture
def source(tmp_path):
    built = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=built)


def test_a_wheel_built_from_the_sdist_without_nvcc_runs_the_main_job(source, tmp_path, model):
    python("-m", "build", "--no-isolation", cwd=source, CMAKE_ARGS="-DCMAKE_CUDA_COMPILER=NOTFOUND")
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    installed = tmp_path / "site" / "ulens_fast"
    assert {path.name.split("-")[0] for path in installed.parent.iterdir()} == {"ulens_fast"}
    assert (installed / "triton_kernels" / "readout.py").is_file()
    for path in (ROOT / "ulens_fast").rglob("*"):
        if path.is_file() and path.suffix not in (".pyc", ".so"):
            assert (installed / path.relative_to(ROOT / "ulens_fast")).is_file()

    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    tiny.space().save(tmp_path / "space")
    script = (
        "from ulens_fast.cli import main, __file__ as where; print(where);"
        "main(['doctor', '--json']);"
        "main('ask Why? --model model --space space --max-new-tokens 3 --json'.split())"
    )
    printed = python("-c", script, cwd=tmp_path, PYTHONPATH=installed.parent).stdout
    where, doctor, answer = printed.splitlines()
    assert Path(where).is_relative_to(installed)
    assert "built without nvcc" in json.loads(doctor)["backends"]["cuda"]
    assert json.loads(answer)["score"] > 0


def test_a_checkout_with_no_compiled_module_says_so(source):
    # -S keeps an editable install's import hook from supplying the module.
    libraries = os.pathsep.join(path for path in sys.path if path.endswith("site-packages"))
    script = "from ulens_fast import attach"
    done = python("-S", "-c", script, cwd=source, check=False, PYTHONPATH=libraries)
    assert "has no compiled module" in done.stderr
    assert "pip install -e ." in done.stderr


def test_importing_the_package_does_not_load_transformers_or_triton():
    script = "import sys; from ulens_fast import attach, Policy, Tracer\n"
    script += "print(HEAVY & sys.modules.keys())"
    script = script.replace("HEAVY", "{'transformers', 'triton', 'vllm', *LAZY}")
    script = script.replace("LAZY", "('ulens_fast.evaluation', 'ulens_fast.view')")
    assert python("-c", script, cwd=ROOT).stdout.strip() == "set()"


def test_attach_with_a_given_space_loads_only_what_it_needs():
    script = """
import sys, torch, ulens_fast
from tests.support import tiny
lens = ulens_fast.attach(model := tiny.model(), tiny.tokenizer(), space=tiny.space())
model.generate(torch.tensor([[1, 2]]), max_new_tokens=3)
print(lens.last[0].readout_at, *sys.modules)
"""
    readout_at, *loaded = python("-c", script, cwd=ROOT).stdout.split()
    unneeded = (
        *("evaluation", "view", "cli", "fitting.fit", "fitting.jacobian", "models.passes"),
        *("core.grounding", "core.policy", "core.spans", "core.settings"),
        *("engines.hf.steer", "engines.hf.continuous", "engines.llama_cpp", "engines.vllm"),
    )
    assert readout_at == "prompt_end"
    assert {f"ulens_fast.{name}" for name in unneeded}.isdisjoint(loaded)


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")
def test_the_cpu_kernel_under_address_and_undefined_behaviour_sanitizers(source):
    options = "-DULENS_SANITIZE=ON -DULENS_CUDA=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O1"
    python("setup.py", "build_ext", "--inplace", cwd=source, CMAKE_ARGS=options)
    assert b"__asan_report_load" in next(source.glob("ulens_fast/_native*.so")).read_bytes()
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    done = python(
        *("-m", "pytest", "-q", "-x", "-s", "-k", "cpu or threads or row_log"),
        *("tests/ops/test_readout.py", "tests/ops/test_record.py", "tests/core/test_row_log.py"),
        cwd=source,  # which puts the sanitized build first on the path
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )
    assert " passed" in done.stdout
