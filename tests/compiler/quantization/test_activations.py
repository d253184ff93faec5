import ml_dtypes
import numpy as np
import pytest

import lowbit
from compiler.correlated import error_on
from support.models import build, error, linear, normal, two_layers


def roundings(compiled):
    nodes = [node for node in compiled.graph.node if node.op_type == "RoundFp8"]
    fields = [{attribute.name: attribute for attribute in node.attribute} for node in nodes]
    return [(each["format"].s.decode(), each["log2_scale"].i) for each in fields]


@pytest.mark.parametrize("size", [1e-5, 1e4])
def test_scales_bring_activations_into_range(tmp_path, size):
    fresh = normal(100, 64) * size
    unscaled = build(tmp_path, linear(), "fp8", activations="fp8")
    scaled = build(tmp_path, linear(), "fp8", activations="fp8", calibration={"x": normal(64, 64) * size})
    assert roundings(unscaled) == [("e4m3fnuz", 0)]
    assert error_on(scaled, x=fresh) < 0.05 < 0.5 < error_on(unscaled, x=fresh)


@pytest.mark.parametrize("name", ["e4m3fnuz", "e5m2fnuz", "e4m3fn"])
def test_the_bundle_rounds_as_ml_dtypes_does(tmp_path, name):
    seen, x = {"x": normal(64, 64) * 1e3}, normal(50, 64) * 1e3
    compiled = build(tmp_path, linear(), "fp32", activations="fp8", fp8_format=name, calibration=seen)
    ((chosen, log2_scale),) = roundings(compiled)
    rounded = np.ldexp(
        np.ldexp(x, log2_scale).astype(getattr(ml_dtypes, f"float8_{name}")).astype(float), -log2_scale
    )
    assert chosen == name
    assert error(compiled.run(x=x)["y"], rounded @ normal(64, 32)) < 1e-6


def test_there_is_room_above_the_largest_value_seen(tmp_path):
    seen = normal(64, 64).clip(-2, 2)
    compiled = build(tmp_path, linear(), "fp32", activations="fp8", calibration={"x": seen})
    assert error_on(compiled, x=np.sign(seen) * np.float32(2.75)) < 1e-6


def test_each_tensor_has_its_own_scale_and_keep_spares_one(tmp_path):
    options = {"activations": "fp8", "calibration": {"x": normal(64, 64)}}
    (_, first), (_, second) = roundings(build(tmp_path, two_layers(), "fp8", **options))
    assert second < first  # The hidden values are eight times larger.
    assert roundings(build(tmp_path, two_layers(), "fp8", keep="first", **options)) == [("e4m3fnuz", second)]


def test_an_activation_beyond_every_scale_is_named(tmp_path):
    with pytest.raises(lowbit.LowbitError, match=r"activation 'x' reaches .* --keep"):
        build(tmp_path, linear(), "fp8", activations="fp8", calibration={"x": normal(8, 64) * 1e20})
