"""Keys, origins and logs."""

import re

import numpy as np
import pytest

from lowbit.api.access import Access, Role
from lowbit.errors import LowbitError
from lowbit.serving.settings import AccessSettings, make_settings
from support import bundles
from support.server import Server, envelope, wait_for

BODY = envelope({"x": np.ones((1, 3), np.float32)})
API_KEY, ADMIN_KEY = "caller-secret", "admin-secret"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    env = {"LOWBIT_API_KEY": f"{API_KEY}\n", "LOWBIT_ADMIN_KEY": ADMIN_KEY, "LOWBIT_ACCESS_LOG": "true"}
    model = bundles.scale(folder / "scale.lowbit")
    with Server(folder, model, "--trusted-origins", "https://app.example/", env=env) as running:
        yield running


def test_either_key_calls_a_model(locked):
    for key in (API_KEY, ADMIN_KEY):
        assert locked.post("scale", BODY, bearer(key))["total"] == 3
    for headers in ({}, bearer("wrong"), bearer(""), bearer("é"), {"Authorization": f"Basic {API_KEY}"}):
        answer = locked.post("scale", BODY, headers)
        answer.expect(401, "unauthorized")
        assert answer.headers["WWW-Authenticate"] == "Bearer"
    locked.post("absent", BODY).expect(401, "unauthorized")


def test_every_route_but_health_and_metrics_needs_a_key(locked):
    open_paths = set()
    for template, operations in locked.get("/openapi.json").json["paths"].items():
        path = re.sub(r"\{.*?\}", "1", template.replace("{name}", "scale"))
        for method, operation in operations.items():
            status = locked.finish(locked.begin(method.upper(), path)).status
            assert status == (401 if "security" in operation else 200), template
            if status == 200:
                open_paths.add(path.rsplit("/", 1)[1])
    assert open_paths == {"live", "ready", "metrics"}


@pytest.mark.parametrize(
    ("settings", "key", "refusal"),
    [
        (make_settings(), None, None),
        (make_settings(host="0.0.0.0"), None, "--admin-key"),
        (make_settings(api_key="a"), "a", "--admin-key"),
        (make_settings(admin_key="b"), None, "missing or wrong"),
        (make_settings(api_key="a", admin_key="b"), "a", "send the admin key"),
        (make_settings(host="0.0.0.0", api_key="a", admin_key="b"), "b", None),
    ],
)
def test_who_is_an_admin(settings, key, refusal):
    header = key and f"Bearer {key}".encode()
    access = Access(settings.access, settings.server.host)
    access.check_key(Role.CALLER, header)
    if refusal is None:
        access.check_key(Role.ADMIN, header)
    else:
        with pytest.raises(LowbitError, match=refusal):
            access.check_key(Role.ADMIN, header)


def test_a_foreign_origin_is_refused(locked):
    for origin in (locked.url, "https://app.example"):
        assert locked.post("scale", BODY, bearer(API_KEY) | {"Origin": origin}).status == 200
    for origin in ("https://other.example", "null", "http://127.0.0.1:1", "http://[", ""):
        locked.post("scale", BODY, bearer(API_KEY) | {"Origin": origin}).expect(403, "forbidden")
    renamed_loopback = {"Origin": "http://other.example", "Host": "other.example"}
    locked.get("/metrics", renamed_loopback).expect(403, "forbidden", "--trusted-origins")


def test_keyless_admin_routes_answer_only_under_a_loopback_name(server, locked):
    download = "/v2/repository/models/scale/versions/1"
    for host in ("localhost:8000", "127.0.0.1", "[::1]:8000"):
        assert server.get(download, {"Host": host}).status == 200
    for host in ("other.example:8000", "localhost.example", "["):
        server.get(download, {"Host": host}).expect(403, "forbidden", "--admin-key")
    assert server.get("/v2/models/scale", {"Host": "other.example"}).status == 200
    assert locked.get(download, bearer(ADMIN_KEY) | {"Host": "other.example"}).status == 200
    Access(AccessSettings(trusted_origins="https://app.example/"), "127.0.0.1").check_host(b"App.example")


@pytest.mark.parametrize(
    "header", ["Forwarded", "X-Forwarded-For", "x-forwarded-proto", "X-Real-IP", "Via", "CF-Connecting-IP"]
)
def test_a_forwarded_request_is_remote(server, locked, header):
    forwarded, download = {header: "127.0.0.1"}, "/v2/repository/models/scale/versions/1"
    server.get(download, forwarded).expect(403, "forbidden", "proxy", "--admin-key")
    server.call("POST", "/v2/repository/models/scale/unload", None, forwarded).expect(403, "forbidden")
    assert server.post("scale", BODY, forwarded)["total"] == 3
    assert locked.get(download, bearer(ADMIN_KEY) | forwarded).status == 200


def test_a_request_in_http_1_0_is_taken_as_forwarded(server):
    connection = server.connect()
    connection._http_vsn_str = "HTTP/1.0"
    connection.request("GET", "/v2/jobs")
    server.finish(connection).expect(403, "forbidden", "HTTP/1.0", "--admin-key")


def test_logs_carry_the_request_id_and_never_a_key(locked):
    request_id = locked.post("scale", envelope({}), bearer(API_KEY)).headers["X-Request-ID"]
    (entry,) = wait_for(lambda: [entry for entry in locked.log() if entry.get("request_id") == request_id])
    assert (entry["status"], entry["code"], entry["path"]) == (400, "invalid_input", "/v2/models/scale/infer")
    assert "secret" not in locked.log_path.read_text()
    assert not {"LOWBIT_API_KEY", "LOWBIT_ADMIN_KEY"} & set(locked.workers()[0].environ())
