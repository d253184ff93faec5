"""TLS for both protocols."""

import http.client
import ssl
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from tritonclient.utils import InferenceServerException

from lowbit.api.tls import Certificate
from lowbit.errors import InvalidInputError
from lowbit.serving.settings import make_settings
from lowbit_client import Client, UnreachableError
from support import bundles
from support.certificates import write_certificate
from support.grpc_client import inputs_of
from support.server import LOWBIT, Server, environment, wait_for

X = np.arange(6, dtype=np.float32).reshape(2, 3)
HEALTH_CHECK = Path(__file__).parents[2] / "docker/healthcheck.py"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """As a Windows editor saves them."""
    paths = write_certificate(tmp_path_factory.mktemp("certificate"))
    for path in paths:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    return paths


@pytest.fixture(scope="module")
def server(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("tls")
    bundles.scale(folder / "scale.lowbit")
    tls = ["--tls-cert-file", files[0], "--tls-key-file", files[1]]
    with Server(folder, "scale.lowbit", "--grpc-port=0", "--workers=1", *tls) as running:
        yield running


def assert_both_answer(server, trusted, x=X):
    """``trusted`` is a copy of the certificate."""
    with Client(server.url, verify=ssl.create_default_context(cafile=trusted)) as client:
        np.testing.assert_array_equal(client.infer("scale", {"x": x})["y"], 2 * x)
    with triton.InferenceServerClient(server.grpc_address, ssl=True, root_certificates=trusted) as client:
        np.testing.assert_array_equal(client.infer("scale", inputs_of({"x": x})).as_numpy("y"), 2 * x)


@pytest.fixture
def trusted(files, tmp_path):
    (tmp_path / "ca.crt").write_text(files[0].read_text("utf-8-sig"))
    return tmp_path / "ca.crt"


def test_both_ports_take_tls_and_nothing_else(server, trusted):
    assert server.url.startswith("https://")
    assert_both_answer(server, trusted, np.tile(X, (200_000, 1)))
    with pytest.raises((OSError, http.client.HTTPException)):
        server.get("/v2/health/live")
    with triton.InferenceServerClient(server.grpc_address) as client, pytest.raises(InferenceServerException):
        client.is_server_live()
    with (
        Client(server.url, retry_seconds=0) as client,
        pytest.raises(UnreachableError, match="SSL_CERT_FILE"),
    ):
        client.infer("scale", {"x": X})


def test_bench_and_the_health_check(server, trusted):
    env = environment(SSL_CERT_FILE=str(trusted), LOWBIT_PORT=server.address.rpartition(":")[2])
    subprocess.run([sys.executable, "-I", "-S", HEALTH_CHECK], env=env, check=True)
    bench = subprocess.check_output([*LOWBIT, "bench", server.url, "--seconds=0.05"], env=env, text=True)
    assert "requests a second" in bench


def test_a_renewed_certificate_is_used_once_its_key_matches(server, files, trusted, tmp_path):
    def logged(phrase):
        return any(phrase in entry["message"] for entry in server.log())

    cert_file, key_file = write_certificate(tmp_path / "new")
    files[0].write_bytes(cert_file.read_bytes())
    wait_for(lambda: logged("does not belong"))
    assert_both_answer(server, trusted)
    files[1].write_bytes(key_file.read_bytes())
    wait_for(lambda: logged("new TLS certificate"))
    assert_both_answer(server, cert_file)

    def renew(key):
        new = write_certificate(tmp_path / "newer", key=key)
        for source, target in zip(new, files, strict=True):
            target.write_bytes(source.read_bytes())
        return new[0]

    renew(ed25519.Ed25519PrivateKey.generate())
    wait_for(lambda: logged("gRPC cannot use"))
    assert_both_answer(server, cert_file)
    for count, key in enumerate(
        [rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP384R1())]
    ):
        cert_file = renew(key)
        wait_for(lambda count=count: server.log_path.read_text().count("new TLS certificate") == count + 2)
        assert_both_answer(server, cert_file)


@pytest.mark.parametrize(
    "key",
    [ed25519.Ed25519PrivateKey.generate(), ec.generate_private_key(ec.SECP521R1())],
    ids=["Ed25519", "P-521"],
)
def test_a_key_that_only_https_can_use_is_refused_with_grpc(tmp_path, key):
    cert_file, key_file = write_certificate(tmp_path, key=key)
    issuer = write_certificate(tmp_path / "issuer")[0]
    cert_file.write_text(cert_file.read_text() + issuer.read_text())
    assert Certificate(cert_file, key_file).pem.chain == cert_file.read_bytes()
    with pytest.raises(InvalidInputError, match="RSA, P-256 or P-384"):
        Certificate(cert_file, key_file, for_grpc=True)


def test_wrong_files_are_refused_with_the_cause(tmp_path):
    cert, key = write_certificate(tmp_path)
    der, cut = tmp_path / "der", tmp_path / "cut"
    der.write_bytes(ssl.PEM_cert_to_DER_cert(cert.read_text()))
    cut.write_text(cert.read_text()[:200])
    for paths, phrase in (
        ((tmp_path / "absent", key), "Cannot read --tls-cert-file .*No such file"),
        ((cert, tmp_path), "Cannot read --tls-key-file .*directory"),
        ((key, cert), "holds no certificate"),
        ((cert, cert), "holds no private key"),
        ((der, key), "PEM"),
        ((cut, key), "damaged"),
        ((cert, write_certificate(tmp_path / "other")[1]), "does not belong"),
        (write_certificate(tmp_path / "locked", b"secret"), "passphrase"),
    ):
        with pytest.raises(InvalidInputError, match=phrase):
            Certificate(*paths)
    with pytest.raises(InvalidInputError, match="--tls-key-file"):
        make_settings(tls_cert_file=cert)
