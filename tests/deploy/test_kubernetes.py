"""The chart and the KServe runtime, on a real API server."""

import json

import pytest
import yaml

from deploy.kubernetes import CHART, api_server
from deploy.programs import CHECKOUT, run

pytestmark = pytest.mark.slow

POSTGRESQL = {"jobs": {"postgresql": {"enabled": True}}}
SHARED = POSTGRESQL | {"data": {"accessMode": "ReadWriteMany"}}
MODELS = {"models": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}, "subPath": "live"}}


@pytest.fixture(scope="module")
def cluster(private_network, tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as started:
        started.accept_kind("monitoring.coreos.com", "ServiceMonitor")
        started.accept_kind("monitoring.coreos.com", "PrometheusRule")
        yield started


@pytest.fixture
def namespace(cluster):
    return cluster.restricted_namespace()


def deploy(cluster, verb, namespace, values, release="lowbit"):
    done = cluster.helm(verb, namespace, values, release)
    assert (done.returncode, done.stderr) == (0, "")  # a security warning would be on stderr


def pod(spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}


def selects(selector, labels):
    return selector.items() <= labels.items()


def test_the_chart_passes_lint(private_network):
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "--set", "image.repository=lowbit")


def test_one_replica_installs_and_an_upgrade_keeps_its_keys(cluster, namespace):
    deploy(cluster, "install", namespace, {})
    keys = cluster.get(namespace, "secret", "lowbit-keys")["data"]
    assert keys["api-key"] != keys["admin-key"]

    options = {"max-body-bytes": 100_000_000, "idle-seconds": 0.5, "access-log": True, "log-format": "json"}
    deploy(
        cluster, "upgrade", namespace, {"options": options, "image": {"repository": "a/b", "tag": 1234567}}
    )
    assert cluster.get(namespace, "secret", "lowbit-keys")["data"] == keys
    spec = cluster.get(namespace, "deployment", "lowbit")["spec"]
    assert spec["strategy"] == {"type": "Recreate"}
    template = spec["template"]["spec"]
    assert template["enableServiceLinks"] is False
    (container,) = template["containers"]
    assert container["image"] == "a/b:1234567"
    flags = {"--max-body-bytes=100000000", "--idle-seconds=0.5", "--access-log", "--log-format=json"}
    assert flags < set(container["args"])
    cluster.create(namespace, pod(template), "--dry-run=server")

    # The control: this namespace does refuse a pod that is less confined.
    del container["securityContext"]["capabilities"]
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        cluster.create(namespace, pod(template), "--dry-run=server")


def test_an_upgrade_from_one_replica_to_autoscaling_and_monitoring(cluster, namespace):
    deploy(cluster, "install", namespace, {"data": SHARED["data"]})
    monitoring = {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "watch"}}
    values = SHARED | MODELS | {"autoscaling": {"enabled": True}, "monitoring": monitoring}
    deploy(cluster, "upgrade", namespace, values)
    password = cluster.get(namespace, "secret", "lowbit-postgresql")["data"]
    deploy(cluster, "upgrade", namespace, values | {"nodeSelector": {"pool": "cpu"}})
    assert cluster.get(namespace, "secret", "lowbit-postgresql")["data"] == password

    def spec(kind, name="lowbit"):
        return cluster.get(namespace, kind, name)["spec"]

    deployment = spec("deployment")
    assert deployment["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert spec("hpa")["scaleTargetRef"]["name"] == "lowbit"
    server = deployment["template"]["metadata"]["labels"]
    database = spec("statefulset", "lowbit-postgresql")["template"]["metadata"]["labels"]
    for selector in (spec("service")["selector"], spec("pdb")["selector"]["matchLabels"]):
        assert (selects(selector, server), selects(selector, database)) == (True, False)
    assert selects(spec("service", "lowbit-postgresql")["selector"], database)
    scraped = spec("servicemonitor")["selector"]["matchLabels"]
    for name, expected in (("lowbit", True), ("lowbit-postgresql", False)):
        assert selects(scraped, cluster.get(namespace, "service", name)["metadata"]["labels"]) == expected
    assert spec("prometheusrule") == yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())
    dashboard = cluster.get(namespace, "configmap", "lowbit-dashboard")["data"]["lowbit.json"]
    assert json.loads(dashboard) == json.loads((CHART / "monitoring/dashboard.json").read_text())


def test_grpc_and_tls_reach_the_service_the_probes_and_the_monitor(cluster, namespace):
    def ports():
        return [(port["port"], port.get("appProtocol")) for port in spec("service")["ports"]]

    def spec(kind):
        return cluster.get(namespace, kind, "lowbit")["spec"]

    values = {"tls": {"existingSecret": "certificate"}, "monitoring": {"serviceMonitor": True}}
    deploy(cluster, "install", namespace, values)
    assert ports() == [(8000, "https"), (8001, "https")]
    assert spec("servicemonitor")["endpoints"][0]["scheme"] == "https"
    template = spec("deployment")["template"]["spec"]
    probes = [value for name, value in template["containers"][0].items() if name.endswith("Probe")]
    assert [probe["httpGet"]["scheme"] for probe in probes] == ["HTTPS"] * 3
    cluster.create(namespace, pod(template), "--dry-run=server")

    deploy(cluster, "upgrade", namespace, {"service": {"grpcPort": None}})
    assert ports() == [(8000, None)]
    assert {"name": "LOWBIT_GRPC_PORT"} in spec("deployment")["template"]["spec"]["containers"][0]["env"]


def test_read_only_replicas_need_no_shared_data_volume(cluster, namespace):
    values = MODELS | {
        "replicas": 3,
        "data": {"persistent": False},
        "keys": {"admin": False, "existingSecret": "ours"},
        "jobs": {"existingSecret": "database"},
        "podSecurityContext": dict.fromkeys(["runAsUser", "runAsGroup", "fsGroup"]),
    }
    deploy(
        cluster, "install", namespace, values, release="a-release-with-the-longest-name-that-helm-ever-allows"
    )
    (deployment,) = json.loads(cluster.kubectl("get", "deployment,pvc", "-n", namespace, "-ojson"))["items"]
    template = deployment["spec"]["template"]["spec"]
    assert "runAsUser" not in template["securityContext"]
    assert {
        entry["name"]: entry["valueFrom"]["secretKeyRef"] for entry in template["containers"][0]["env"]
    } == {
        "LOWBIT_API_KEY": {"name": "ours", "key": "api-key"},
        "LOWBIT_JOBS_DB": {"name": "database", "key": "url"},
    }


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"replicas": 2}, "only its own jobs"),
        ({"autoscaling": {"enabled": True}}, "only its own jobs"),
        (POSTGRESQL | {"replicas": 2}, "cannot share a ReadWriteOnce data volume"),
        (POSTGRESQL | {"replicas": 2, "data": {"persistent": False}}, "reach only one replica"),
        (SHARED | {"replicas": 2, "models": {"watch": False}}, "models.watch=true"),
        (SHARED | {"replicas": 2, "models": {"volume": {"hostPath": {"path": "/m"}}}}, "all nodes share"),
        (SHARED | {"replicas": 2, "models": {"volume": {"emptyDir": {}}}}, "all nodes share"),
        (SHARED | {"replicas": 2, "options": {"data-dir": "/tmp"}}, "use the value data"),
        (SHARED | {"replicas": 2, "env": [{"name": "LOWBIT_JOBS_DB", "value": ""}]}, "use the value jobs"),
        ({"jobs": {"existingSecret": "database", "postgresql": {"enabled": True}}}, "two databases"),
        ({"data": {"persistent": False}, "keys": {"admin": False}}, "no way to get a model"),
        ({"service": {"port": 8001}}, "service.grpcPort=null"),
        ({"options": {"tls-key-file": "/key"}}, "use the value tls.existingSecret"),
        ({"image": {}}, "image.repository"),
        ({"replicaCount": 2}, "replicaCount"),
    ],
)
def test_the_chart_refuses(cluster, values, phrase):
    done = cluster.helm("template", "default", values)
    assert done.returncode != 0
    assert phrase in done.stderr


def test_a_hub_name_is_enough_to_get_a_model(private_network):
    values = "image.repository=lowbit,data.persistent=false,keys.admin=false,models.hub={hf://owner/repo}"
    made = yaml.safe_load_all(run("helm", "template", CHART, "--set", values))
    (deployment,) = (each for each in made if each and each["kind"] == "Deployment")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["args"][:3] == ["serve", "/models", "hf://owner/repo"]


def test_the_chart_checks_that_an_existing_claim_is_shared(cluster, namespace):
    deploy(cluster, "install", namespace, {}, release="first")
    data = {"existingClaim": "first-lowbit-data", "accessMode": "ReadWriteMany"}
    done = cluster.helm("install", namespace, POSTGRESQL | {"replicas": 2, "data": data})
    assert "first-lowbit-data is not ReadWriteMany" in done.stderr


@pytest.mark.parametrize("file", ["runtime.yaml", "runtime-grpc.yaml"])
def test_the_kserve_runtime_has_kserves_fields_and_a_restricted_pod(cluster, namespace, file):
    from kserve import V1alpha1ServingRuntimeSpec, V1alpha1SupportedModelFormat

    spec = yaml.safe_load((CHECKOUT / "deploy/kserve" / file).read_text())["spec"]
    assert set(spec) <= set(V1alpha1ServingRuntimeSpec.attribute_map.values())
    assert set(spec["supportedModelFormats"][0]) <= set(V1alpha1SupportedModelFormat.attribute_map.values())
    cluster.create(namespace, pod({key: spec[key] for key in ("containers", "volumes")}), "--dry-run=server")
