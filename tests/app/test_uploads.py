import os
import subprocess
import sys
import time

import pytest
from serving import list_files
from synthetic import write_file

from cxr_hf.ui.uploads import (
    UPLOAD_DIRECTORY_PREFIX,
    UPLOAD_TTL_SECONDS,
    create_upload_directory,
    read_upload,
    remove_expired_uploads,
)


@pytest.fixture(autouse=True)
def set_upload_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))


def test_expired_upload_is_removed_unless_acquired(tmp_path):
    expired, acquired = (write_file(tmp_path / name / "a.png", b"pixels") for name in ("expired", "batch"))
    recent = tmp_path / "recent" / "a.png"

    def read_after_cleanup(source):
        for path in tmp_path.iterdir():
            os.utime(path, (0, time.time() - UPLOAD_TTL_SECONDS - 1))
        write_file(recent, b"pixels")
        remove_expired_uploads(tmp_path)
        return source.read()

    assert read_upload({"path": str(acquired)}, read_after_cleanup) == b"pixels"
    assert not expired.exists()
    assert list_files(tmp_path) == [recent]


@pytest.mark.integration
def test_start_up_removes_uploads_of_killed_app(tmp_path):
    script = (
        "import os, pathlib, sys\n"
        "from cxr_hf.utils.directories import create_temporary_directory\n"
        "with create_temporary_directory(pathlib.Path(sys.argv[1]), sys.argv[2]) as directory:\n"
        "    (directory / 'a.png').touch()\n"
        "    os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path, UPLOAD_DIRECTORY_PREFIX])
    assert list_files(tmp_path)
    with create_upload_directory():
        assert list_files(tmp_path) == []
