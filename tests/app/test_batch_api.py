"""Batches through their HTTP routes, without a browser."""

import csv
import io
import json
import os
import secrets
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import openpyxl
import pytest
from batch_model import BLOCKING_LEVEL, FAILING_LEVEL, LevelModel, encode_level
from bs4 import BeautifulSoup
from fastapi import FastAPI
from serving import list_files, wait_until
from starlette.testclient import TestClient
from synthetic import encode_zip, write_file

from cxr_hf.cli import main
from cxr_hf.reading import MAX_FILE_BYTES
from cxr_hf.ui import batch_api, batch_jobs, inputs
from cxr_hf.ui.batch_table import PAGE_SIZE
from cxr_hf.ui.inputs import ServedModels
from cxr_hf.zoo.registry import ModelError

NORMAL_IMAGE, COVID_IMAGE = encode_level(20), encode_level(240)
LEADING_IMAGES = {f"{index:03}.png": NORMAL_IMAGE for index in range(64)}  # more than the model takes at once
LABELLED_IMAGES = {"a.png": NORMAL_IMAGE, "b.png": encode_level(200), "c.png": COVID_IMAGE, "d.png": encode_level(90)}
LABELS = b"file,label\na.png,normal\nb.png,normal\nc.png,covid\nd.png,covid\nabsent.png,covid\n"


class User:
    def __init__(self, api):
        self.client = TestClient(api, headers={"X-Batch-Token": secrets.token_hex(16)})

    def create_batch(self, sizes, model="level"):
        self.batch_id = secrets.token_hex()
        self.path = f"/batches/{self.batch_id}"
        files = [{"name": name, "size": size} for name, size in sizes.items()]
        return self.client.put(self.path, json={"model": model, "files": files})

    def start_batch(self, files, model="level"):
        contents = list(files.values())
        for index in self.create_batch({name: len(content) for name, content in files.items()}, model).json():
            self.client.put(f"{self.path}/files/{index}", content=contents[index]).raise_for_status()
        self.client.post(f"{self.path}/start").raise_for_status()

    def run_batch(self, files):
        self.start_batch(files)
        self.wait_until_idle()

    def wait_until_idle(self):
        wait_until(lambda: not self.get_view()["is_active"])

    def get_view(self, **query):
        return self.client.post("/view", json={"batch_id": self.batch_id, **query}).json()

    def get_region(self, name, **query):
        return BeautifulSoup(self.get_view(**query)["regions"][name], "html.parser")

    def get_heading(self):
        return self.get_region("summary").h2.text

    def list_file_names(self, **query):
        return [row.td.text for row in self.get_region("table", **query).select("tbody tr")]

    def get_html(self, path):
        return BeautifulSoup(self.client.get(f"{self.path}/{path}").json(), "html.parser")

    def download(self, kind="predictions"):
        return self.client.get(f"{self.path}/downloads/{kind}").json()


@pytest.fixture
def server(tmp_path, monkeypatch):
    (upload_directory := tmp_path / "uploads").mkdir()
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(upload_directory))
    model = LevelModel()
    with closing(batch_jobs.BatchStore(ServedModels([model.backend]))) as store:
        api = batch_api.create_batch_api(store)
        yield SimpleNamespace(store=store, model=model, uploads=upload_directory, create_user=lambda: User(api))
    model.resume.set()
    assert list_files(upload_directory) == []


@pytest.fixture
def user(server):
    return server.create_user()


def test_sorting_and_filtering_cover_every_row(user):
    members = {f"healthy/{index:03}.png": NORMAL_IMAGE for index in range(500)} | {"damaged.png": b""}
    members |= {f"ill/{index:03}.png": encode_level(150 + index) for index in range(100)}
    user.run_batch({"a.zip": encode_zip(members)})
    most_abnormal = [f"a.zip/ill/{index:03}.png" for index in range(99, 99 - PAGE_SIZE, -1)]
    for key in ("abnormal", "label:covid", "finding:effusion"):
        assert user.list_file_names(sort=key, descending=True) == most_abnormal
    for descending in (False, True):  # a page past the end is the last page
        assert user.list_file_names(sort="abnormal", descending=descending, page=999) == ["a.zip/damaged.png"]
    # (level / 255) ** 4 reaches the threshold of 0.5 at level 215.
    assert user.list_file_names(tag="finding:effusion")[0] == "a.zip/ill/065.png"
    assert user.list_file_names(tag="abnormal", search="099.PNG") == ["a.zip/ill/099.png"]
    counts = {button["data-value"]: button.b.text for button in user.get_region("filters").select("button")}
    expected = {"": "601", "label:normal": "500", "abnormal": "100", "error": "1", "finding:effusion": "35"}
    assert expected.items() <= counts.items()
    cells = user.get_region("table", sort="abnormal", descending=True).select("tbody tr td")
    assert cells[2].text == f"{249 / 255:.1%}"


def test_stopped_batch_survives_the_next_upload_and_downloads_as_partial(server, user):
    user.start_batch(LEADING_IMAGES | {"blocked.png": encode_level(BLOCKING_LEVEL), "last.png": NORMAL_IMAGE})
    wait_until(lambda: user.get_view()["row_count"])
    assert 0 < len(list_files(server.uploads)) < 66  # each upload is deleted once it has been read
    user.client.post(f"{user.path}/stop")
    assert list_files(server.uploads) == []
    count, stopped_id = user.get_view()["row_count"], user.batch_id
    server.model.resume.set()
    stopped_download = user.download()
    assert stopped_download["name"] == f"predictions-level-partial-{count}-of-66.csv"
    assert len(stopped_download["content"].splitlines()) == count + 1

    user.run_batch({"next.png": COVID_IMAGE})
    assert user.download()["name"] == "predictions-level.csv"
    assert [button["data-value"] for button in user.get_region("history").select("button")][1:] == [stopped_id]
    assert user.client.get(f"/batches/{stopped_id}/downloads/predictions").json() == stopped_download


def test_users_beyond_the_worker_count_wait_in_order(server):
    users = [server.create_user() for _ in range(batch_jobs.WORKER_COUNT + 2)]
    *running_users, third_user, fourth_user = users
    for index, user in enumerate(users):
        user.start_batch({f"{index}.png": encode_level(BLOCKING_LEVEL)})
    wait_until(lambda: all(user.get_heading().startswith("Predicting") for user in running_users))
    assert third_user.get_heading() == fourth_user.get_heading() == "Waiting"
    assert "1 more" in fourth_user.get_region("summary").text
    third_user.client.post(f"{third_user.path}/stop")
    assert "1 more" not in fourth_user.get_region("summary").text
    server.model.resume.set()
    fourth_user.wait_until_idle()
    assert fourth_user.list_file_names() == ["3.png"]
    assert (third_user.get_heading(), third_user.list_file_names()) == ("Stopped", [])


def test_model_in_preparation_delays_no_other_batch_and_its_failure_is_shown(server, user, monkeypatch):
    def prepare_backend(_):
        assert server.model.resume.wait(120)
        raise ModelError("private-path")

    monkeypatch.setattr(inputs, "prepare_backend", prepare_backend)
    loading_users = [server.create_user() for _ in range(batch_jobs.WORKER_COUNT)]
    for loading_user in loading_users:
        loading_user.start_batch({"a.png": NORMAL_IMAGE}, "resnet50")
    user.run_batch({"a.png": NORMAL_IMAGE})
    assert (user.get_heading(), loading_users[0].get_heading()) == ("1 file", "Loading resnet50")
    server.model.resume.set()
    wait_until(lambda: all(loading_user.get_heading() == "Failed" for loading_user in loading_users))
    assert "private-path" not in loading_users[0].get_region("summary").text
    assert list_files(server.uploads) == []


def test_batch_is_reachable_only_with_its_token(server, user):
    user.run_batch({"mrs-jones.png": NORMAL_IMAGE})
    other_user = server.create_user()
    other_user.batch_id = user.batch_id
    assert "mrs-jones" not in json.dumps(other_user.get_view())
    for path in ("rows/0", "evaluation", "downloads/predictions"):
        assert other_user.client.get(f"{user.path}/{path}").status_code == 404
        assert other_user.client.get(f"{user.path}/{path}", headers={"X-Batch-Token": ""}).status_code == 422
        assert user.client.get(f"{user.path}/{path}").headers["Cache-Control"] == "no-store"
    other_user.client.delete(user.path)
    assert user.list_file_names() == ["mrs-jones.png"]
    user.client.delete(user.path)
    assert user.client.get(f"{user.path}/rows/0").status_code == 404


def test_results_expire_unless_used_and_a_stalled_upload_is_deleted(server, monkeypatch):
    idle_user, active_user, uploading_user = (server.create_user() for _ in range(3))
    for user in (idle_user, active_user):
        user.run_batch({"a.png": NORMAL_IMAGE})
    uploading_user.create_batch({"a.png": 6, "b.png": 6})
    uploading_user.client.put(f"{uploading_user.path}/files/0", content=b"pixels")
    server.store.remove_expired_batches()
    assert len(list_files(server.uploads)) == 1

    def advance_clock(seconds):
        monkeypatch.setattr(batch_jobs, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + seconds))
        server.store.remove_expired_batches()

    advance_clock(batch_jobs.RESULT_TTL_SECONDS - 200)
    assert active_user.list_file_names() == ["a.png"]
    assert (uploading_user.get_heading(), list_files(server.uploads)) == ("Failed", [])
    advance_clock(batch_jobs.RESULT_TTL_SECONDS + 1)
    assert (idle_user.list_file_names(), active_user.list_file_names()) == ([], ["a.png"])


def test_upload_that_arrives_during_a_stop_is_not_kept(server, user, monkeypatch):
    user.create_batch({"a.png": 6})
    (batch,) = server.store.list_batches(user.client.headers["X-Batch-Token"]).values()
    remove_directory = os.rmdir

    def upload_and_remove_directory(*args, **kwargs):
        with suppress(FileNotFoundError):
            batch.get_upload_path(0).write_bytes(b"pixels")
        remove_directory(*args, **kwargs)

    monkeypatch.setattr(os, "rmdir", upload_and_remove_directory)
    user.client.post(f"{user.path}/stop").raise_for_status()
    assert list(server.uploads.iterdir()) == []


def test_repeated_requests_run_a_batch_once(user):
    user.create_batch({"a.png": len(COVID_IMAGE)})
    user.client.put(f"{user.path}/files/0", content=COVID_IMAGE[:20])
    assert user.client.put(user.path, json={"model": "level", "files": [{"name": "a.png", "size": 1}]}).json() == [0]
    user.client.put(f"{user.path}/files/0", content=COVID_IMAGE)
    for _ in range(2):
        user.client.post(f"{user.path}/start").raise_for_status()
    user.wait_until_idle()
    assert user.list_file_names(tag="label:covid") == user.list_file_names() == ["a.png"]


@pytest.mark.parametrize("is_zip", [True, False])
def test_macos_metadata_is_ignored_and_a_damaged_scan_is_named(user, is_zip):
    members = {"ward/a.png": NORMAL_IMAGE, "ward/scan": bytes(3000), "ward/notes.txt": b"Hi", "ward/.DS_Store": b"\0"}
    members |= {f"__MACOSX/ward/._{name}": b"\0\5\x16\7" for name in ("a.png", "scan", "labels.csv")}
    user.run_batch({"mac.zip": encode_zip(members)} if is_zip else members)
    prefix, summary = "mac.zip/" if is_zip else "", user.get_region("summary")
    assert user.list_file_names(tag="error") == [f"{prefix}ward/scan"]
    assert f"{prefix}ward/scan" in summary.text
    assert [item.text for item in summary.select("li")] == [f"{prefix}ward/notes.txt: not an image"]


def test_oversized_file_is_not_uploaded_and_gets_the_documented_limit(user):
    assert user.create_batch({"huge.zip": MAX_FILE_BYTES + 1, "a.png": len(NORMAL_IMAGE)}).json() == [1]
    assert user.client.put(f"{user.path}/files/1", content=NORMAL_IMAGE + b"\0").status_code == 413
    assert user.client.put(f"{user.path}/files/2", content=b"").status_code == 409
    user.client.put(f"{user.path}/files/1", content=NORMAL_IMAGE)
    user.client.post(f"{user.path}/start")
    user.wait_until_idle()
    assert "256 MB" in user.get_region("summary").text
    assert (user.list_file_names(tag="error"), user.list_file_names(tag="label:normal")) == (["huge.zip"], ["a.png"])


@pytest.mark.parametrize("limit", ["MAX_IMAGES", "MAX_UPLOADED_FILES", "MAX_BATCH_BYTES", "MAX_STORED_ROWS"])
def test_batch_past_a_limit_fails_and_is_deleted(server, user, limit, monkeypatch):
    monkeypatch.setattr(batch_jobs, limit, 3)
    user.run_batch(LABELLED_IMAGES)
    assert (user.get_heading(), user.list_file_names(), list_files(server.uploads)) == ("Failed", [], [])


@pytest.mark.parametrize("limit", ["MAX_BATCHES_PER_USER", "MAX_STORED_BATCHES"])
def test_full_store_rejects_a_batch_and_loses_none(user, limit, monkeypatch):
    monkeypatch.setattr(batch_jobs, limit, 1)
    user.run_batch({"a.png": NORMAL_IMAGE})
    assert user.create_batch({"b.png": 1}).status_code == 400
    assert user.list_file_names() == ["a.png"]


@pytest.mark.parametrize("prefix", ["", "/cxr"], ids=["removed by the proxy", "forwarded"])
def test_routes_are_served_under_a_path_prefix(server, prefix):
    route = batch_api.mount_batch_api(batch_api.create_batch_api(server.store))
    client = User(FastAPI(routes=[route], root_path="/cxr")).client
    assert client.post(f"{prefix}/batch_api/view", json={}).status_code == 200


@pytest.mark.parametrize("sizes", [{"a.png": -1}, {"a" * 5000: 1}], ids=["negative size", "long name"])
def test_invalid_file_declaration_is_rejected(user, sizes):
    assert user.create_batch(sizes).status_code == 422


def test_unserved_model_is_rejected(user, tmp_path):
    assert user.create_batch({"a.png": 1}, str(tmp_path)).status_code == 400


def test_previews_of_the_least_recently_used_batch_are_evicted(server, monkeypatch):
    users = [server.create_user() for _ in range(4)]
    users[0].run_batch({"a.png": COVID_IMAGE})
    (batch,) = server.store.list_batches(users[0].client.headers["X-Batch-Token"]).values()
    monkeypatch.setattr(batch_jobs, "MAX_PREVIEW_BYTES", 2 * batch.preview_bytes)
    users[1].run_batch({"a.png": COVID_IMAGE})
    users[0].get_view()
    users[2].run_batch({"a.png": COVID_IMAGE})
    assert [bool(user.get_html("rows/0").img) for user in users[:3]] == [True, False, True]
    assert users[1].list_file_names(tag="label:covid") == ["a.png"]
    users[3].run_batch({f"{index}.png": COVID_IMAGE for index in range(3)})
    assert [bool(users[3].get_html(f"rows/{index}").img) for index in range(3)] == [True, True, False]


def test_predictions_before_an_unexpected_error_are_kept(user):
    user.run_batch(LEADING_IMAGES | {"failing.png": encode_level(FAILING_LEVEL)})
    summary = user.get_region("summary").text
    assert "Failed at" in summary and "private-content" not in summary
    assert user.list_file_names()[0] == "000.png"
    assert "partial" in user.download()["name"]


def test_file_names_stay_text(user):
    names = ["=1+1.png", '<b id="bold">${1+1}.png']
    user.run_batch(dict.fromkeys(names, NORMAL_IMAGE) | {"<i id=italic>.csv": b"<u id=underline>,x\n1,2"})
    assert user.list_file_names() == names
    regions = [user.get_region(name) for name in ("summary", "table")]
    for html in (*regions, user.get_html("rows/1"), user.get_html("evaluation")):
        assert html.select("#bold, #italic, #underline") == []
    assert [row[0] for row in csv.reader(io.StringIO(user.download()["content"]))] == ["file", "'=1+1.png", names[1]]


def test_label_table_in_a_zip_gives_the_results_of_cxr_evaluate(server, user, tmp_path, capsys):
    tables = {"doses.csv": b"drug,dose\nx,1", "few.csv": b"file,label\na.png,normal", "labels.csv": LABELS}
    user.run_batch({"ward.zip": encode_zip(LABELLED_IMAGES | tables)})
    assert list_files(server.uploads) == []
    metrics = json.loads(user.download("metrics")["content"])
    # a and c are correct. Of the four pairs of a normal and an abnormal image, only (b, d) is in the wrong order.
    assert (metrics["accuracy"]["value"], metrics["abnormal_auc"]["value"]) == (0.5, 0.75)
    predictions_path = write_file(tmp_path / "predictions.csv", user.download()["content"].encode())
    arguments = ["--predictions", predictions_path, "--labels", write_file(tmp_path / "labels.csv", LABELS)]
    main(["evaluate", *map(str, arguments), "--skip-missing", "--format", "json"])
    assert metrics == json.loads(capsys.readouterr().out)
    html = user.get_html("evaluation")
    assert [image["alt"] for image in html.select("img")] == ["Confusion matrix", "ROC curve"]
    assert all(text in html.text for text in ("0.750", "ward.zip/doses.csv", "ward.zip/few.csv", "absent.png"))
    assert user.list_file_names(tag="misclassified") == ["ward.zip/b.png", "ward.zip/d.png"]


def test_table_of_findings_is_evaluated_at_the_model_thresholds(user):
    labels = b"file,Effusion,Mass\na.png,0,0\nb.png,1,0\nc.png,1,1\nd.png,0,1"
    user.run_batch(LABELLED_IMAGES | {"findings.csv": labels})
    metrics = json.loads(user.download("metrics")["content"])
    # The probability of effusion is 0.38 for b and 0.78 for c, and is lower for the others.
    assert (metrics["finding_auroc_effusion"]["value"], metrics["finding_sensitivity_effusion"]["value"]) == (1, 0.5)
    assert user.get_html("evaluation").select('img[alt="ROC curves of the findings"]')


def test_invalid_label_table_keeps_the_predictions_and_can_be_replaced(server, user, monkeypatch):
    user.run_batch(LABELLED_IMAGES | {"mine.csv": b"file,label\nother.png,normal"})
    message = user.get_html("evaluation").text
    assert "mine.csv" in message and "other.png" in message and str(server.uploads) not in message
    assert user.list_file_names() == list(LABELLED_IMAGES)
    assert user.client.get(f"{user.path}/downloads/metrics").status_code == 404

    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for line in LABELS.decode().splitlines():
        workbook.active.append(line.split(","))
    workbook.save(file)
    user.client.put(f"{user.path}/labels?name=Labels.XLSX", content=file.getvalue()).raise_for_status()
    user.wait_until_idle()
    assert user.list_file_names(tag="misclassified") == ["b.png", "d.png"]
    monkeypatch.setattr(batch_api, "MAX_TABLE_BYTES", len(LABELS) - 1)
    assert user.client.put(f"{user.path}/labels?name=a.csv", content=LABELS).status_code == 413
