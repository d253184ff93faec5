from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import lowbit
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.variables import load_value
from support.models import error, normal


def run(**feeds):
    return lowbit.Runner("e.lowbit").run(feeds)


def variable(name):
    bundle = open_bundle("e.lowbit")
    (spec,) = (each for each in bundle.manifest.variables if each.name == name)
    return spec, load_value(spec, bundle.member(spec.member))


def conv_gelu(x, w, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1, log2_scale=1):
    x = np.pad(x, [(0, 0), (0, 0), *((size, size) for size in padding)])
    span = [(size - 1) * step + 1 for size, step in zip(w.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, span, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    sums = np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], axis=1)
    h = np.float64(np.float16(sums * 2.0**log2_scale))
    return 0.5 * h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))


@pytest.mark.parametrize(
    ("flags", "x_shape", "w_shape", "options"),
    [
        ("", (2, 10, 5, 5), (20, 10, 3, 3), {}),
        ("--fp8-format e5m2fnuz --log2-scale -4", (2, 10, 5, 5), (20, 10, 3, 3), {"log2_scale": -4}),
        ("--groups 2 --out-channels 6 --batch 3", (3, 10, 5, 5), (6, 5, 3, 3), {"groups": 2}),
        (
            "--in-channels 16 --height 9 --width 7 --kernel 3x2 --stride 2,1 --padding 1,0 --dilation 1,2",
            (1, 16, 9, 7),
            (20, 16, 3, 2),
            {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)},
        ),
    ],
)
def test_conv_gelu(cli, flags, x_shape, w_shape, options):
    cli(f"example conv-gelu -o e.lowbit {flags}")
    spec, value = variable("W")
    assert (spec.shape, spec.format) == (w_shape, "e5m2fnuz" if "e5m2" in flags else "e4m3fnuz")
    dtype, x = getattr(ml_dtypes, f"float8_{spec.format}"), np.float16(normal(*x_shape))
    w = np.float64(value.tensors["x"].view(dtype)) * 2.0**-value.log2_scale
    assert 0 <= w.min() < w.max() <= 1
    expected = conv_gelu(np.float64(x.astype(dtype)), w, **options)
    np.testing.assert_allclose(run(x=x)["y"], expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["floats", "codes", "fp8"])
def test_conv_gelu_weights(cli, kind):
    w = normal(4, 3, 2, 2).astype(ml_dtypes.float8_e4m3fnuz)
    np.savez("w.npz", {"floats": np.float64(w), "codes": w.view(np.uint8), "fp8": w}[kind])
    cli("example conv-gelu -o e.lowbit --weights w.npz --placement remote")
    x = normal(2, 3, 5, 5).astype(w.dtype)
    expected = conv_gelu(np.float64(x), np.float64(w))
    np.testing.assert_allclose(run(x=np.float16(x))["y"], expected, rtol=2e-3, atol=1e-4)
    assert variable("log2_scale")[0].placement == "remote"


def test_matmul_add(cli):
    cli("example matmul-add -o e.lowbit --channels 2 --rows 3 --depth 5 --columns 7")
    x, y, a = normal(4, 2, 3, 5), normal(4, 2, 5, 7), normal(4, 2, 3, 7)
    assert error(run(X=x, Y=y, A=a)["B"], np.float64(x) @ y + a) < 1e-6


def test_the_seed_decides_the_weights(cli):
    def built(seed):
        cli(f"example int4-linear -o e.lowbit --in-features 100 --out-features 7 --seed {seed}")
        return Path("e.lowbit").read_bytes()

    assert built(1) == built(1) != built(2)
    assert variable("W")[0].shape == (7, 100)


def test_int4_linear_from_floats(cli):
    np.save("w.npy", w := normal(20, 96))
    cli("example int4-linear -o e.lowbit --weights w.npy --group-size 32 --exact")
    decoded = lowbit.group_dequantize(*lowbit.group_quantize(w, 32))
    assert error(run(x=normal(3, 96))["y"], np.float64(normal(3, 96)) @ decoded.T) < 2e-3


def test_int4_linear_keeps_compressed_weights_as_they_are(cli):
    packed = np.random.default_rng(0).integers(0, 2**16, (20, 3, 8), np.uint16) & 0x7777
    given = {"packed": packed, "scale": np.float16(normal(20, 3, 1)), "bias": np.ones((20, 3, 1), np.float16)}
    np.savez_compressed("w.npz", **given)
    cli("example int4-linear -o e.lowbit --weights w.npz --exact")
    np.testing.assert_equal(dict(variable("W")[1].tensors), given)
    codes = (packed[..., None] >> [12, 8, 4, 0] & 15).reshape(20, 3, 32)
    assert (
        error(run(x=normal(3, 96))["y"], normal(3, 96) @ (codes * given["scale"] + 1).reshape(20, 96).T)
        < 1e-6
    )


def test_int8_linear(cli):
    np.save("w.npy", w := normal(20, 100))
    cli("example int8-linear -o e.lowbit --weights w.npy")
    assert 1e-3 < error(run(x=normal(3, 100))["y"], np.float64(normal(3, 100)) @ w.T) < 0.02
    cli("example int8-linear -o e.lowbit --in-features 100 --out-features 7")
    assert (variable("W")[0].format, variable("W")[0].shape) == ("int8", (7, 100))


def test_int8_linear_keeps_any_codes_as_they_are_and_does_not_overflow_on_them(cli):
    codes = np.random.default_rng(0).choice(np.int8([-128, 127]), (20, 128))
    given = {"codes": codes, "scale": np.float16(normal(20, 2))}
    np.savez("w.npz", **given)
    cli("example int8-linear -o e.lowbit --weights w.npz")
    np.testing.assert_equal(dict(variable("W")[1].tensors), given)
    x, w = np.float32(np.sign(codes[:3])), codes * np.float64(given["scale"]).repeat(64, axis=1)
    assert error(run(x=x)["y"], x @ w.T) < 1e-6


@pytest.mark.parametrize(
    ("line", "weights", "phrase"),
    [
        ("conv-gelu --groups 3", None, "do not divide"),
        ("conv-gelu --kernel 7", None, "does not fit"),
        ("conv-gelu --stride 0", None, "--stride"),
        ("conv-gelu --log2-scale 32", None, "log2_scale"),
        ("conv-gelu --placement gpu", None, "replicated"),
        ("conv-gelu --weights absent.npz", None, "Cannot read"),
        ("conv-gelu --weights model.onnx", None, "numpy.savez"),
        ("conv-gelu --weights w.npz", {"W": normal(3, 3)}, "4 dimensions"),
        ("int4-linear --in-features 1000000 --out-features 1000000", None, "too large"),
        ("int4-linear --weights w.npz", {"a": normal(3, 3), "b": normal(3, 3)}, "as W"),
        ("int4-linear --weights w.npz", {"packed": np.zeros((2, 1, 16), np.uint16)}, "scale and bias"),
        ("int4-linear --weights w.npz", {"W": normal(4, 64) * np.nan}, "NaN"),
        ("int8-linear --weights w.npz", {"codes": np.zeros((2, 64), np.int8)}, "needs scale"),
    ],
)
def test_refusals(cli, line, weights, phrase):
    np.savez("w.npz", **weights or {})
    assert phrase in cli(f"example {line} -o e.lowbit", succeeds=False).err
    assert not Path("e.lowbit").exists()
