import pytest

from tests.support.conformance import ServerConformance
from tests.support.sglang.server import serve
from tests.support.subjects import everything


@pytest.fixture(scope="module")
def engine(llama):
    with serve(llama, everything(llama)) as served:
        yield served


class TestSglang(ServerConformance):
    pass
