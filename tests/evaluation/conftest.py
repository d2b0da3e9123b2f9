import pytest

from ulens_fast.cli import main


@pytest.fixture
def cli(capsys):
    def run(*arguments, fails=False):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert code == int(fails), printed.err
        return printed.err if fails else printed.out

    return run
