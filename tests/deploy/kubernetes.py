"""A real API server, with no nodes: it validates and stores objects, and runs no pods."""

import contextlib
import json
import secrets
import time

from deploy.programs import CHECKOUT, attempt, run, running
from support.server import wait_for

CHART = CHECKOUT / "deploy/helm"


class Cluster:
    def __init__(self, folder):
        self.env = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--warnings-as-errors", *arguments, env=self.env, **options)

    def create(self, namespace, manifest, *flags):
        return self.kubectl("create", "-n", namespace, "-f-", *flags, input=json.dumps(manifest))

    def get(self, namespace, kind, name):
        return json.loads(self.kubectl("get", "-n", namespace, kind, name, "-o", "json"))

    def helm(self, verb, namespace, values, release="lowbit"):
        values = json.dumps({"image": {"repository": "lowbit"}} | values)
        return attempt("helm", verb, release, CHART, "-n", namespace, "-f-", input=values, env=self.env)

    def restricted_namespace(self):
        name = f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("warn", "enforce")}
        metadata = {"name": name, "labels": labels}
        self.create(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self.kubectl("create", "serviceaccount", "default", "-n", name)
        return name

    def accept_kind(self, group, kind):
        """A definition without the operator's schema: such objects are stored, not validated."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
        self.create("default", definition)
        self.kubectl("wait", "--for=condition=Established", f"crd/{plural}.{group}")


@contextlib.contextmanager
def api_server(folder):
    token, key = secrets.token_hex(), folder / "service-account.key"
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    run("openssl", "genrsa", "-out", key, 2048)
    flags = {
        "etcd-servers": "http://127.0.0.1:2379",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": "https://127.0.0.1:6443",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    server = {"server": "https://127.0.0.1:6443", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))
    cluster = Cluster(folder)

    def ready():
        time.sleep(1)
        return attempt("kubectl", "get", "--raw=/readyz", env=cluster.env).returncode == 0

    with (
        running(folder / "etcd.log", "etcd", "--data-dir", folder / "etcd", "--unsafe-no-fsync"),
        running(folder / "api.log", "kube-apiserver", *(f"--{flag}={text}" for flag, text in flags.items())),
    ):
        wait_for(ready, seconds=120)
        yield cluster
