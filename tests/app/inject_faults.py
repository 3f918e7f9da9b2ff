"""`inject_faults.py FAULTS SCRIPT ...` runs the app. A function named in the file FAULTS raises while it is named.

No large model runs: each is `compact`, and its preparation lasts as long as FAULTS names `slow_preparation`.
While FAULTS names `zero_ttl`, any use of an image makes it expire at once.
"""

import runpy
import sys
import time
from pathlib import Path

from gradio.state_holder import SessionState

from cxr_hf.inference.backends import load_backend
from cxr_hf.ui import inputs, leaderboard_tab, predict_tab, texture_tab

faults_path, sys.argv = Path(sys.argv[1]), sys.argv[2:]


def inject_fault(owner, name):
    original = getattr(owner, name)

    def call_or_raise(*args, **kwargs):
        if name in faults_path.read_text().split():
            raise OverflowError(f"{faults_path} holds private-content")
        return original(*args, **kwargs)

    setattr(owner, name, call_or_raise)


def prepare_stub_backend(_):
    while "slow_preparation" in faults_path.read_text().split():
        time.sleep(0.1)
    return load_backend("compact")


def store_state(session, key, value, original=SessionState.__setitem__):
    original(session, key, value)
    if isinstance(value, inputs.ImageSlot) and "zero_ttl" in faults_path.read_text().split():
        session._state_ttl[key] = 0, session._state_ttl[key][1]


SessionState.__setitem__ = store_state
inputs.prepare_backend = prepare_stub_backend
for name in ("read_upload", "prepare_backend"):
    inject_fault(inputs, name)
for name in ("get_backend", "start_preparation"):
    inject_fault(inputs.ServedModels, name)
inject_fault(texture_tab, "render_maps")
inject_fault(predict_tab, "render_evaluation")
for name in ("build_leaderboard", "read_entry", "create_card_markdown"):
    inject_fault(leaderboard_tab, name)
runpy.run_path(sys.argv[0], run_name="__main__")
