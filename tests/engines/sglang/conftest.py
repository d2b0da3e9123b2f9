import os
import runpy
import sys

import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def stand_ins():
    """For the tests that import SGLang themselves."""
    from tests.support.serving import MADE_UP_PACKAGES
    from tests.support.sglang.server import VARIABLES

    os.environ.update({name: value for name, value in VARIABLES.items() if "HOST_IP" in name})
    sys.path.append(site := str(MADE_UP_PACKAGES))
    runpy.run_path(f"{site}/sitecustomize.py")


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    from tests.support.subjects import smol_lm

    return smol_lm(tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.subjects import scripted_llama

    return scripted_llama(tmp_path_factory.mktemp("llama"))
