"""The built-in examples, compiled by the command line and called over HTTP, against NumPy in float64."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

from lowbit.cli.main import app
from support.server import Server, binary_request

rng = np.random.default_rng(0)


def fp8(x):
    return x.astype(np.float32).astype(ml_dtypes.float8_e4m3fnuz)


CONVS = {
    "plain": (fp8(rng.random((20, 10, 3, 3))), {"stride": 1, "padding": 0, "groups": 1, "log2-scale": 1}),
    "strided": (
        fp8(rng.normal(size=(6, 5, 3, 3))),
        {"stride": 2, "padding": 1, "groups": 2, "log2-scale": -3},
    ),
}
CODES = rng.integers(0, 16, (50, 4, 64))
SCALE = rng.uniform(0.01, 0.1, (50, 4, 1)).astype(np.float16)
BIAS = rng.uniform(-0.8, 0, (50, 4, 1)).astype(np.float16)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")

    def build(example, name, *options, **weights):
        if weights:
            np.savez(folder / f"{name}.npz", **weights)
            options += ("--weights", f"{name}.npz")
        with contextlib.chdir(folder):
            app(["example", example, "-o", f"{name}.lowbit", *options], standalone_mode=False)

    build("matmul-add", "matmul-add")
    for name, (w, options) in CONVS.items():
        build("conv-gelu", name, *(f"--{key}={value}" for key, value in options.items()), W=w.view(np.uint8))
    packed = (CODES.reshape(50, 4, 16, 4) << [12, 8, 4, 0]).sum(axis=-1).astype(np.uint16)
    build("int4-linear", "fast", packed=packed, scale=SCALE, bias=BIAS)
    build("int4-linear", "exact", "--exact", packed=packed, scale=SCALE, bias=BIAS)
    with Server(folder, ".") as running:
        yield running


def test_matmul_add(examples):
    shapes = {"X": (4, 4, 8, 16), "Y": (4, 4, 16, 8), "A": (4, 4, 8, 8)}
    feeds = {
        name: np.random.default_rng(ord(name)).standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }
    expected = feeds["X"].astype(np.float64) @ feeds["Y"] + feeds["A"]
    np.testing.assert_allclose(examples.post("matmul-add", *binary_request(feeds))["B"], expected, atol=1e-5)
    assert examples.get("/v2/models/matmul-add/report").status == 200


def check_conv_gelu(examples, name, w, options):
    x = np.random.default_rng(1).standard_normal((2, 10, 5, 5)).astype(np.float16)
    pad, stride, groups = options["padding"], options["stride"], options["groups"]
    padded = np.pad(fp8(x).astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]
    pairs = zip(np.split(windows, groups, 1), np.split(w.astype(np.float64), groups), strict=True)
    conv = np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], axis=1)
    h = (conv * 2.0 ** options["log2-scale"]).astype(np.float16).astype(np.float64)
    expected = 0.5 * h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))

    y = examples.infer(name, {"x": x})["y"]
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("name", CONVS)
def test_conv_gelu(examples, name):
    check_conv_gelu(examples, name, *CONVS[name])


def test_conv_gelu_follows_its_variables(examples):
    w, options = CONVS["strided"]
    examples.write("strided", "log2_scale", {"x": np.array(-1, np.int32)}).ok()
    check_conv_gelu(examples, "strided", w, options | {"log2-scale": -1})
    other = fp8(np.random.default_rng(3).normal(size=w.shape))
    examples.write("strided", "W", {"x": other.view(np.uint8)}, log2_scale=2).ok()
    check_conv_gelu(examples, "strided", other.astype(np.float64) / 4, options | {"log2-scale": -1})
    for variable in ("W", "log2_scale"):
        examples.call("DELETE", f"/v2/models/strided/variables/{variable}").ok()
    check_conv_gelu(examples, "strided", w, options)


def test_int4_linear_takes_what_the_quantize_route_returns(examples):
    w, x = np.split(np.random.default_rng(4).standard_normal((53, 256), np.float32), [50])
    groups = examples.call("POST", "/v2/quantize", *binary_request({"x": w}, parameters={"format": "int4"}))
    body = {"inputs": groups.ok()["outputs"], "parameters": groups.json["parameters"]}
    examples.call("PUT", "/v2/models/exact/variables/W", body).ok()
    y = examples.infer("exact", {"x": x})["y"]
    examples.call("DELETE", "/v2/models/exact/variables/W").ok()

    codes = (groups["packed"][..., None] >> np.array([12, 8, 4, 0]) & 15).reshape(50, 4, 64)
    expected = x @ (codes * groups["scale"].astype(np.float64) + groups["bias"]).reshape(50, 256).T
    assert np.linalg.norm(y - expected) <= 1e-3 * np.linalg.norm(expected)
    assert np.linalg.norm(y - x @ w.T) <= 0.15 * np.linalg.norm(y)


@pytest.mark.parametrize(("name", "tolerance"), [("exact", 1e-3), ("fast", 1e-2)])
def test_int4_linear(examples, name, tolerance):
    (spec,) = examples.get(f"/v2/models/{name}").json["inputs"]
    x = np.random.default_rng(2).standard_normal((3, 256)).astype(spec["datatype"].replace("FP", "float"))
    expected = x.astype(np.float64) @ (CODES * SCALE.astype(np.float64) + BIAS).reshape(50, 256).T
    y = examples.infer(name, {"x": x})["y"]
    assert np.linalg.norm(y - expected) <= tolerance * np.linalg.norm(expected)
