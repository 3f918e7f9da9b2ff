import pytest

from cxr_hf.benchmark import bootstrap


@pytest.fixture(autouse=True)
def without_loader_workers(monkeypatch):
    """pytest-xdist's processes already use every core, and have threads, which make a fork unsafe."""
    monkeypatch.setenv("CXR_NUM_WORKERS", "0")


@pytest.fixture
def without_slow_steps(monkeypatch):
    """Garbage collection, plots and the bootstrap each take longer than a tiny run's training."""
    monkeypatch.setattr("accelerate.Accelerator.free_memory", lambda self: None)
    monkeypatch.setattr("cxr_hf.training.report.plot_curves", lambda *arguments: None)
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 20)
