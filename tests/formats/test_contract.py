"""What every registered format must do. A new format is tested here by being in the registry."""

import ast
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowbit
from lowbit.bundle.manifest import VariableSpec
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.variables import Value, load_value, store_value, stored_bytes, tensor_forms
from lowbit.compiler.export import export_bundle
from lowbit.formats.registry import FORMATS, PRECISIONS, find_format, formats_for, widening
from support.models import build, error, linear, normal, stock

every_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
every_shape = pytest.mark.parametrize("shape", [(1, 1), (16, 64), (37, 101)], ids=str)


def options_for(format):
    return {"precision": format.precision} | (
        {} if format.name == format.precision else {"fp8_format": format.name}
    )


def test_formats_have_unique_names_and_widen_in_order():
    assert len({format.name for format in FORMATS}) == len(FORMATS)
    assert [format.bits for format in FORMATS] == sorted(format.bits for format in FORMATS)
    assert widening("int4") == ("int4", "int8", "fp16")
    assert widening("fp8") == ("fp8", "fp16")
    with pytest.raises(ValueError, match="no weight format 'int3'"):
        find_format("int3")


@every_format
def test_it_is_found_by_name_and_by_precision(format):
    assert find_format(format.name, format.group_size).name == format.name
    assert [each.name for each in formats_for(format.precision, 64, format.name)] == [format.name]
    assert formats_for(format.precision, 64)


@every_format
@every_shape
def test_rounding_is_close_and_stable(format, shape):
    w = normal(*shape)
    matrix = format.quantize(w)
    values = matrix.values()
    assert (values.dtype, matrix.codes.shape) == (np.float32, (shape[0], format.padded_depth(shape[1])))
    assert error(values, w) < format.max_rounding_error / 2
    np.testing.assert_array_equal(format.encode(values, matrix.grid).values(), values)


@every_format
def test_zeros_stay_zero_outliers_saturate_and_nan_is_refused(format):
    w = normal(4, 64)
    w[0] = 0
    grid = format.grid(w)
    assert not format.encode(w, grid).values()[0].any()
    assert np.isfinite(format.encode(np.full_like(w, 1e20), grid).values()).all()
    outliers = np.zeros_like(w)
    outliers[:, 5] = 1e20  # One in a group, since int8 also limits a group's norm.
    assert (format.encode(outliers, grid).values()[1:, 5] >= 0.9 * w[1:].max(axis=1)).all()
    for bad in (np.nan, np.inf):
        w[2, 3] = bad
        with pytest.raises(lowbit.LowbitError, match="NaN or infinity"):
            format.grid(w)


@every_format
def test_the_rounder_agrees_with_encode(format):
    grid, w = format.grid(normal(20, 101)), normal(20, 101, seed=1) / 4
    w[:, ::64] *= 40  # Beyond the grid, in few enough places to stay within int8's limit on norms.
    nearest = format.rounder(grid)
    rounded = np.stack([nearest(depth, w[:, depth]) for depth in range(101)], axis=1)
    assert np.mean(rounded == format.encode(w, grid).values()) > 0.999  # A near tie may go either way.


@every_format
def test_a_refined_grid_is_no_worse(format):
    w, costs = normal(20, 101), np.linspace(0.01, 1, 101, dtype=np.float32)
    grids = format.grid(w), format.refine_grid(w, format.grid(w), costs)
    before, after = (np.sum(np.square(format.encode(w, grid).values() - w) * costs) for grid in grids)
    assert after <= before


@every_format
@every_shape
def test_packing_loses_nothing_and_goes_by_panels(format, shape):
    w = normal(*shape)
    data = format.quantize(w).pack()
    assert (data.dtype, data.shape) == (np.uint8, (format.packed_bytes(*shape),))
    assert format.panel_bytes(shape[1]) % 64 == 0
    np.testing.assert_array_equal(format.unpack(data, *shape).values(), format.quantize(w).values())
    panels = [format.quantize(w[start : start + 16]).pack() for start in range(0, len(w), 16)]
    np.testing.assert_array_equal(np.concatenate(panels), data)


@every_format
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_variable_takes_floats_and_then_what_it_gave(format, dtype):
    spec = VariableSpec("v", format.name, (5, 7, 3), "sharded", "member", (1, 2, 0), format.group_size)
    x = normal(5, 7, 3).astype(dtype)
    stored = store_value(spec, Value({"x": x}))
    assert stored.size == stored_bytes(spec)
    expected = x.transpose(1, 2, 0).reshape(7, 15)
    assert error(format.unpack(stored, 7, 15).values(), expected) < format.max_rounding_error / 2
    value = load_value(spec, stored)
    assert {name: (each.dtype, each.shape) for name, each in value.tensors.items()} == tensor_forms(spec)
    assert (value.log2_scale is not None) == format.has_log2_scale
    np.testing.assert_array_equal(store_value(spec, value), stored)


@every_format
def test_the_kernels_and_the_export_compute_with_the_decoded_weights(tmp_path, format):
    w, eye = normal(101, 37) * np.float32(1e-4), np.eye(101, dtype=np.float32)
    compiled = build(tmp_path, linear(w), exact=True, calibration="none", **options_for(format))
    assert compiled.formats == [format.name]
    expected = format.quantize(w.T).values().T
    assert error(compiled.run(x=eye)["y"], expected) < 1e-6
    export_bundle(open_bundle(compiled.path), exported := tmp_path / "exported.onnx")
    onnx.checker.check_model(exported)
    np.testing.assert_array_equal(stock(exported, {"x": eye})["y"], expected)


@every_format
def test_calibration_helps_if_it_uses_gptq(tmp_path, format):
    seen, fresh = (normal(200, 8, seed=seed) @ normal(8, 64) for seed in (0, 1))
    plain, calibrated = (
        error(
            build(tmp_path, linear(), calibration=data, exact=True, **options_for(format)).run(x=fresh)["y"],
            fresh @ normal(64, 32),
        )
        for data in (None, {"x": seen})
    )
    assert calibrated < plain / 2 if format.uses_gptq else calibrated == plain


def test_nothing_outside_formats_compares_a_formats_name():
    names = {*PRECISIONS, *(format.name for format in FORMATS)}
    names |= {type(format).__name__ for format in FORMATS}  # as in Int4.name
    root, found = Path(lowbit.__file__).parent, []
    for path in set(root.rglob("*.py")) - set(root.glob("formats/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and names & {
                each.value if isinstance(each, ast.Constant) else getattr(each, "id", None)
                for each in ast.walk(node)
            }:
                found.append(f"{path}:{node.lineno}")
    assert not found
