import os
import sys
from pathlib import Path

import pytest

# Without the first four, vLLM reaches for addresses outside this machine.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
)
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def stand_ins(tmp_path_factory):
    """Makes `cpu_standins` a plugin of this process and of those that it starts."""
    site = tmp_path_factory.mktemp("site")
    (info := site / "cpu_standins-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: cpu_standins\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[vllm.general_plugins]\ncpu_standins = cpu_standins:register\n"
    )
    (site / "cpu_standins.py").symlink_to(
        Path(__file__).parents[2] / "support/vllm/cpu_standins.py"
    )
    sys.path.append(str(site))
    path = os.pathsep.join([str(Path(__file__).parents[3]), str(site)])
    os.environ.update(PYTHONPATH=path, VLLM_CACHE_ROOT=str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    from tests.support.subjects import smol_lm

    return smol_lm(tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    from tests.support.subjects import tiny_qwen3

    return tiny_qwen3(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.subjects import scripted_llama

    return scripted_llama(tmp_path_factory.mktemp("llama"))
