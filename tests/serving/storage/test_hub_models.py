"""From a name on the hub to an endpoint: at start-up, and as a compile job."""

import subprocess

import numpy as np
import onnx
import pytest

from lowbit.errors import LowbitError
from lowbit.serving.settings import CompileLimits, split_paths
from lowbit.serving.storage.hub_models import served_paths
from lowbit_client import Client, InvalidInputError, NotFoundError
from support.hub import local_hub
from support.repositories import ImageModel, TextModel, embedder, sigmoid
from support.server import LOWBIT, Server, environment


def test_a_name_is_compiled_once_and_then_serves_offline(tmp_path):
    vectors, ranker = embedder(tmp_path / "a"), TextModel(tmp_path / "b", labels=("LABEL_0",))
    with local_hub({"acme/vectors": vectors.folder, "acme/ranker": ranker.folder}, tmp_path / "cache") as hub:
        with (
            Server(tmp_path, "hf://acme/vectors", "--workers", 1, env=hub) as server,
            Client(server.url) as client,
        ):
            first = client.embed("red fox", model="acme/vectors")
            assert first @ vectors.vector("red fox") > 0.999
            assert server.index("vectors")[1]["precision"] == "int8"
            with pytest.raises(NotFoundError, match=r"no model 'other/vectors'.*\['vectors'\]"):
                client.embed("red fox", model="other/vectors")

            client.compile("ranker", "hf://acme/ranker", precision="fp32").result()
            expected = sigmoid(ranker.logits("red", "a fox"))
            np.testing.assert_allclose(client.rerank("red", ["a fox"]), expected, atol=2e-6)
        command = [*LOWBIT, "serve", "hf://acme/absent"]
        failed = subprocess.run(
            command, cwd=tmp_path, env=environment(**hub), capture_output=True, text=True, timeout=60
        )
        assert failed.returncode == 1
        assert "error: The hub shows no repository acme/absent" in failed.stderr

    offline = hub | {"HF_HOME": str(tmp_path / "empty"), "LOWBIT_PATHS": "hf://acme/vectors"}
    with Server(tmp_path, "--workers", 1, env=offline) as server, Client(server.url) as client:
        np.testing.assert_array_equal(client.embed("red fox"), first)
        assert not any("Compiling" in entry["message"] for entry in server.log())


def test_a_two_file_export_is_compiled_from_the_sdk(tmp_path):
    model, path = ImageModel(tmp_path / "m"), tmp_path / "net.onnx"
    onnx.save(
        onnx.load(model.folder / "model.onnx"), path, save_as_external_data=True, location="net.onnx.data"
    )
    with Server(tmp_path, "--workers", 1) as server, Client(server.url) as client:
        with pytest.raises(InvalidInputError, match=r"in another file.*weights=@"):
            client.compile("net", path.read_bytes()).result()
        client.compile("net", path, precision="fp32").result()
        logits = client.infer("net", {"pixel_values": np.ones((1, 3, 8, 8))})["logits"]
    np.testing.assert_allclose(logits[0], model.matrix.sum(axis=0), atol=1e-5)


def test_the_colon_of_a_name_does_not_split_a_list_of_paths():
    assert split_paths("/models:hf://a/b:hf://c/d@v1:x.lowbit") == [
        "/models",
        "hf://a/b",
        "hf://c/d@v1",
        "x.lowbit",
    ]


@pytest.mark.parametrize("second", ["hf://other/x", "hf://acme/x@v2"])
def test_two_models_of_one_name_are_refused_before_either_is_fetched(tmp_path, second):
    with pytest.raises(LowbitError, match=f"lowbit compile {second} -o"):
        served_paths(["hf://acme/x", second], tmp_path, CompileLimits())
    assert not any(tmp_path.iterdir())
