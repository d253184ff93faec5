"""Arrays through a real server and back: inference, the tensor routes and variables."""

import ml_dtypes
import numpy as np
import pytest

from lowbit_client import InvalidInputError, NotFoundError
from support import bundles
from support.bundles import ECHO_TYPES

W = np.random.default_rng(0).standard_normal((8, 64), np.float32)
X = np.random.default_rng(1).standard_normal((2, 64), np.float32)
VARIABLE = "layer/W 1"


def extremes(dtype):
    if dtype == "string":
        return np.array(["", "né\0", "NaN", "🙂"], object)
    if dtype == "bool":
        return np.array([True, False, False, True])
    if "int" in dtype:
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1, 0], dtype)
    limits = np.finfo(dtype)
    return np.array([limits.max, limits.smallest_subnormal, -0.0, 0.1, np.nan, np.inf, -np.inf, 1], dtype)


@pytest.mark.parametrize(
    "arrange",
    [lambda x: x.reshape(2, -1).T, lambda x: x[::2], lambda x: x[:1].reshape(()), lambda x: x[:0, None]],
    ids=["transposed", "strided", "scalar", "empty"],
)
def test_every_type_comes_back_as_it_went(each_client, arrange):
    feeds = {dtype: arrange(extremes(dtype)) for dtype in ECHO_TYPES}
    reply = each_client.infer("echo", feeds)
    for dtype, sent in feeds.items():
        np.testing.assert_array_equal(reply[f"{dtype}_out"], sent, strict=True)
        assert reply[f"{dtype}_out"].flags.writeable


def test_lists_take_the_types_of_the_inputs(each_client):
    reply = each_client.infer("echo", {dtype: extremes(dtype).tolist() for dtype in ECHO_TYPES})
    for dtype in ECHO_TYPES:
        np.testing.assert_array_equal(reply[f"{dtype}_out"], extremes(dtype), strict=True)


@pytest.mark.parametrize("binary", [True, False])
def test_binary_chooses_the_form_in_both_directions(relay, connect, binary):
    client = connect(relay.url, binary=binary)
    assert list(client.infer("scale", {"x": [[1, 2, 3]]}, outputs=["total"])) == ["total"]
    assert ("Inference-Header-Content-Length" in relay.seen[-1].headers) == binary
    assert (b'"binary_data_output":true' in relay.seen[-1].body) == binary


def test_input_types_are_remembered_until_a_version_changes_them(relay, connect, new_model, tmp_path):
    client = connect(relay.url)
    client.upload(new_model, bundles.scale(tmp_path / "first.lowbit"))
    relay.play()
    for _ in range(3):
        client.infer(new_model, {"x": [[1, 2, 3]]})
    assert [seen.method for seen in relay.seen] == ["GET", "POST", "POST", "POST"]
    client.upload(new_model, bundles.ones(tmp_path / "second.lowbit"), default=True)
    assert client.infer(new_model, {"size": [2]})["y"].tolist() == [1, 1]


def test_fp8_casts_match_ml_dtypes(each_client):
    expected = (W * 8).astype(ml_dtypes.float8_e5m2fnuz)
    small = each_client.quantize(W, "e5m2fnuz", log2_scale=3)
    np.testing.assert_array_equal(small["x"], expected.view(np.uint8), strict=True)
    np.testing.assert_array_equal(each_client.dequantize(small), expected.astype(np.float32) / 8, strict=True)
    for codes in [(expected,), (small["x"].tolist(), "e5m2fnuz")]:
        back = each_client.dequantize(*codes, dtype=np.float64)
        np.testing.assert_array_equal(back, expected.astype(np.float64), strict=True)


def test_the_chosen_scale_has_the_error_that_it_claims(each_client):
    choice = each_client.select_scale(W.tolist(), "e4m3fn")
    factor = 2.0 ** choice["log2_scale"]
    back = (W * factor).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) / factor
    assert choice["mse"] == pytest.approx(np.mean((back - W) ** 2), rel=1e-4)


def test_groups_come_back_within_half_a_step(each_client):
    groups = each_client.quantize(W, "int4", group_size=16)
    assert groups["packed"].shape == (8, 4, 4)
    step = np.ptp(W.reshape(8, 4, 16), axis=-1).repeat(16, axis=1) / 15
    for value in (groups, {name: part.tolist() for name, part in groups.items()}):
        assert (abs(each_client.dequantize(value) - W) <= step / 2 + 0.005).all()


def test_int8_comes_back_within_half_a_step_and_with_the_promised_error(each_client):
    choice = each_client.select_scale(W, "int8")
    small = each_client.quantize(W, choice["format"], log2_scale=choice["log2_scale"])
    assert (small["codes"].dtype, small["scale"].shape) == (np.int8, (8, 1))
    for value in (small, {name: part.tolist() for name, part in small.items()}):
        lost = each_client.dequantize(value) - np.float64(W)
        assert (abs(lost) <= np.float64(small["scale"]) * 0.5001).all()
        assert np.mean(lost**2) == pytest.approx(choice["mse"])


def test_int8_codes_without_their_scale_are_not_taken_for_numbers(client):
    small = client.quantize(W, "int8")
    for codes in (small["codes"], np.ones((8, 64), np.int8), {"codes": small["codes"].tolist()}):
        with pytest.raises(InvalidInputError, match="without their scale"):
            client.write_variable("int8", VARIABLE, codes)
    with pytest.raises(InvalidInputError, match="is e4m3fnuz, not 'int8'"):
        client.write_variable("fp8", VARIABLE, small)


@pytest.mark.parametrize(
    ("model", "format", "tolerance"),
    [("fp8", "e4m3fnuz", 0.05), ("int8", "int8", 0.01), ("int4", "int4", 0.12)],
)
def test_a_variable_takes_numbers_and_quantized_values(each_client, model, format, tolerance):
    client = each_client

    def error(weights):
        expected = X @ weights.astype(np.float64).T
        return np.linalg.norm(client.infer(model, {"x": X})["y"] - expected) / np.linalg.norm(expected)

    small = client.quantize(W, format, **({"log2_scale": 2} if model == "fp8" else {}))
    client.write_variable(model, VARIABLE, small)
    saved = client.read_variable(model, VARIABLE)
    np.testing.assert_equal(dict(saved), dict(small))
    assert error(client.dequantize(saved)) < 1e-3

    client.write_variable(model, VARIABLE, (-W).tolist())
    assert error(-W) < tolerance
    client.write_variable(model, VARIABLE, saved)
    assert error(W) < tolerance
    client.reset_variable(model, VARIABLE)
    assert error(np.ones_like(W)) < (tolerance if model == "int8" else 1e-3)  # int8 cannot hold 1 exactly


def test_an_fp8_array_keeps_its_bits_and_must_be_in_the_format_of_the_variable(client):
    codes = W.astype(ml_dtypes.float8_e4m3fnuz)
    client.write_variable("fp8", VARIABLE, codes, log2_scale=5)
    stored = client.read_variable("fp8", VARIABLE)
    assert (stored["x"].tobytes(), stored.parameters["log2_scale"]) == (codes.tobytes(), 5)
    with pytest.raises(InvalidInputError, match="e4m3fnuz"):
        client.write_variable("fp8", VARIABLE, W.astype(ml_dtypes.float8_e5m2))
    with pytest.raises(InvalidInputError, match="format"):
        client.write_variable("shift", "offset", codes[0, :3])
    with pytest.raises(NotFoundError, match=VARIABLE):
        client.write_variable("fp8", "W", W)
