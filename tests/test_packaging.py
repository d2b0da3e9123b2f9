"""Builds from source: the distribution as users get it, and the kernel under sanitizers."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.support import made_up, oracle, tiny
from ulens_fast import Trace

pytestmark = pytest.mark.builds
ROOT = Path(__file__).parents[1]
# In a copy of the source, whose own build is then first on the path.
KERNEL_CASES = (
    *("-m", "pytest", "-q", "-x", "-s", "-k", "cpu or threads or row_log or native_entry"),
    *("tests/ops/test_readout.py", "tests/ops/test_record.py", "tests/core/test_row_log.py"),
)


def python(*arguments, cwd, check=True, **variables):
    tools = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": tools, **{k: str(v) for k, v in variables.items()}}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.fixture
def source(tmp_path):
    built = shutil.ignore_patterns(
        ".*", "build", "dist", "wheelhouse", "*.egg-info", "*.so", "__pycache__"
    )
    return shutil.copytree(ROOT, tmp_path / "source", ignore=built)


def unpacked(folder, site):
    """The package's folder, out of the one wheel in `folder`."""
    [wheel] = folder.glob("*.whl")
    shutil.unpack_archive(wheel, site, "zip")
    installed = site / "ulens_fast"
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"ulens_fast"}
    assert (installed / "triton_kernels" / "readout.py").is_file()
    for path in (ROOT / "ulens_fast").rglob("*"):
        if path.is_file() and path.suffix not in (".pyc", ".so"):
            assert (installed / path.relative_to(ROOT / "ulens_fast")).is_file()
    return installed


def isolated(site):
    """With -S, this keeps an editable install's import hook from supplying any module."""
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    return {"PYTHONPATH": os.pathsep.join([str(site), *libraries])}


def main_job(installed, model):
    """What `doctor` prints, and the warnings of two answers, whose traces are checked here."""
    folder = installed.parents[1]
    model.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    tiny.space().save(folder / "space")
    ask = "ask Why? --model model --dtype float32 --space space --max-new-tokens 3 --json"
    script = (
        "from ulens_fast.cli import main, __file__ as where; print(where);"
        f"main({ask.split()}); main({ask.split()}); main(['doctor', '--json'])"
    )
    done = python("-S", "-c", script, cwd=folder, **isolated(installed.parent))
    where, answer, _, doctor = done.stdout.splitlines()
    assert Path(where).is_relative_to(installed)
    trace, prompt = Trace.from_dict(json.loads(answer)["trace"]), "user: Why?<eos>\nassistant: "
    oracle.assert_teacher_forced(trace, model, tiny.space(), tiny.ids(prompt))
    return json.loads(doctor), done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="repairs a Linux wheel")
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++ on the path")
def test_a_repaired_wheel_from_clang_with_a_broken_nvcc_runs_the_main_job(source, tmp_path, model):
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\ntouch {tmp_path}/tried; exit 1\n")
    nvcc.chmod(0o755)
    python("-m", "build", "--no-isolation", cwd=source, CXX="clang++", CUDA_HOME=tmp_path)
    assert (tmp_path / "tried").exists()
    python("-m", "auditwheel", "repair", *source.glob("dist/*.whl"), cwd=source)
    installed = unpacked(source / "wheelhouse", tmp_path / "site")  # with no library beside it
    module = next(installed.glob("_native*.so")).read_bytes()
    assert b"clang version" in module
    assert b"omp.so" not in module

    doctor, warnings = main_job(installed, model)
    assert "built without nvcc" in doctor["backends"]["cuda"]
    assert doctor["defaults"]["backend"] == "cpu"
    assert "C++ extension" not in warnings

    shutil.copy(next(installed.glob("_native*.so")), source / "ulens_fast")
    assert " passed" in python(*KERNEL_CASES, cwd=source).stdout


def test_with_no_compiler_it_installs_and_says_once_what_is_slower(source, tmp_path, model):
    build = "-m", "build", "--wheel", "--no-isolation"
    options = {"cwd": source, "CXX": tmp_path / "absent"}
    assert python(*build, **options, check=False, ULENS_FAST_REQUIRE_EXTENSION=1).returncode
    python(*build, **options, ULENS_FAST_REQUIRE_EXTENSION="")
    doctor, warnings = main_job(unpacked(source / "dist", tmp_path / "site"), model)
    assert "without its C++ extension" in doctor["backends"]["cpu"]
    assert doctor["defaults"]["backend"] == "torch"
    assert warnings.count("install GCC or Clang") == 1


def test_a_build_in_place_that_fails_leaves_no_earlier_module(source, tmp_path):
    (module := source / "ulens_fast" / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}").touch()
    options = {"CXX": tmp_path / "absent", "ULENS_FAST_REQUIRE_EXTENSION": ""}
    python("setup.py", "build_ext", "--inplace", cwd=source, **options)
    assert not module.exists()


def test_a_checkout_with_no_compiled_module_says_so(source):
    script = "from ulens_fast import attach"
    done = python("-S", "-c", script, cwd=source, check=False, **isolated(source))
    assert "has no compiled module" in done.stderr
    assert "pip install -e ." in done.stderr


def test_importing_the_package_does_not_load_transformers_or_triton():
    script = "import sys; from ulens_fast import attach, Policy, Tracer\n"
    script += "print(HEAVY & sys.modules.keys())"
    script = script.replace("HEAVY", "{'transformers', 'triton', 'vllm', *LAZY}")
    script = script.replace("LAZY", "('ulens_fast.evaluation', 'ulens_fast.view')")
    assert python("-c", script, cwd=ROOT).stdout.strip() == "set()"


def test_the_commands_that_only_read_scores_load_no_torch(tmp_path):
    made_up.write(tmp_path / "a.jsonl", made_up.scored())
    tiny.space().save(tmp_path / "space")
    script = """
import sys
from ulens_fast.cli import main
assert not main("calibrate a.jsonl --max-error 0.3 --space space -o policy.json".split())
assert not main("eval --scored a.jsonl".split())
assert not main("view a.jsonl --policy policy.json".split())
print({"torch", "sklearn", "scipy.stats"} & sys.modules.keys())
"""
    assert python("-c", script, cwd=tmp_path).stdout.splitlines()[-1] == "set()"
    asked = python("-X", "importtime", "-m", "ulens_fast", "--help", cwd=tmp_path)
    assert "calibrate" in asked.stdout
    assert "numpy" not in asked.stderr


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
    options += f" -DDLPACK_FOLDERS={Path(torch.__file__).parent}/include/ATen"  # its other home
    python("setup.py", "build_ext", "--inplace", cwd=source, CMAKE_ARGS=options)
    assert b"__asan_report_load" in next(source.glob("ulens_fast/_native*.so")).read_bytes()
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    done = python(
        *KERNEL_CASES,
        cwd=source,
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )
    assert " passed" in done.stdout
