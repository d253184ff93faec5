"""Staged versions, and the trace that each change leaves."""

import numpy as np
import pytest
from msgspec.structs import replace

from lowbit.bundle.manifest import Manifest, TensorSpec
from lowbit.bundle.task import TaskSpec, TextRecipe
from lowbit.serving.models.compatibility import breaking_change
from support import bundles
from support.server import Server, form, steady_load

X = {"x": np.ones((1, 3), np.float32)}
R = "/v2/repository/models"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("rollouts"), "--workers", 1) as running:
        yield running


def answer(server, model):
    return server.infer(model, X)["y"][0, 0]


def test_an_upload_that_would_break_callers_is_the_default_only_when_asked(server, tmp_path):
    server.upload("a", bundles.scale(tmp_path / "first", 2)).ok()
    other = bundles.ones(tmp_path / "other")
    with steady_load(lambda: answer(server, "a"), clients=1) as answers:
        entry = server.upload("a", other).ok()
        assert server.upload("a", other).ok() == entry
        assert server.change("a", "load").ok()["default_version"] == "1"
    assert set(answers) == {2}
    assert (entry["version"], entry["state"], entry["default"]) == ("2", "READY", False)
    assert "callers of version 1: it has no input 'x'" in entry["staged"]
    assert server.infer("a/versions/2", {"size": [2]})["y"].tolist() == [1, 1]

    server.change("a", "load", version=1).ok()
    promoted = {"version": "2", "default": True, "pinned": False, "staged": None}
    assert server.upload("a?default=true", other).ok().items() >= promoted.items()
    assert server.infer("a", {"size": [1]})["y"].tolist() == [1]


def test_any_upload_can_be_tried_first_and_never_takes_traffic_by_itself(server, tmp_path):
    first, second = (bundles.scale(tmp_path / str(factor), factor) for factor in (2, 3))
    server.upload("b", first).ok()
    for query in ("default=maybe", "stage=true"):
        server.upload(f"b?{query}", second).expect(400, "invalid_input", "default")
    assert server.upload("b?default=false", second).ok()["staged"]
    assert (answer(server, "b"), answer(server, "b/versions/2")) == (2, 3)
    assert server.metric("lowbit_default_version", model="b") == 1
    server.call("DELETE", f"{R}/b/versions/1").ok()
    server.infer("b", X).expect(404, "not_found", "staged")
    server.change("b", "load", version=2).ok()
    server.change("b", "load").ok()
    assert (answer(server, "b"), server.metric("lowbit_default_version", model="b")) == (3, 2)


def test_a_compile_can_be_staged(server):
    body, headers = form(model=bundles.adding(np.ones(3, np.float32)).SerializeToString())
    job = server.call("POST", f"{R}/c/compile?default=false", body, headers).ok(202)
    assert server.result(job).ok()["staged"] == server.index("c")[1]["staged"] == "Staged on request."
    assert answer(server, "c/versions/1") == 2


def test_each_change_is_logged_with_its_request(server, tmp_path):
    offset = "/v2/models/d/variables/offset"
    replies = [
        server.upload("d", bundles.shift(tmp_path / "first", 1)),
        server.upload("d", bundles.shift(tmp_path / "second", 2)),
        server.change("d", "load", version=1),
        server.write("d", "offset", {"x": np.full(3, 5, np.float32)}),
        server.call("DELETE", offset),
        server.change("d", "unload", version=2),
        server.call("DELETE", f"{R}/d/versions/2"),
        server.change("d", "load"),
    ]
    server.change("d", "unload", version=9).expect(404, "not_found")
    entries = [entry for entry in server.log() if entry.get("model") == "d"]
    changes = [entry for entry in entries if entry["event"] != "default"]
    assert [(entry["event"], entry["version"]) for entry in changes] == [
        *(("upload", 1), ("upload", 2), ("pin", 1), ("write_variable", 1), ("reset_variable", 1)),
        *(("unload", 2), ("delete", 2), ("load", None)),
    ]
    assert [(entry["request_id"], entry["client"]) for entry in changes] == [
        (reply.headers["X-Request-ID"], "127.0.0.1") for reply in replies
    ]
    assert changes[3]["revision"] == replies[3].json["revision"] != "compiled"
    assert [entry["version"] for entry in entries if entry["event"] == "default"] == [2, 1]


def manifest(x=("n", 3), y=("n", 4), dtype="float32", inputs=(), outputs=()):
    return Manifest(
        producer="tests",
        precision="fp32",
        batchable=False,
        inputs=(TensorSpec("x", dtype, x), *(TensorSpec(name, "bool", ()) for name in inputs)),
        outputs=(TensorSpec("y", "float32", y), *(TensorSpec(name, "bool", ()) for name in outputs)),
    )


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ({}, {"x": ("rows", None), "outputs": ["extra"]}, None),
        ({}, {"x": None, "y": None}, None),
        ({"x": (1, 3), "y": (1, 4)}, {}, None),
        ({}, {"x": (1, 3)}, "its input 'x' has shape [1, 3], not [n, 3]"),
        ({"x": None}, {}, "its input 'x' has shape [n, 3], not [...]"),
        ({}, {"dtype": "float16"}, "its input 'x' is float16, not float32"),
        ({}, {"inputs": ["mask"]}, "it needs a new input 'mask'"),
        ({"inputs": ["mask"]}, {}, "it has no input 'mask'"),
        ({"outputs": ["extra"]}, {}, "it has no output 'extra'"),
        ({}, {"y": ("n", 5)}, "its output 'y' has shape [n, 5], not [n, 4]"),
        ({}, {"y": ("n",)}, "its output 'y' has shape [n], not [n, 4]"),
    ],
)
def test_what_breaks_callers(old, new, change):
    assert breaking_change(manifest(**old), manifest(**new)) == change


def test_a_reply_names_the_variable_values_that_it_used(server, tmp_path):
    server.upload("v", bundles.shift(tmp_path / "v", 0)).ok()
    values = {"compiled": 0}

    def used(reply):
        return reply.json["parameters"]["variable.offset"], reply["y"][0, 0] - 1

    with steady_load(lambda: used(server.infer("v", X)), clients=3) as seen:
        assert used(server.infer("v", X)) == ("compiled", 0)
        for value in range(1, 11):
            revision = server.write("v", "offset", {"x": np.full(3, value, np.float32)}).ok()["revision"]
            values[revision] = value
            assert used(server.infer("v", X)) == (revision, value)
    assert set(seen) <= values.items()

    job = server.job(server.submit("v", X).ok(202), wait=55)
    assert server.get("/v2/models/v/variables").ok()["variables"][0]["revision"] == revision
    server.call("DELETE", "/v2/models/v/variables/offset").ok()
    assert used(server.result(job)) == (revision, 10)


def test_losing_the_task_or_some_of_its_texts_breaks_callers():
    def doing(kind, max_tokens=16, **prompts):
        text = TextRecipe(max_tokens=max_tokens, prompts=prompts)
        return replace(manifest(), task=TaskSpec(kind=kind, width=1, text=text))

    embeds, reranks = doing("embed", query="q: "), doing("rerank")
    assert breaking_change(embeds, manifest()) == breaking_change(embeds, reranks) == "it does not embed"
    assert breaking_change(manifest(), embeds) is breaking_change(embeds, embeds) is None
    assert breaking_change(embeds, doing("embed", 8, query="q: ")) == "it takes 8 tokens, not 16"
    assert breaking_change(embeds, doing("embed")) == "it has no prompt 'query'"
    assert breaking_change(embeds, doing("embed", 32, query="", passage="")) is None
    assert breaking_change(reranks, doing("rerank", 8)) is None
