"""A server with default times and limits takes over the data folder that each release left when killed."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from compatibility.comparing import assert_includes, assert_same_answers
from lowbit_client import Client
from support import bundles
from support.server import Server

YEAR = timedelta(days=365)


@pytest.fixture(scope="module")
def server(release):
    with Server(release.folder, "--workers", 1) as server:
        server.first_index = server.call("POST", "/v2/repository/index").ok()
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture
def then(release):
    return release.data_folder


def test_the_data_is_already_decades_old(then):
    """So passing today shows that passing does not depend on the date."""
    now = datetime.now(UTC)
    for job in then["jobs"]:
        assert datetime.fromisoformat(job["created_at"]) < now - 20 * YEAR
        assert job["expires_at"] is None or datetime.fromisoformat(job["expires_at"]) > now + 500 * YEAR


def test_versions_the_pin_and_unloads_hold(release, then, server, client):
    entries = {(entry["name"], entry["version"]): entry for entry in server.first_index}
    entries.pop(("fresh", "1"), None)  # from the queued compile
    assert entries.keys() == {(entry["name"], entry["version"]) for entry in then["index"]}
    for entry in then["index"]:
        facts = {key: value for key, value in entry.items() if key != "reason"}
        assert_includes(entries[entry["name"], entry["version"]], facts, entry["name"])
    assert client.infer("m", release.inputs).model_version == "1"


def test_written_variables_keep_their_values_and_their_effect(release, then, client):
    client.load("spare")
    for each in then["versions"]:
        model, version = each["model"], each["version"]
        where = f"{model}/{version}"
        assert_includes(client.variables(model, version=version), each["variables"], where)
        for name, value in each["values"].items():
            now = client.read_variable(model, name, version=version)
            assert_includes({"tensors": now, "parameters": now.parameters}, value, f"{where}/{name}")
        assert_same_answers(client.infer(model, release.inputs, version=version), each["answers"], where)
        assert_includes(client.report(model, version=version), each["report"], where)


def test_finished_jobs_keep_their_results_and_errors(then, server, client):
    for each in (*then["finished_jobs"], then["cancelled_job"]):
        assert_includes(server.job(each["job"]), each["job"])
        result = server.result(each["job"])
        assert result.status == each["status"]
        if each is then["cancelled_job"]:  # its message is not stored, and may be reworded
            assert result.json["code"] == each["result"]["code"]
        else:
            assert_includes(result.json, each["result"])
    binary = then["binary_job"]
    assert "Inference-Header-Content-Length" in server.result(binary).headers
    assert_includes(client.job(binary["id"]).result(), binary["answers"])


def test_jobs_are_listed_in_order_without_the_expired_one(then, server):
    assert [job["id"] for job in server.get("/v2/jobs").ok()["jobs"]] == [job["id"] for job in then["jobs"]]
    server.get(f"/v2/jobs/{then['expired_job']['id']}").expect(404, "not_found")


def test_an_idempotency_key_still_names_its_job(then, server):
    request = then["keyed_request"]
    assert server.call("POST", **request).ok(202)["id"] == then["keyed_job"]
    other = request["body"] | {"outputs": [{"name": "relu"}]}
    server.call("POST", **request | {"body": other}).expect(409, "conflict")


def test_the_running_job_and_the_queued_one_finish(then, client):
    for job in then["unfinished_jobs"]:
        assert_same_answers(client.job(job["id"]).result(timeout=60), job["answers"])


def test_the_queued_compile_finishes_with_its_options_and_data(release, then, client):
    result = client.job(then["compile_job"]["id"]).result(timeout=120)
    report = {"precision": "fp32", "measured_on": "calibration"}
    assert_includes(result, {"model_name": "fresh", "model_version": "1", "report": report})
    assert_same_answers(client.infer("fresh", release.inputs), then["compile_job"]["answers"])


def test_an_upload_skips_the_deleted_number_and_leaves_the_pin(release, then, server):
    entry = server.upload("m", release.folder / "bundles/fp32.lowbit").ok()
    assert (entry["version"], entry["default"]) == (then["next_version"], False)


def test_staging_keeps_the_stored_state_and_locks_out_older_servers_only_while_it_lasts(release, server):
    def stored():
        return json.loads((server.data_dir / "models/m/state.json").read_text())

    before = stored()
    entry = server.upload("m", bundles.scale(release.folder / "other.lowbit")).ok()
    assert (before["format_version"], stored()["format_version"]) == (1, 2)
    assert stored()["staged"] == {entry["version"]: entry["staged"]}
    server.call("DELETE", f"/v2/repository/models/m/versions/{entry['version']}").ok()
    assert stored() == before | {"last_version": int(entry["version"]), "staged": {}}
    assert stored()["pinned"] == 1
