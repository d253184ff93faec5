"""Stock clients work unchanged."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support import kserve_client
from support.bundles import ECHO_TYPES, extremes

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def triton_input(name, array, binary=True):
    entry = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return entry.set_data_from_numpy(array, binary_data=binary)


@pytest.mark.parametrize("mode", ["binary", "json", "mixed"])
def test_triton_gets_every_type_back_exactly(client, mode):
    def binary(index):
        return mode == "binary" or (mode == "mixed" and index % 2 == 0)

    inputs = [triton_input(dtype, extremes(dtype), binary(i)) for i, dtype in enumerate(ECHO_TYPES)]
    outputs = [
        triton.InferRequestedOutput(f"{dtype}_out", binary_data=binary(i + 1))
        for i, dtype in enumerate(ECHO_TYPES)
    ]
    result = client.infer("echo", inputs, outputs=outputs)
    for index, dtype in enumerate(ECHO_TYPES):
        expected = extremes(dtype)
        if dtype == "string" and binary(index + 1):
            expected = np.vectorize(str.encode, [object])(expected)
        assert ("data" not in result.get_output(f"{dtype}_out")) == binary(index + 1)
        np.testing.assert_array_equal(result.as_numpy(f"{dtype}_out"), expected, strict=True)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_triton_defaults_and_compression(client, compression):
    result = client.infer(
        "scale",
        [triton_input("x", X)],
        request_id="mine",
        timeout=30_000_000,
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * X)
    np.testing.assert_array_equal(result.as_numpy("total"), X.sum(axis=1))
    assert result.get_response()["id"] == "mine"


def test_triton_sends_non_finite_values_in_json(client):
    x = np.array([[np.nan, np.inf, -np.inf]], np.float32)
    outputs = [triton.InferRequestedOutput("y", binary_data=False)]
    np.testing.assert_array_equal(
        client.infer("scale", [triton_input("x", x, False)], outputs=outputs).as_numpy("y"), x
    )


def test_triton_reads_health_metadata_and_statistics(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("versioned", "2")
    assert not client.is_model_ready("versioned", "3")
    assert not client.is_model_ready("damaged")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("versioned")
    assert metadata["versions"] == ["2", "10"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    config = client.get_model_config("scale")
    assert config["max_batch_size"] == 32
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [3]}]
    assert client.get_model_config("echo")["max_batch_size"] == 0
    assert [entry["version"] for entry in client.get_inference_statistics("versioned")["model_stats"]] == [
        "2",
        "10",
    ]
    assert len(client.get_inference_statistics("versioned", "2")["model_stats"]) == 1
    assert len(client.get_inference_statistics()["model_stats"]) == 5


def test_triton_extensions_that_we_lack_are_refused(client):
    with pytest.raises(InferenceServerException, match="classification"):
        client.infer(
            "scale", [triton_input("x", X)], outputs=[triton.InferRequestedOutput("y", class_count=2)]
        )
    shared = triton.InferInput("x", [2, 3], "FP32").set_shared_memory("region", 24)
    with pytest.raises(InferenceServerException, match="shared_memory_region"):
        client.infer("scale", [shared])
    with pytest.raises(InferenceServerException, match="sequence_id"):
        client.infer("scale", [triton_input("x", X)], sequence_id=1)


def test_kserve_over_both_protocols(server):
    every_type = {dtype: extremes(dtype) for dtype in ECHO_TYPES}
    large = every_type | {
        "float32": np.random.default_rng(0).standard_normal(12_500_000, np.float32)
    }  # 50 MB
    with kserve_client.kserve_process() as process:

        def infer(*arguments):
            return process.submit(kserve_client.infer, *arguments).result()

        for address in (server.url, server.grpc_address):
            for binary in (False, True):
                np.testing.assert_array_equal(infer(address, "scale", {"x": X}, binary)["y"], 2 * X)
            with pytest.raises(RuntimeError, match=r"no input .?'z"):
                infer(address, "scale", {"z": X})
        replies = process.submit(kserve_client.unload_and_load, server.grpc_address, "echo").result()
        assert replies == (True, False, True, "echo")
        for feeds, binary in ((every_type, False), (large, True)):
            outputs = infer(server.grpc_address, "echo", feeds, binary)
            for name, x in feeds.items():
                expected = np.vectorize(str.encode, [object])(x) if name == "string" else x
                np.testing.assert_array_equal(outputs[f"{name}_out"], expected, strict=True)
