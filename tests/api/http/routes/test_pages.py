"""What the server does for its pages. tests/browser looks at the pages themselves."""

import numpy as np
import pytest

from support import bundles
from support.models import parse
from support.server import Server

KEY = {"Authorization": "Bearer calls"}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    bundles.echo(folder / "models/echo.lowbit")
    large = parse("g (float[n, 2000, 2000] x) => (float[n, 2000, 2000] y) { y = Relu(x) }")
    bundles.of(folder / "models/large.lowbit", large)
    with Server(folder, folder / "models", "--workers", 1, "--api-key", "calls") as server:
        yield server


def test_examples_need_the_key_and_work_for_every_type(locked):
    locked.get("/docs/examples").expect(401, "unauthorized")
    echo, large = locked.get("/docs/examples", KEY).ok()["models"]
    assert np.shape(locked.post("echo", echo["body"], KEY)["float16_out"]) == (1, 2)
    assert (large["name"], large["body"]) == ("large", None)


def test_only_a_browser_is_sent_on_to_sign_in_for_a_report(locked):
    path, browser = "/v2/models/echo/report", {"Accept": "text/html,*/*"}
    locked.get(f"{path}?format=html").expect(401, "unauthorized")
    locked.get(path, browser).expect(401, "unauthorized")
    answer = locked.get("/v2/models/%22%3E%3Cb%3E/report?format=html", browser)
    assert answer.status == 401
    assert b'content="0; url=../../../#name=%22%3E%3Cb%3E"' in answer.body


def test_the_document_offers_the_admin_key_on_every_route_that_takes_a_key(locked):
    paths = locked.get("/openapi.json").ok()["paths"]
    assert paths["/v2/models/{name}/infer"]["post"]["security"] == [{"caller_key": []}, {"admin_key": []}]
    assert paths["/v2/jobs"]["get"]["security"] == [{"admin_key": []}]
