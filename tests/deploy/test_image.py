"""The image, run as its own user and as process 1, on a read-only root with a 64 MB /dev/shm."""

import contextlib
import shutil
import ssl
import time
from pathlib import Path

import numpy as np
import onnx
import psycopg
import pytest
import yaml

from deploy.containers import build_image
from deploy.database import database
from deploy.isolation import only_loopback
from deploy.kubernetes import CHART
from deploy.programs import CHECKOUT, attempt, fetch, run
from lowbit_client import Client
from postgres.conftest import PASSWORD
from support import kserve_client
from support.certificates import write_certificate
from support.models import error
from support.server import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# Small whole numbers, which fp16 holds exactly.
WEIGHTS = np.random.default_rng(0).integers(-4, 5, (256, 1024)).astype(np.float32)
X = np.random.default_rng(1).standard_normal((5, 256), np.float32)


def assert_product(outputs):
    """fp16 rounds the inputs to at least 12 bits, which costs up to about 5e-4."""
    expected = X.astype(np.float64) @ WEIGHTS
    assert outputs["y"].shape == expected.shape
    assert error(outputs["y"], expected) < 5e-4


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    try:
        built = build_image(folder)  # with the network, for apt and pip
        with only_loopback():
            yield built
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def models(image, tmp_path_factory):
    """A folder with an ONNX file, and the bundle that the image made of it."""
    folder = tmp_path_factory.mktemp("models")
    folder.chmod(0o777)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        linear (float[n, 256] x) => (float[n, 1024] y) { y = MatMul(x, W) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "W"))
    onnx.save(model, folder / "linear.onnx")
    argv = [*image.config["Entrypoint"], "compile", "/models/linear.onnx", "-o", "/models/linear.lowbit"]
    data = image.new_volume("/data", tmp_path_factory.mktemp("compile") / "data")
    run(*image.command(argv, {"/models": (folder, "rw"), "/data": (data, "rw")}))
    assert (folder / "linear.lowbit").stat().st_size < 0.6 * WEIGHTS.nbytes
    return folder


@pytest.fixture
def serving(image, models, tmp_path):
    """Starts containers that share one data volume. Each must exit with 0 on SIGTERM."""
    data, log_path = image.new_volume("/data", tmp_path / "data"), tmp_path / "log"

    @contextlib.contextmanager
    def start(arguments=None, env=None, port=8000, models_at="/models", tls=None):
        """``tls`` is a folder with a certificate."""
        mounts = {models_at: (models, "ro"), "/data": (data, "rw")}
        mounts |= {"/tls": (tls, "ro")} if tls else {}
        trust = tls and ssl.create_default_context(cafile=tls / "tls.crt")
        with image.running(log_path, arguments, mounts=mounts, env=env) as (container, first):

            def ready():
                time.sleep(0.2)
                assert container.poll() is None, log_path.read_text()
                return fetch(f"{'https' if tls else 'http'}://127.0.0.1:{port}/v2/health/ready", trust)

            wait_for(ready, seconds=120)
            yield first
            first.terminate()
            assert container.wait(30) == 0
        assert "Traceback" not in log_path.read_text(), log_path.read_text()

    return start


def test_the_image_has_no_compiler(image):
    programs = {
        path.name for folder in ("usr/bin", "opt/lowbit/bin") for path in (image.root / folder).iterdir()
    }
    assert "lowbit" in programs
    assert programs.isdisjoint({"cc", "gcc", "clang", "as", "ld", "make", "cmake"})


def test_it_serves_a_bundle_to_the_sdk(image, serving):
    kind, *health_check = image.config["Healthcheck"]["Test"]
    assert kind == "CMD"
    assert attempt(*image.command(health_check)).returncode == 1
    with serving() as first, Client("http://127.0.0.1:8000") as client:
        run(*image.command(health_check))
        assert_product(client.infer("linear", {"x": X}))
        assert_product(kserve_client.infer("127.0.0.1:8001", "linear", {"x": X}))
        assert {process.uids().effective for process in (first, *first.children(recursive=True))} == {10001}
        inside = Path(f"/proc/{first.pid}/root")
        assert list((inside / "dev/shm").iterdir()) == []
        with pytest.raises(OSError, match="Read-only"):
            (inside / "tmp/file").touch()
        for page in ("", "docs"):
            assert "<html" in fetch(f"http://127.0.0.1:8000/{page}")


def test_compiled_models_and_jobs_outlive_the_container(models, serving):
    env = {"LOWBIT_ADMIN_KEY": "admin"}
    with serving(env=env), Client("http://127.0.0.1:8000", "admin") as client:
        client.compile("made-here", models / "linear.onnx").result(timeout=120)
        job_id = client.submit("made-here", {"x": X}).id
    with serving(env=env), Client("http://127.0.0.1:8000") as client:
        assert_product(client.job(job_id).result(timeout=60))
        assert_product(client.infer("made-here", {"x": X}))


def test_it_runs_the_charts_container_with_its_probes_and_database(image, serving):
    values = "image.repository=lowbit,shutdown.delaySeconds=1,jobs.postgresql.enabled=true"
    options = "options.max-body-bytes=1MiB,options.max-batch-size=64,options.access-log=true"
    only = ["--show-only=templates/deployment.yaml", f"--set={values},{options}"]
    template = yaml.safe_load(run("helm", "template", "lowbit", CHART, *only))["spec"]["template"]
    (container,) = template["spec"]["containers"]
    secrets = {"api-key": "caller", "admin-key": "admin", "password": PASSWORD}
    env = {
        entry["name"]: entry.get("value") or secrets[entry["valueFrom"]["secretKeyRef"]["key"]]
        for entry in container["env"]
    }
    with (image.root / "etc/hosts").open("a") as hosts:
        hosts.write("127.0.0.1 lowbit-postgresql\n")
    url = f"http://127.0.0.1:{container['ports'][0]['containerPort']}"
    with serving(container["args"], env), Client(url, "caller") as client:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert fetch(url + container[probe]["httpGet"]["path"])
        assert fetch(f"{url}/v2/models/linear") is None
        assert_product(client.infer("linear", {"x": X}))
        with database() as database_url:  # on a cluster, too, it may come up after the server
            job = client.submit("linear", {"x": X})
            assert_product(job.result(timeout=60))
            with psycopg.connect(database_url) as connection:
                assert connection.execute("SELECT count(*) FROM lowbit_jobs").fetchone() == (1,)


def test_it_runs_the_charts_container_with_tls_and_traces(image, serving, tmp_path):
    only = ["--show-only=templates/deployment.yaml", "--set=image.repository=a,tls.existingSecret=b"]
    template = yaml.safe_load(run("helm", "template", "lowbit", CHART, *only))["spec"]["template"]
    (container,) = template["spec"]["containers"]
    trust = ssl.create_default_context(cafile=write_certificate(tmp_path / "tls")[0])
    with serving(container["args"], {"OTEL_TRACES_EXPORTER": "console"}, tls=tmp_path / "tls"):
        run(*image.command(image.config["Healthcheck"]["Test"][1:]))
        for probe in (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")):
            assert fetch(f"{probe['scheme'].lower()}://127.0.0.1:8000{probe['path']}", trust)
        with Client("https://127.0.0.1:8000", verify=trust) as client:
            assert_product(client.infer("linear", {"x": X}))
    assert '"name": "queue"' in (tmp_path / "log").read_text()


def test_it_runs_the_kserve_grpc_runtimes_container(serving):
    runtime = yaml.safe_load((CHECKOUT / "deploy/kserve/runtime-grpc.yaml").read_text())
    (container,) = runtime["spec"]["containers"]
    port = container["ports"][0]["containerPort"]
    assert container["readinessProbe"]["grpc"] == {"port": port}
    with serving(container["args"], port=8080, models_at="/mnt/models"):
        assert_product(kserve_client.infer(f"127.0.0.1:{port}", "linear", {"x": X}))


def test_it_runs_the_kserve_runtimes_container(serving):
    (container,) = yaml.safe_load((CHECKOUT / "deploy/kserve/runtime.yaml").read_text())["spec"]["containers"]
    port = container["ports"][0]["containerPort"]
    with (
        serving(container["args"], port=port, models_at="/mnt/models"),
        Client(f"127.0.0.1:{port}") as client,
    ):
        assert_product(client.infer("linear", {"x": X}))
