"""Triton's gRPC client and messages, against a server with default limits."""

import json

import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import json_format
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from api.grpc.descriptors import DESCRIPTORS, compile_protos
from lowbit.api.grpc import errors as grpc_errors
from lowbit.api.http import errors as http_errors
from lowbit.serving import errors
from support.bundles import ECHO_TYPES, extremes
from support.grpc_client import channel_to, inputs_of, raw_request, refused, stub_of

X = np.arange(6, dtype=np.float32).reshape(2, 3)
EVERY_TYPE = {dtype: extremes(dtype) for dtype in ECHO_TYPES}
FIELDS = {"bool": "bool", "int64": "int64", "uint64": "uint64", "float32": "fp32", "float64": "fp64"}
FIELDS |= {f"{kind}{bits}": kind for kind in ("int", "uint") for bits in (8, 16, 32)} | {"string": "bytes"}


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.grpc_address) as connected:
        yield connected


@pytest.fixture(scope="module")
def stub(server):
    with stub_of(server) as connected:
        yield connected


def encoded(array):
    return np.vectorize(str.encode, [object])(array) if array.dtype.hasobject else array


def typed_request(feeds):
    """Each tensor is in its typed field, apart from FP16, which has none."""
    request = service_pb2.ModelInferRequest(model_name="echo")
    for entry, (name, x) in zip(inputs_of(feeds), feeds.items(), strict=True):
        tensor = request.inputs.add(name=name, datatype=entry.datatype(), shape=x.shape)
        if name in FIELDS:
            getattr(tensor.contents, f"{FIELDS[name]}_contents").extend(encoded(x).ravel().tolist())
        else:
            request.raw_input_contents.append(x.tobytes())
    return request


def assert_echoed(result, feeds):
    for name, x in feeds.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), encoded(x), strict=True)


def test_the_descriptors_are_those_of_the_proto_files():
    assert json.loads(DESCRIPTORS.read_text()) == compile_protos(), "run `make protos`"


def test_each_error_that_http_tells_apart_has_a_status():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]
    for error in (kind("") for kind in kinds):
        ours = http_errors.status_of(error) in (500, 507)
        assert (grpc_errors.status_of(error).name == "INTERNAL") == ours, type(error)


def test_every_type_comes_back_exactly(client, stub):
    assert_echoed(client.infer("echo", inputs_of(EVERY_TYPE)), EVERY_TYPE)
    assert_echoed(triton.InferResult(stub.ModelInfer(typed_request(EVERY_TYPE))), EVERY_TYPE)


def test_large_tensors_come_back_exactly(client, stub):
    random = np.random.default_rng(0)
    feeds = EVERY_TYPE | {"float32": random.standard_normal(12_500_000, np.float32)}  # 50 MB
    assert_echoed(client.infer("echo", inputs_of(feeds)), feeds)
    strings = np.array([f"ä{number}" for number in range(5000)], object)
    feeds = EVERY_TYPE | {"int16": random.integers(-999, 999, (3, 30_001), np.int16), "string": strings}
    assert_echoed(triton.InferResult(stub.ModelInfer(typed_request(feeds))), feeds)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_versions_outputs_and_ids(client, compression):
    options = {"request_id": "mine", "timeout": 30_000_000, "compression_algorithm": compression}
    only_y = [triton.InferRequestedOutput("y")]
    for version, factor in (("", 10), ("2", 2)):
        result = client.infer("versioned", inputs_of({"x": X}), version, only_y, **options)
        np.testing.assert_array_equal(result.as_numpy("y"), factor * X)
        reply = result.get_response()
        assert (reply.id, reply.model_version, len(reply.outputs)) == ("mine", str(factor), 1)


def test_a_reply_carries_its_request_id(stub):
    reply, call = stub.ModelInfer.with_call(
        raw_request("scale", {"x": X}), metadata=[("x-request-id", "r-1")]
    )
    assert reply.id == dict(call.trailing_metadata())["x-request-id"] == "r-1"


def test_descriptions_are_those_of_http(server, client):
    def same(message, route):
        """Triton's own classes read both."""
        return message == json_format.ParseDict(route, type(message)(), ignore_unknown_fields=True)

    client.infer("scale", inputs_of({"x": X}))
    assert same(client.get_server_metadata(), server.get("/v2").ok())
    for model in ("scale", "echo", "versioned"):
        assert same(client.get_model_metadata(model), server.get(f"/v2/models/{model}").ok())
        assert same(client.get_model_config(model).config, server.get(f"/v2/models/{model}/config").ok())
        assert same(client.get_inference_statistics(model), server.get(f"/v2/models/{model}/stats").ok())
    assert same(client.get_inference_statistics(), server.get("/v2/models/stats").ok())
    assert len(client.get_inference_statistics("versioned", "2").model_stats) == 1
    assert same(
        client.get_model_repository_index(), {"models": server.call("POST", "/v2/repository/index").ok()}
    )
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("scale")) == (True,) * 3
    assert not any(map(client.is_model_ready, ("damaged", "absent")))


def test_the_health_service(server):
    with channel_to(server) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        for name in (b"", b"liveness", b"inference.GRPCInferenceService"):
            assert check(b"\n%c%b" % (len(name), name)) == b"\x08\x01"  # status: SERVING
        with refused("NOT_FOUND", "not_found", "liveness"):
            check(b"\n\x01x")


def one_input(raw=(), **tensor):
    entry = {"name": "x", "datatype": "FP32", "shape": [1, 3], **tensor}
    return service_pb2.ModelInferRequest(model_name="scale", inputs=[entry], raw_input_contents=raw)


@pytest.mark.parametrize(
    ("message", "phrase"),
    [
        (one_input([bytes(11)]), "takes 12 bytes"),
        (one_input([bytes(12)] * 2), "has 2 entries"),
        (
            one_input([bytes(12)], contents={"fp32_contents": [1, 2, 3]}),
            "either in its contents or in raw_input_contents",
        ),
        (one_input(), "needs 3 values in fp32_contents, but it has no values"),
        (one_input(contents={"fp32_contents": [1, 2]}), "2 in fp32_contents"),
        (one_input(contents={"fp32_contents": [1, 2, 3], "int_contents": [1]}), "1 in int_contents"),
        (one_input([bytes(12)], shape=[-1, 3]), "not -1"),
        (one_input([bytes(12)], shape=[3, 1]), "shape"),
        (one_input([bytes(12)], shape=[1] * 17), "--max-tensor-rank"),
        (one_input([bytes(12)], datatype="INT32"), "expects FP32"),
        (one_input([bytes(12)], datatype="BF16"), "use one of"),
        (one_input([bytes(12)], name="☃" * 9000), "no input"),
        (one_input(parameters={"shared_memory_region": {"string_param": "a"}}), "does not support"),
        (raw_request("scale", {"x": X}, outputs=[{"name": "z"}]), "no output 'z'"),
        (raw_request("scale", {"x": X}, parameters={"sequence_id": {"int64_param": 1}}), "sequence_id"),
        (raw_request("scale", {"x": X}, parameters={"timeout": {"string_param": "1"}}), "microseconds"),
        (raw_request("scale", {"x": X}, id="i" * 2000), "1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_is_refused_with_its_cause(stub, message, phrase):
    with refused("INVALID_ARGUMENT", "invalid_input", phrase):
        stub.ModelInfer(message)


def test_values_that_a_type_cannot_hold_are_refused(stub):
    for name, field, value, phrase in (
        ("int8", "int_contents", 128, "INT8 cannot hold"),
        ("uint16", "uint_contents", 65536, "UINT16 cannot hold"),
        ("string", "bytes_contents", b"\xff", "not UTF-8"),
    ):
        request = typed_request(EVERY_TYPE)
        getattr(request.inputs[ECHO_TYPES.index(name)].contents, field)[1] = value
        with refused("INVALID_ARGUMENT", "invalid_input", phrase):
            stub.ModelInfer(request)


def test_other_refusals(server, client, stub):
    with refused("NOT_FOUND", "not_found", "no model 'absent'"):
        stub.ModelInfer(raw_request("absent", {"x": X}))
    with refused("UNAVAILABLE", "not_ready", "failed to load"):
        stub.ModelInfer(raw_request("unloadable", {"x": X}))
    with refused("RESOURCE_EXHAUSTED", "too_large", "--max-tensor-bytes"):
        stub.ModelInfer(one_input([b""], shape=[2**40, 3]))
    with channel_to(server) as channel, refused("INVALID_ARGUMENT", "invalid_input", "not valid"):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff")
    with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
        client.get_system_shared_memory_status()


def test_an_unload_that_might_mean_something_else_is_refused(server, stub):
    unload = service_pb2.RepositoryModelUnloadRequest
    for message, phrase in (
        (unload(model_name="versioned", parameters={"verison": {"int64_param": 2}}), "'verison'"),
        (unload(model_name="versioned", parameters={"version": {}}), "positive whole number"),
        (unload(model_name="versioned", parameters={"version": {"int64_param": 0}}), "positive whole number"),
        (unload(model_name="2", repository_name="versioned"), "one repository"),
        (unload.FromString(unload(model_name="versioned").SerializeToString() + b"\x20\x02"), "field 4"),
    ):
        with refused("INVALID_ARGUMENT", "invalid_input", phrase):
            stub.RepositoryModelUnload(message)
    with refused("PERMISSION_DENIED", "forbidden", "proxy"):
        stub.RepositoryModelUnload(unload(model_name="versioned"), metadata=[("x-forwarded-for", "a")])
    with refused("PERMISSION_DENIED", "forbidden", "origin"):
        stub.RepositoryModelUnload(unload(model_name="versioned"), metadata=[("origin", "http://a.test")])
    assert server.get("/v2/models/versioned").ok()["versions"] == ["2", "10"]
