import contextlib
import functools
import os
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest
from onnx import numpy_helper, parser
from playwright.sync_api import expect, sync_playwright

import lowbit
from browser.names import MARKUP
from sdk.relay import Relay
from support import bundles
from support.server import Server


@pytest.fixture(scope="session")
def browser():
    """The system's Chromium, or else Playwright's own. It can reach no host but this one."""
    path = os.environ.get("LOWBIT_TEST_CHROMIUM") or shutil.which("chromium")
    isolated = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=isolated)


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, a dialog opens, or anything is asked of another host."""
    faults = []

    def check_request(request):
        url = urlsplit(request.url)
        if url.scheme not in ("data", "blob") and url.hostname != "127.0.0.1":
            faults.append(request.url)

    def check_message(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(60_000)
        context.on("request", check_request)
        context.on("console", check_message)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield context.new_page()
    assert faults == []


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        linear (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, W) }""")
    model.graph.node[0].input[1] = MARKUP
    weights = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, MARKUP))
    lowbit.compile(model, folder / f"{MARKUP}.lowbit", precision="fp8")
    bundles.slow_lookup(folder / "lookup.lowbit")
    bundles.scale(folder / "m.lowbit")
    (folder / "damaged.lowbit").write_bytes(b"not a bundle")
    return folder


@pytest.fixture(scope="session")
def server(models, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("open"), models, "--workers", 1) as running:
        yield running


@pytest.fixture(scope="session")
def locked(models, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("locked"), models, "--api-key", "calls", "--admin-key", "all") as up:
        yield up


@pytest.fixture(params=["direct", "behind a prefix"])
def address(request):
    """Gives the URL of a server's status page, with or without a proxy."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def of(server):
            front = (
                server if request.param == "direct" else stack.enter_context(Relay(server, "/tools/lowbit"))
            )
            return f"{front.url}/"

        yield of
