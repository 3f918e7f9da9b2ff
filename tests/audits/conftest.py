import pytest

from cxr_hf.benchmark.audits import generalization, robustness
from cxr_hf.benchmark.audits.perturbations import BORDER_PERTURBATIONS


@pytest.fixture(autouse=True)
def skip_slow_rendering(monkeypatch, request):
    """Reliability diagrams and screenshots would take most of a test's time. Only the test on real X-rays has them."""
    uses_real_xrays = request.node.get_closest_marker("network")
    name = "Viewer screenshot" if uses_real_xrays else "White border"
    monkeypatch.setattr(robustness, "BORDER_PERTURBATIONS", {name: BORDER_PERTURBATIONS[name]})
    if not uses_real_xrays:
        monkeypatch.setattr(generalization, "MAX_PLOTS", 0)
