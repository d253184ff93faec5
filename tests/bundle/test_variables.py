import ml_dtypes
import numpy as np
import pytest

import lowbit
from lowbit.bundle.manifest import VariableSpec
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.variables import Value, as_feed, load_value, store_value, stored_bytes, tensor_forms
from lowbit.runtime.session import Session
from support.models import build, error, linear, normal

FP8 = ["e4m3fnuz", "e5m2fnuz", "e4m3fn", "e5m2"]
LAYOUTS = [((64, 32), (1, 0)), ((19, 67), (0, 1)), ((1, 1), (0, 1)), ((20, 10, 3, 2), (0, 2, 3, 1))]


def spec(format, shape=(4, 64), axes=(0, 1), **fields):
    return VariableSpec("v", format, shape, "sharded", "member", axes, 32 * (format == "int4"), **fields)


def random_value(variable, seed=0):
    """Any bits at all, NaN among them, but for a scale or bias, which must be finite."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, (dtype, shape) in tensor_forms(variable).items():
        bits = np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
        tensors[name] = np.nan_to_num(bits) if name in ("scale", "bias") else bits
    return Value(tensors, int(rng.integers(-32, 32)) if variable.format in FP8 else None)


def described(value):
    return value.log2_scale, {name: (x.dtype, x.shape, x.tobytes()) for name, x in value.tensors.items()}


@pytest.mark.parametrize(
    "variable",
    [
        *(spec(format, *layout) for format in ("fp16", "int8", "int4", *FP8) for layout in LAYOUTS),
        *(spec(dtype, shape, None) for dtype in ("float32", "int64") for shape in ((), (0,), (3, 5))),
    ],
    ids=lambda variable: f"{variable.format}{variable.shape}",
)
def test_a_read_returns_the_bytes_that_were_written(variable):
    for seed in range(5):
        stored = store_value(variable, value := random_value(variable, seed))
        assert stored.nbytes == stored_bytes(variable)
        assert described(load_value(variable, stored.tobytes())) == described(value)


@pytest.mark.parametrize("format", FP8)
def test_floats_are_rounded_to_fp8(format):
    variable, x, dtype = spec(format), normal(4, 64), getattr(ml_dtypes, f"float8_{format}")
    for given in (-3, 0, None):
        value = load_value(variable, store_value(variable, Value({"x": x}, given)))
        assert value.log2_scale == (lowbit.select_scale(x, format).log2_scale if given is None else given)
        assert value.tensors["x"].tobytes() == (x * 2.0**value.log2_scale).astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_are_rounded_to_int4_as_the_public_function_does(dtype):
    x = normal(4, 64).astype(dtype)
    expected = Value(dict(zip(("packed", "scale", "bias"), lowbit.group_quantize(x, 32), strict=True)))
    stored = store_value(spec("int4"), Value({"x": x}))
    assert described(load_value(spec("int4"), stored)) == described(expected)


def test_floats_are_rounded_to_int8_as_the_public_function_does():
    variable, x = spec("int8", (4, 100)), normal(4, 100)
    expected = Value(dict(zip(("codes", "scale"), lowbit.to_int8(x), strict=True)))
    assert described(load_value(variable, store_value(variable, Value({"x": x})))) == described(expected)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "fp8", "int8", "int4"])
def test_the_model_computes_with_what_was_written(tmp_path, precision):
    bundle = open_bundle(build(tmp_path, linear(normal(100, 40)), precision, variable="W", exact=True).path)
    (variable,) = bundle.manifest.variables
    stored = store_value(variable, Value({"x": normal(100, 40, seed=1)}))
    value = load_value(variable, stored)
    if precision == "int4":
        codes = (value.tensors["packed"][..., None] >> [12, 8, 4, 0] & 15).reshape(40, 2, 64)
        w = (codes * value.tensors["scale"] + value.tensors["bias"]).reshape(40, 128)[:, :100].T
    elif precision == "int8":
        w = (value.tensors["codes"] * np.float64(value.tensors["scale"]).repeat(64, axis=1)[:, :100]).T
    elif precision == "fp8":
        w = np.float64(value.tensors["x"].view(ml_dtypes.float8_e4m3fnuz)) * 2.0**-value.log2_scale
    else:
        w = value.tensors["x"]
    x = normal(3, 100)
    y = Session(bundle).run({"x": x}, variables={"W": as_feed(variable, stored)})["y"]
    assert error(y, np.float64(x) @ w) < 1e-6
    assert error(w, normal(100, 40, seed=1)) < 0.15


NAN_SCALE = {**random_value(spec("int4")).tensors, "scale": np.full((4, 2, 1), np.nan, np.float16)}


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        (spec("fp16"), Value({"x": normal(64, 4)}), r"takes x float16 \[4, 64\]"),
        (spec("fp16"), Value({"x": normal(4, 64) * 1e6}), "overflow"),
        (spec("fp16"), Value({"x": normal(4, 64)}, 1), "no log2_scale"),
        (spec("e4m3fnuz"), Value({"x": np.zeros((4, 64), np.int8)}), "got x int8"),
        (spec("e4m3fnuz"), Value({"x": normal(4, 64)}, 20), "lower log2_scale"),
        (spec("e4m3fnuz"), Value({"x": np.zeros((4, 64), np.uint8)}, 32), "log2_scale"),
        (spec("int8"), Value({"x": np.zeros((4, 64), np.int8)}), "takes codes int8"),
        (spec("int8"), Value({"x": normal(4, 64) * 1e9}), "too large for int8"),
        (spec("int4"), Value({}), "got nothing"),
        (spec("int4"), Value({"x": normal(4, 64) * np.nan}), "NaN"),
        (spec("int4"), Value(NAN_SCALE), "must be finite"),
        (spec("int32", (), None), Value({"x": np.array(1.5)}), "takes x int32"),
        (spec("int32", (), None, bounds=(-32, 31)), Value({"x": np.array(32, np.int32)}), "from -32 to 31"),
    ],
)
def test_a_wrong_value_is_refused(variable, value, message):
    with pytest.raises(lowbit.LowbitError, match=message):
        store_value(variable, value)
