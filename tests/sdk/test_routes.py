"""Every route has a method, and each method's reply is what its type says."""

import asyncio
import re
import subprocess
import sys
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from lowbit_client import AsyncClient, Client, InvalidInputError, NotFoundError, replies
from support import bundles
from support.models import linear
from support.repositories import ImageModel, image_file, random_pixels

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ONLY_FOR_STOCK_CLIENTS = ("POST /v1/rerank", "GET /v1/models/{name}")


def tour(client, name, folder):
    """Calls every method, with and without a version."""
    assert client.live()
    assert client.ready()
    assert client.server_metadata()["name"] == "lowbit"
    assert "lowbit_workers" in client.metrics()
    assert {"scale", "echo"} <= {entry["name"] for entry in client.stats()["model_stats"]}
    assert {entry["name"] for entry in client.index()} - {
        entry["name"] for entry in client.index(ready=True)
    } >= {"damaged"}
    assert client.dequantize(client.quantize(X)).tolist() == X.tolist()
    assert client.select_scale(X)["mse"] == 0
    assert np.linalg.norm(client.embed(["red fox"])) == pytest.approx(1)
    assert client.rerank("fox", ["red fox", "dog"]).shape == (2,)
    (folder / "pet.png").write_bytes(image_file(random_pixels(0)))
    assert set(client.classify([str(folder / "pet.png")]).labels[0]) == set(ImageModel.labels)

    bundle = bundles.shift(folder / "shift.lowbit")
    assert client.upload(name, bundle, default=False)["staged"]
    assert client.upload(name, bundle, default=True).items() >= {"version": "1", "default": True}.items()
    for at in ({}, {"version": 1}):
        assert client.ready(name, **at)
        assert client.metadata(name, **at)["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
        assert client.config(name, **at)["name"] == name
        assert client.report(name, **at)["bundle_bytes"] == bundle.stat().st_size
        assert [entry["name"] for entry in client.stats(name, **at)["model_stats"]] == [name]
        assert [entry["name"] for entry in client.variables(name, **at)] == ["offset"]
        assert client.write_variable(name, "offset", [5, 5, 5], **at)["modified"]
        assert client.read_variable(name, "offset", **at)["x"].tolist() == [5, 5, 5]
        assert client.infer(name, {"x": X}, **at)["y"].tolist() == (X + 5).tolist()
        assert not client.reset_variable(name, "offset", **at)["modified"]
        job = client.submit(name, {"x": X}, **at)
        assert client.job(job.id).result(timeout=60)["y"].tolist() == (X + 1).tolist()
    assert job.cancel()["state"] == "succeeded"
    assert job.delete_result()["state"] == "succeeded"
    assert client.jobs(name)[0]["id"] == job.id
    assert client.download(name, folder / "back.lowbit", version=1).read_bytes() == bundle.read_bytes()
    assert client.load(name)["versions"] == ["1"]
    assert client.unload(name)["versions"] == []
    client.delete(name, version=1)
    with pytest.raises(InvalidInputError, match="precision"):
        client.compile(name, b"model", precision="fp7")


def test_there_is_a_method_for_every_route(server, relay, connect, new_model, tmp_path):
    tour(connect(relay.url), new_model, tmp_path)
    called = {f"{seen.method} {seen.path.partition('?')[0]}" for seen in relay.seen}
    paths = server.get("/openapi.json").ok()["paths"]
    routes = [f"{method.upper()} {path}" for path in paths for method in paths[path]]
    routes = [route for route in routes if route not in ONLY_FOR_STOCK_CLIENTS]
    patterns = {route: re.sub(r"\{.*?\}", "[^/]+", route) for route in routes}
    assert len(routes) > 30
    assert [
        route for route in routes if not any(re.fullmatch(patterns[route], each) for each in called)
    ] == []


@pytest.mark.parametrize(
    ("own", "schema"),
    [
        *((name, name) for name in ("ServerMetadata", "TensorMetadata", "ModelMetadata", "Progress")),
        ("Statistics", "Statistics"),
        *((name, name) for name in ("JobStatus", "JobError", "IndexEntry", "ModelVersions", "Variable")),
    ],
)
def test_reply_types_have_the_fields_of_the_schemas(server, own, schema):
    described = server.get("/openapi.json").ok()["components"]["schemas"][schema]
    assert set(typing.get_type_hints(getattr(replies, own))) == set(described["properties"])


def test_a_type_checker_tells_the_two_clients_apart():
    """With --strict, the comment that expects an error fails if there is none."""
    command = [sys.executable, "-m", "mypy", "--strict", Path(__file__).with_name("typed_use.py")]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_the_sdk_does_not_need_the_server_package():
    program = "import sys, lowbit_client; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "lowbit_client" in imported
    assert not imported & {"lowbit", "ml_dtypes", "onnx", "pydantic", "orjson", "msgspec"}


def test_versions_are_uploaded_rolled_back_and_deleted(client, new_model, tmp_path):
    def answer(**at):
        reply = client.infer(new_model, {"x": [[1, 1, 1]]}, **at)
        return reply.model_version, reply["y"][0, 0]

    client.upload(new_model, bundles.scale(tmp_path / "two.lowbit", 2).read_bytes())
    client.upload(new_model, str(bundles.scale(tmp_path / "three.lowbit", 3)))
    assert (answer(), answer(version=1)) == (("2", 3), ("1", 2))
    assert client.load(new_model, version="1")["pinned"]
    assert answer() == ("1", 2)
    client.delete(new_model, version=2)
    with pytest.raises(NotFoundError):
        client.delete(new_model, version=2)
    with pytest.raises(NotFoundError):
        client.download(new_model, tmp_path / "two.lowbit", version=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["three.lowbit", "two.lowbit"]
    assert (tmp_path / "two.lowbit").stat().st_size > 0


def test_a_model_is_compiled_on_the_server(server, new_model):
    weights = np.float32([1, 2, 3])
    arguments = {
        "calibration": {"x": np.arange(48).reshape(16, 3).tolist()},
        "idempotency_key": "once",
        "keep": ["W"],
    }

    async def first_compile():
        async with AsyncClient(server.url, "all") as client:
            job = await client.compile(new_model, bundles.adding(weights), precision="fp8", **arguments)
            return job.id, await job.result(timeout=120)

    job_id, compiled = asyncio.run(first_compile())
    assert (compiled["model_name"], compiled["model_version"]) == (new_model, "1")
    assert (compiled["report"]["precision"], compiled["report"]["measured_on"]) == ("fp8", "calibration")
    with Client(server.url, "all") as client:
        again = client.compile(new_model, bundles.adding(weights), precision="fp8", **arguments)
        assert (again.id, again.result()) == (job_id, compiled)
        assert client.infer(new_model, {"x": X})["y"].tolist() == (X + weights).tolist()


def test_calibration_none_is_an_option_and_not_a_file(server, new_model):
    with Client(server.url, "all") as client:
        report = client.compile(new_model, linear(), precision="int4", calibration="none").result()["report"]
    assert (report["stored_as"], report["calibrated"], report["floor"]) == ("int4", False, None)


def test_threads_and_tasks_share_a_client(server):
    with Client(server.url, "calls") as client, ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda k: client.infer("scale", {"x": X + k}), range(40)))

    async def gather():
        async with AsyncClient(server.url, "calls") as client:
            return await asyncio.gather(*(client.infer("scale", {"x": X + k}) for k in range(40, 80)))

    answers += asyncio.run(gather())
    assert [answer["y"].tolist() for answer in answers] == [(2 * (X + k)).tolist() for k in range(80)]
