"""`monitor_app.py DIRECTORY SCRIPT ...` runs a script, and logs its output and its network calls in DIRECTORY.

On SIGUSR1 it writes how many images and batch tables the process holds in memory.
"""

import gc
import os
import runpy
import signal
import sys
from pathlib import Path

directory, sys.argv = Path(sys.argv[1]), sys.argv[2:]
log_file, calls_file = ((directory / name).open("w", buffering=1) for name in ("log", "calls"))
os.dup2(log_file.fileno(), 1)
os.dup2(log_file.fileno(), 2)


def log_network_call(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        print(*arguments[1][:2], file=calls_file)
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        print(*arguments[:2], file=calls_file)


def write_object_count(*_):
    from cxr_hf.reading import Picture

    gc.collect()
    objects = gc.get_objects()
    strings = [item for item in gc.get_referents(*objects) if type(item) is str]
    count = sum(type(item) is Picture for item in objects)
    count += sum(";base64," in text and "cxr-card" in text for text in strings)  # HTML with an inline image
    count += sum(text.startswith("disc.zip/") for text in strings if len(text) > len("disc.zip/"))  # a batch's cells
    (directory / "count.partial").write_text(str(count))
    (directory / "count.partial").replace(directory / "count")


sys.addaudithook(log_network_call)
signal.signal(signal.SIGUSR1, write_object_count)
runpy.run_path(sys.argv[0], run_name="__main__")
