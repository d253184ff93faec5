"""The adapter on two Ray nodes, from deploy/ray/serve.yaml. The tests run in order, on one cluster."""

import contextlib
import http.client
import json
import time
from dataclasses import dataclass

import numpy as np
import psycopg
import pytest
import yaml

from deploy import ray_cluster
from deploy.database import database
from deploy.programs import CHECKOUT, attempt, fetch
from lowbit_client import AccessError, Client, InvalidInputError
from support import bundles
from support.server import Answer, envelope, is_gone, steady_load, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("private_network")]

# The nodes share an address, so the second one's proxy takes another port.
HEAD, SECOND = "127.0.0.1:8000", "127.0.0.1:8001"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@dataclass
class Cluster:
    head: ray_cluster.Node
    second: ray_cluster.Node
    database_url: str
    config: dict


def deploy(folder, config):
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    ray_cluster.deploy(folder / "serve.yaml")


def messages(application):
    parts = [application, *application.get("deployments", {}).values()]
    return "\n".join(part.get("message", "") for part in parts)


def is_running():
    application = ray_cluster.application()
    assert application.get("status") != "DEPLOY_FAILED", messages(application)
    return application.get("status") == "RUNNING"


def workers(node):
    return [
        process
        for process in node.processes()
        if not is_gone(process)
        and all("lowbit.workers.fork_server" in each.cmdline() for each in (process, process.parent()))
    ]


@pytest.fixture(scope="module")
def cluster(private_network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    bundles.scale(folder / "models/double.lowbit")
    config = yaml.safe_load((CHECKOUT / "deploy/ray/serve.yaml").read_text())
    config["applications"][0]["args"] |= {
        "paths": [str(folder / "models")],
        "data_dir": str(folder / "data"),
        "workers": 1,
        "max_body_bytes": "1MiB",
    }
    with database() as url, contextlib.ExitStack() as nodes:
        env = {"LOWBIT_JOBS_DB": url, "LOWBIT_API_KEY": "caller", "LOWBIT_ADMIN_KEY": "admin"}
        head = nodes.enter_context(ray_cluster.head(folder, env))
        second = nodes.enter_context(ray_cluster.second_node(folder, env, proxy_port=8001))
        deploy(folder, config)
        wait_for(is_running, seconds=300)
        wait_for(lambda: time.sleep(0.2) or fetch(f"http://{SECOND}/v2/health/ready"), seconds=120)
        yield Cluster(head, second, url, config)


def test_both_replicas_answer(cluster):
    assert len(workers(cluster.head)) == len(workers(cluster.second)) == 1
    served = {}
    for address in (HEAD, SECOND):
        with Client(address, "caller") as client:
            for factor in range(20):
                np.testing.assert_array_equal(client.infer("double", {"x": X * factor})["y"], 2 * X * factor)

    def both_have_served():
        for address in (HEAD, SECOND):
            lines = fetch(f"http://{address}/metrics").splitlines()
            samples = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
            successes = 'lowbit_requests_total{model="double",outcome="success",version="1"}'
            served[samples["process_start_time_seconds"]] = float(samples[successes])
        return len(served) == 2

    wait_for(both_have_served)
    assert sum(served.values()) == 40
    assert min(served.values()) > 0


def test_keys_errors_and_limits_are_the_servers_own(cluster):
    def post(body, **headers):
        with contextlib.closing(http.client.HTTPConnection(HEAD, timeout=60)) as connection:
            headers |= {"Authorization": "Bearer caller", "X-Request-ID": "mine"}
            connection.request("POST", "/v2/models/double/infer", body, headers)
            return Answer.read(connection)

    answer = post(json.dumps(envelope({"x": X})))
    np.testing.assert_array_equal(answer["y"], 2 * X)
    assert answer.headers.get_all("X-Request-ID") == ["mine"]
    post("{").expect(400, "invalid_input")
    post(bytes((1 << 20) + 1)).expect(413, "too_large")
    with Client(HEAD) as client, pytest.raises(AccessError):
        client.infer("double", {"x": X})
    with Client(HEAD, "caller") as client, pytest.raises(AccessError):
        client.unload("double")
    for page in ("", "docs"):
        assert "<html" in fetch(f"http://{HEAD}/{page}")


def test_a_model_compiled_on_one_replica_is_served_by_both(cluster, tmp_path):
    source = tmp_path / "adding.onnx"
    source.write_bytes(bundles.adding(np.ones((1, 3), np.float32)).SerializeToString())
    with Client(HEAD, "admin") as first, Client(SECOND, "caller") as second:
        first.compile("adding", source).result(timeout=240)
        for client, node in ((first, cluster.head), (second, cluster.second)):
            wait_for(lambda node=node: time.sleep(0.2) or len(workers(node)) == 2, seconds=120)
            wait_for(lambda client=client: client.ready("adding"), seconds=120)
            np.testing.assert_array_equal(client.infer("adding", {"x": X})["y"], X + 1)
        with pytest.raises(InvalidInputError, match="'x'"):
            second.infer("adding", {"x": X[:, :2]})


def test_calls_go_on_and_jobs_finish_when_a_node_is_killed(cluster):
    with (
        Client(HEAD, "caller") as through_head,
        Client([SECOND, HEAD], "caller") as through_either,
        steady_load(lambda: through_head.infer("double", {"x": X})["y"], clients=2) as first_results,
        steady_load(lambda: through_either.infer("double", {"x": X})["y"], clients=2) as second_results,
    ):

        def wait_for_calls(count):
            for results in (first_results, second_results):
                goal = len(results) + count
                wait_for(lambda results=results, goal=goal: len(results) >= goal, seconds=120)

        wait_for_calls(100)
        for worker in workers(cluster.second):  # so that the node dies holding calls and jobs
            worker.suspend()
        jobs = []
        while len(jobs) < 20 or all(job.status(wait=3)["state"] == "succeeded" for job in jobs[-10:]):
            assert len(jobs) < 200, "the second node never took a job"
            jobs += [through_either.submit("double", {"x": X + len(jobs) + i}) for i in range(10)]
        cluster.second.kill()

        wait_for_calls(100)
        for number, job in enumerate(jobs):
            np.testing.assert_array_equal(job.result(timeout=120)["y"], 2 * (X + number))
    assert all(np.array_equal(y, 2 * X) for y in first_results + second_results)
    with psycopg.connect(cluster.database_url) as connection:
        (taken_over,) = connection.execute(
            "SELECT count(*) FROM lowbit_jobs WHERE lost_leases > 0"
        ).fetchone()
    assert taken_over > 0


def test_replicas_that_would_disagree_are_refused(cluster, tmp_path):
    old_workers = workers(cluster.head)
    (application,) = cluster.config["applications"]
    application["args"]["data_dir"] = "relative"
    application["deployments"][0]["num_replicas"] = 1
    deploy(tmp_path, cluster.config)
    wait_for(lambda: "paths that all nodes share" in messages(ray_cluster.application()), seconds=240)
    wait_for(lambda: all(map(is_gone, old_workers)), seconds=60)


@pytest.mark.parametrize(
    ("args", "phrase"),
    [
        ({"wokers": 2}, "no option 'wokers'"),
        ({"port": 80}, "Ray decides port"),
        ({"workers": "many"}, "option workers is wrong"),
        ({"max-batch-size": 0}, "at least 1"),
    ],
)
def test_a_wrong_option_is_refused_before_any_replica_starts(args, phrase):
    done = attempt(
        str(ray_cluster.PROGRAMS / "python"), "-c", f"from lowbit.ray_serve import build; build({args!r})"
    )
    assert phrase in done.stderr.splitlines()[-1]
