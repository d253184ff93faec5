"""The tensor routes give the bits that the Python functions give, in JSON and in binary."""

import json
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from tritonclient.http import InferResult

import lowbit
from support import bundles
from support.server import Server, binary_request, envelope, wait_for

KEY = {"Authorization": "Bearer caller"}
QUEUE_REQUESTS = 8
FORMATS = ["e4m3fnuz", "e5m2fnuz", "e4m3fn", "e5m2", "float8_143"]
ONES = np.ones((1, 64), np.float32)
CODES = np.arange(256, dtype=np.uint8)

both_ways = pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensor-routes")
    limits = ["--max-tensor-bytes", "8MB", "--max-queue-requests", QUEUE_REQUESTS]
    with Server(folder, bundles.scale(folder / "m.lowbit"), "--api-key", "caller", *limits) as running:
        yield running


def post(server, route, body, headers=KEY):
    return server.finish(server.begin("POST", f"/v2/{route}", body, headers))


def call(server, route, feeds, binary, **parameters):
    """The reply's tensors and parameters, as tritonclient or the standard library reads them."""
    if not binary:
        answer = post(server, route, envelope(feeds, parameters=parameters))
        assert answer.status == 200, answer.body
        return {out["name"]: answer[out["name"]] for out in answer.json["outputs"]}, answer.json["parameters"]
    body, headers = binary_request(feeds, parameters=parameters | {"binary_data_output": True})
    answer = post(server, route, body, headers | KEY)
    assert answer.status == 200, answer.body
    length = answer.headers["Inference-Header-Content-Length"]
    result = InferResult.from_response_body(answer.body, header_length=length and int(length))
    reply = result.get_response()
    assert all("data" not in out for out in reply["outputs"])
    return {out["name"]: result.as_numpy(out["name"]) for out in reply["outputs"]}, reply["parameters"]


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    numbers = expected == expected  # JSON has one NaN
    assert np.array_equal(found == found, numbers)
    assert found[numbers].tobytes() == expected[numbers].tobytes()


@both_ways
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_fp8_casts(server, binary, format, dtype):
    random = np.random.default_rng(0)
    spread = random.normal(size=500) * 2.0 ** random.integers(-20, 13, 500)
    x = np.append(spread, [np.nan, np.inf, -np.inf, -0.0, 6e4]).astype(dtype).reshape(5, -1)
    for options in ({}, {"log2_scale": 3, "nan_on_overflow": False}):
        tensors, facts = call(server, "quantize", {"x": x}, binary, format=format, **options)
        assert_same_bits(tensors["x"], lowbit.to_fp8(x, format, **options).view(np.uint8))
        assert facts["log2_scale"] == options.get("log2_scale", 0)
    options = {"format": format, "log2_scale": -3, "dtype": np.dtype(dtype).name}
    tensors, _ = call(server, "dequantize", {"x": CODES}, binary, **options)
    assert_same_bits(tensors["x"], lowbit.from_fp8(CODES, **options))


@pytest.mark.parametrize("shape", [(), (0, 3), (200_000,)])
def test_the_defaults_round_trip_any_shape(server, shape):
    x = np.asarray(np.random.default_rng(1).normal(size=shape), np.float32)
    codes, _ = call(server, "quantize", {"x": x}, binary=False)
    decoded, _ = call(server, "dequantize", codes, binary=False)
    assert_same_bits(decoded["x"], x.astype(ml_dtypes.float8_e4m3fnuz).astype(np.float32))


@both_ways
@pytest.mark.parametrize("options", [{}, {"group_size": 16}])
def test_int4_groups(server, binary, options):
    x = np.random.default_rng(2).normal(size=(7, 128)).astype(np.float32)
    tensors, facts = call(server, "quantize", {"x": x}, binary, format="int4", **options)
    expected = lowbit.group_quantize(x, **options)
    assert list(tensors) == ["packed", "scale", "bias"]
    for found, part in zip(tensors.values(), expected, strict=True):
        assert_same_bits(found, part)
    for parameters in (facts, {}):
        decoded, _ = call(server, "dequantize", tensors, binary, **parameters)
        assert_same_bits(decoded["x"], lowbit.group_dequantize(*expected))


@both_ways
@pytest.mark.parametrize("options", [{}, {"log2_scale": 0}])
def test_int8_groups(server, binary, options):
    x = np.random.default_rng(2).normal(size=(7, 100)).astype(np.float32)
    tensors, facts = call(server, "quantize", {"x": x}, binary, format="int8", **options)
    assert list(tensors) == ["codes", "scale"]
    for found, part in zip(tensors.values(), lowbit.to_int8(x), strict=True):
        assert_same_bits(found, part)
    expected = tensors["codes"] * np.float32(tensors["scale"]).repeat(64, axis=1)[:, :100]
    for parameters in (facts, options):
        assert_same_bits(call(server, "dequantize", tensors, binary, **parameters)[0]["x"], expected)


@both_ways
@pytest.mark.parametrize(
    "options", [{}, {"format": None}, {"format": "e5m2", "method": "amax"}, {"format": "int8"}]
)
def test_scale(server, binary, options):
    x = np.random.default_rng(3).uniform(32, 64, (10, 100)).astype(np.float32)
    choice = lowbit.select_scale(x, **options)
    expected = {"format": choice.format, "log2_scale": choice.log2_scale, "mse": choice.mse}
    assert call(server, "scale", {"x": x}, binary, **options) == ({}, expected)


def test_outputs_can_be_chosen(server):
    body = envelope({"x": ONES}, parameters={"format": "int4"}, outputs=[{"name": "bias"}], id="mine")
    reply = post(server, "quantize", body).json
    assert (reply["id"], [out["name"] for out in reply["outputs"]]) == ("mine", ["bias"])
    body["outputs"] = [{"name": "y"}]
    post(server, "quantize", body).expect(400, "invalid_input", "'y'", "packed")


@pytest.mark.parametrize(
    ("route", "feeds", "parameters", "phrase"),
    [
        ("quantize", {"y": ONES}, {}, "['x']"),
        ("quantize", {"x": ONES}, {"format": "fp9"}, "or int4"),
        ("quantize", {"x": ONES}, {"format": ["int4"]}, "or int4"),
        ("quantize", {"x": ONES}, {"log2scale": 1}, "log2_scale"),
        ("quantize", {"x": ONES}, {"log2_scale": 32}, "-32 to 31"),
        ("quantize", {"x": ONES}, {"log2_scale": 1.5}, "integer"),
        ("quantize", {"x": ONES}, {"nan_on_overflow": "no"}, "true or false"),
        ("quantize", {"x": ONES}, {"group_size": 32}, "fp8 has no parameter"),
        ("quantize", {"x": ONES}, {"format": "int4", "group_size": 48}, "groups of 48"),
        ("quantize", {"x": ONES * np.nan}, {"format": "int4"}, "NaN"),
        ("quantize", {"x": ONES}, {"format": "int8", "group_size": 32}, "int8 has no parameter"),
        ("quantize", {"x": ONES}, {"format": "int8", "log2_scale": 1}, "int8 has no parameter"),
        ("quantize", {"x": ONES * np.inf}, {"format": "int8"}, "infinity"),
        ("dequantize", {"codes": CODES}, {}, "'scale'"),
        ("quantize", {"x": np.array(["a"], object)}, {}, "float16"),
        ("dequantize", {"x": ONES}, {}, "uint8"),
        ("dequantize", {"x": CODES}, {"dtype": {"a": 1}}, "float64"),
        ("dequantize", {"packed": CODES}, {}, "'bias'"),
        ("scale", {"x": ONES[:0]}, {}, "empty"),
        ("scale", {"x": ONES}, {"format": "int4"}, "not an fp8 format"),
        ("scale", {"x": ONES}, {"method": "best"}, "amax"),
    ],
)
def test_bad_input_is_named(server, route, feeds, parameters, phrase):
    post(server, route, envelope(feeds, parameters=parameters)).expect(400, "invalid_input", phrase)


def test_a_result_over_the_limit_is_refused(server):
    body, headers = binary_request({"x": np.zeros(1_100_000, np.uint8)}, parameters={"dtype": "FP64"})
    post(server, "dequantize", body, headers | KEY).expect(413, "too_large", "--max-tensor-bytes")
    parts = {"codes": np.zeros((40_000, 64), np.int8), "scale": np.zeros((40_000, 1), np.float16)}
    body, headers = binary_request(parts)
    post(server, "dequantize", body, headers | KEY).expect(413, "too_large", "--max-tensor-bytes")


@pytest.mark.parametrize("route", ["quantize", "dequantize", "scale"])
def test_the_documented_example_gives_the_documented_reply(server, route):
    operation = server.get("/openapi.json").json["paths"][f"/v2/{route}"]["post"]
    sent = operation["requestBody"]["content"]["application/json"]["example"]
    promised = operation["responses"]["200"]["content"]["application/json"]["example"]
    reply = post(server, route, sent).json
    assert {name: reply[name] for name in promised} == promised
    post(server, route, sent, {}).expect(401, "unauthorized")


def test_callers_that_wait_their_turn_get_their_own_answers(server):
    def largest(power):
        x = np.full(300_000, 2.0**power, np.float32)
        return call(server, "scale", {"x": x}, True, method="amax")[1]["log2_scale"]

    with ThreadPoolExecutor(QUEUE_REQUESTS // 2) as pool:
        assert list(pool.map(largest, range(12))) == [7 - power for power in range(12)]


def test_a_full_queue_refuses_and_recovers_when_callers_leave(server):
    body = json.dumps(envelope({"x": ONES}))
    unfinished = KEY | {"Content-Length": str(len(body) + 1)}
    held = [server.begin("POST", "/v2/scale", body, unfinished) for _ in range(QUEUE_REQUESTS)]
    wait_for(lambda: post(server, "scale", body).status == 429)
    refusal = post(server, "quantize", body)
    refusal.expect(429, "queue_full", "tensor routes")
    assert refusal.headers["Retry-After"] == "1"
    assert server.post("m", envelope({"x": ONES[:, :3]}), KEY).status == 200
    for connection in held:
        connection.close()
    wait_for(lambda: post(server, "scale", body).status == 200)
