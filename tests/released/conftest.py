"""The tests in this directory use only released public names and the command line."""

import json
import tarfile
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState

from cxr_hf.cli import main


@pytest.fixture(scope="session")
def released_directory(tmp_path_factory):
    """The files that `generate_fixtures.py` wrote with release 0c24ae1. Copy a directory before changing it."""
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parent / "fixtures" / "0c24ae1.tar.xz") as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="session")
def expected(released_directory):
    """The results that the release computed from those files."""
    return json.loads((released_directory / "expected.json").read_text())


@pytest.fixture(autouse=True)
def enter_released_directory(released_directory, monkeypatch):
    monkeypatch.chdir(released_directory)


@pytest.fixture
def use_float32(monkeypatch):
    """accelerate keeps its precision in process-wide state, which other tests also initialize."""
    monkeypatch.setenv("CXR_FLOAT32", "1")
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def run_cli(capsys):
    """Runs `cxr` in-process, asserts exit code 0 and returns stdout."""

    def run(*arguments):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert exit_code == 0, output.err
        return output.out

    return run
