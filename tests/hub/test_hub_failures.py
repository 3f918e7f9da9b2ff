"""A full disk, a long name and a signal each give an error or recover, and a retry works."""

import errno
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from cxr_hf.cli import main
from cxr_hf.utils.directories import create_output_directory

pytestmark = pytest.mark.integration

# `cxr export`, with an export that writes one file and then waits for a line on stdin.
_BLOCKED_EXPORT = """
import sys
from cxr_hf.cli import hub, main
from cxr_hf.utils.directories import create_output_directory

def run_export(arguments):
    with create_output_directory(arguments.output) as directory:
        (directory / "partial").write_text("weights")
        print("writing")
        sys.stdin.readline()
    return 0

hub.run_export = run_export
sys.exit(main(["export", "compact", "--output", sys.argv[1]]))
"""


@contextmanager
def start_blocked_export(output, hangup_handler=signal.SIG_DFL):
    script = f"import signal; signal.signal(signal.SIGHUP, signal.{hangup_handler.name})\n{_BLOCKED_EXPORT}"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script, output], text=True, **pipes) as process:
        assert process.stdout.readline() == "writing\n"
        yield process


@contextmanager
def limit_file_size(byte_count):
    """A write past it fails with EFBIG, where a full disk gives ENOSPC."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_terminated_export_leaves_no_output(tmp_path, signal_number):
    with start_blocked_export(tmp_path / "model") as process:
        process.send_signal(signal_number)
        assert (process.wait(), process.stderr.read()) == (128 + signal_number, "")
    assert list_names(tmp_path) == []


def test_export_under_nohup_survives_sighup(tmp_path):
    with start_blocked_export(tmp_path, signal.SIG_IGN) as process:
        process.send_signal(signal.SIGHUP)
        process.communicate("\n")
    assert (process.returncode, list_names(tmp_path)) == (0, ["partial"])


@pytest.mark.parametrize("output", [".", "model"])
def test_retry_removes_a_killed_export(user_run, exported_model, tmp_path, output):
    with start_blocked_export(tmp_path / output) as process:
        process.kill()
    assert list(tmp_path.rglob("partial"))
    assert main(["export", str(user_run), "--output", str(tmp_path / output)]) == 0
    assert list_names(tmp_path / output) == list_names(exported_model)
    assert list(tmp_path.glob(".*")) == []


def test_export_keeps_the_directory_of_a_running_export(tmp_path):
    with start_blocked_export(tmp_path / "first") as process:
        with create_output_directory(tmp_path / "second"), create_output_directory(tmp_path / "third"):
            pass
        process.communicate("\n")
    assert list_names(tmp_path) == ["first", "second", "third"]
    assert list_names(tmp_path / "first") == ["partial"]


def test_export_reports_a_failed_write_of_the_weights(user_run, tmp_path, capsys):
    arguments = ["export", str(user_run), "--output", str(tmp_path)]
    with limit_file_size((user_run / "model.safetensors").stat().st_size // 2):
        assert main(arguments) == 2
    message = capsys.readouterr().err
    assert os.strerror(errno.EFBIG) in message and str(tmp_path) in message
    assert list_names(tmp_path) == []
    assert main(arguments) == 0


def test_output_name_over_255_characters_fails_before_the_export(tmp_path):
    with create_output_directory(tmp_path / ("n" * 255)):
        pass
    with pytest.raises(OSError) as raised, create_output_directory(tmp_path / ("n" * 256)):
        pytest.fail("the export started")
    assert (raised.value.errno, raised.value.filename) == (errno.ENAMETOOLONG, str(tmp_path / ("n" * 256)))
    assert list_names(tmp_path) == ["n" * 255]
