import contextlib
import uuid

import numpy as np
import pytest
from onnx import numpy_helper, parser

import lowbit
from sdk.drivers import connected
from sdk.relay import Relay
from support import bundles
from support.repositories import ImageModel, TextModel, embedder
from support.server import Server


def linear(path, precision):
    """y = x @ W.T, with the variable W called ``layer/W 1``."""
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        linear (float[n, 64] x) => (float[n, 8] y) { y = Gemm<transB = 1>(x, W) }""")
    model.graph.node[0].input[1] = "layer/W 1"
    model.graph.initializer.append(numpy_helper.from_array(np.ones((8, 64), np.float32), "layer/W 1"))
    lowbit.compile(model, path, precision=precision, exact=True, variable="layer/W 1")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdk")
    bundles.scale(folder / "models/scale.lowbit")
    bundles.echo(folder / "models/echo.lowbit")
    bundles.slow_lookup(folder / "models/lookup.lowbit")
    bundles.shift(folder / "models/shift.lowbit")
    (folder / "models/damaged.lowbit").write_bytes(b"not a bundle")
    for precision in ("fp8", "int8", "int4"):
        linear(folder / f"models/{precision}.lowbit", precision)
    for name, model in {
        "vectors": embedder(folder / "a"),
        "ranker": TextModel(folder / "b", labels=("LABEL_0",)),
        "pets": ImageModel(folder / "c"),
    }.items():
        lowbit.compile(model.folder, folder / f"models/{name}.lowbit", precision="fp32")
    options = ("--workers", 1, "--stuck-seconds", 0.2, "--max-body-bytes", "4MB", "--max-upload-bytes", "4MB")
    with Server(folder, "models", *options, env={"LOWBIT_API_KEY": "calls", "LOWBIT_ADMIN_KEY": "all"}) as up:
        yield up


@pytest.fixture(params=["sync", "async"])
def connect(request, server):
    """Makes clients of one style; by default, of the server and with its admin key."""
    with contextlib.ExitStack() as stack:
        yield lambda url=server.url, key="all", **options: stack.enter_context(
            connected(request.param, url, key, **options)
        )


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture(params=["binary", "json"])
def each_client(request, connect):
    return connect(binary=request.param == "binary")


@pytest.fixture
def relay(server):
    with Relay(server) as running:
        yield running


@pytest.fixture
def new_model(server):
    """An unused name that needs escaping. Its workers are stopped afterwards."""
    name = f"né 50%?#{uuid.uuid4().hex[:8]}"
    yield name
    with connected("sync", server.url, "all") as client:
        if any(entry["name"] == name for entry in client.index()):
            client.unload(name)
