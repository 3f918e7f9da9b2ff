"""Every published metric follows from the stored predictions. `make results ARGS=--only` rewrites the pages."""

import pytest
from doc_tables import PAGES, render_page

from cxr_hf.benchmark.audits.run import refresh_report
from cxr_hf.benchmark.records import compute_results
from cxr_hf.benchmark.reports import read_bundled_results
from cxr_hf.utils.storage import read_json
from cxr_hf.zoo.registry import ZOO_DIRECTORY, list_bundled_models

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("name", list_bundled_models())
def test_results_follow_from_the_predictions(name):
    saved, computed = read_bundled_results(name)["by_source"], compute_results([ZOO_DIRECTORY / name])["by_source"]
    assert saved.keys() == computed.keys()
    for source, metrics in computed.items():
        assert saved[source] == {metric: pytest.approx(estimate, abs=2e-4) for metric, estimate in metrics.items()}


@pytest.mark.parametrize("name", list_bundled_models())
def test_audits_follow_from_the_predictions_and_equal_the_results(name):
    def list_estimates(content):
        if isinstance(content, dict) and "low" in content:
            return [content]
        values = content.values() if isinstance(content, dict) else content if isinstance(content, list) else []
        return [estimate for value in values for estimate in list_estimates(value)]

    stored, by_source = read_json(ZOO_DIRECTORY / name / "audit.json"), read_bundled_results(name)["by_source"]
    for entry, refreshed in zip(stored["audits"], refresh_report(ZOO_DIRECTORY / name)["audits"], strict=True):
        assert entry | {"figures": None, "bars": None} == refreshed | {"figures": None, "bars": None}
    figures = {entry["name"]: entry["figures"] for entry in stored["audits"]}
    estimates = [figures["false_covid"], figures["calibration"], figures["finding_calibration"]]
    estimates += [recall["new"] for recall in figures["held_out_source"]["recalls"]]
    estimates += [finding["model"] for finding in figures["finding_gain"].get("by_finding", {}).values()]
    published = list_estimates(by_source)
    assert len(list_estimates(estimates)) > 10
    assert [estimate for estimate in list_estimates(estimates) if estimate not in published] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_follow_from_the_results(page):
    assert "<!-- figures:" in page.read_text()
    assert page.read_text() == render_page(page)
