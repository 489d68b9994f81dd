from types import SimpleNamespace

import pytest

from flatfit.cli import run


@pytest.fixture
def flatfit_(capsys):
    """Runs a command line in this process."""

    def call(*arguments):
        status = run([str(argument) for argument in arguments])
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return call


@pytest.fixture
def file(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write
