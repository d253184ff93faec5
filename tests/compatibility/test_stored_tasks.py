"""The text and image bundles of each release that has them, and the data folder that served them."""

import pytest

import lowbit
from compatibility import archive
from compatibility.comparing import assert_includes, assert_same_answers
from compatibility.surface import as_answers, task_answers
from lowbit_client import Client, NotFoundError
from support.server import Server

RELEASES = [path for path in archive.RECORDED if path.name != "0.1.0.tar.xz"]
pytestmark = pytest.mark.parametrize("release", RELEASES, indirect=True, ids=lambda path: path.name)
# The answers were recorded at fp32. The hub's model is served at int8.
TOLERANCES = {"embedder": 0.05, "reranker": 1e-5, "classifier": 1e-5, "images": 1e-5}


@pytest.fixture(scope="module")
def client(release):
    name = f"hf://{release.tasks['hub_name']}"
    with (
        Server(release.folder / "tasks", name, "--workers", 1, env={"HF_HUB_OFFLINE": "1"}) as server,
        Client(server.url) as client,
    ):
        yield client


def test_the_bundles_give_the_same_answers(release):
    for name, call in release.tasks["calls"].items():
        runner = lowbit.Runner(release.folder / "bundles" / f"{name}.lowbit")
        assert_same_answers(task_answers(runner, call), call["answers"], name, 1e-5)


def test_the_hub_model_and_the_staged_version_are_served_as_before(release, client):
    assert_includes(client.index(), release.tasks["index"])
    for name, call in release.tasks["calls"].items():
        assert_same_answers(task_answers(client, call, model=name), call["answers"], name, TOLERANCES[name])
    staged = release.tasks["calls"]["reranker"]
    answers = task_answers(client, staged, model="classifier", version=2)
    assert_same_answers(answers, staged["answers"], "staged", 1e-5)


def test_finished_and_queued_jobs_give_their_answers(release, client):
    then = release.tasks
    for name, job_id in [("classifier", then["finished_job"]), *then["queued_jobs"].items()]:
        answers = as_answers(client.job(job_id).result(timeout=60))
        expected = then["calls"][name]["answers"]
        assert_same_answers(answers, expected, name, TOLERANCES[name])


def test_a_deleted_result_stays_deleted(release, client):
    job = client.job(release.tasks["job_without_result"])
    assert job.status()["state"] == "succeeded"
    with pytest.raises(NotFoundError, match="has been deleted"):
        job.result()
