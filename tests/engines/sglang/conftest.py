import os
import runpy
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_configure():
    """For the tests that import SGLang themselves. transformers looks for torchvision only once."""
    runpy.run_path(str(Path(__file__).parents[2] / "support/made_up_packages/sitecustomize.py"))
    from tests.support.sglang.server import VARIABLES

    os.environ.update({name: value for name, value in VARIABLES.items() if "HOST_IP" in name})


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    from tests.support.subjects import smol_lm

    return smol_lm(tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.subjects import scripted_llama

    return scripted_llama(tmp_path_factory.mktemp("llama"))
