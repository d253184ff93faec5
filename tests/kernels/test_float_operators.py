"""Attention, LayerNorm and RoundFp8 against NumPy and ml_dtypes, and the choice of instruction set."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from lowbit.errors import InferenceError
from lowbit.kernels.library import supported_isas


def attention(query, key, value, mask, scale):
    query, key, value = (each.astype(float).transpose(0, 2, 1, 3) for each in (query, key, value))
    scores = query @ key.transpose(0, 1, 3, 2) * scale + (0 if mask is None else mask)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ value).transpose(0, 2, 1, 3)


@pytest.mark.parametrize("mask_shape", [None, (), (37,), (2, 1, 1, 37), (1, 3, 29, 37), (29, 1)])
@pytest.mark.parametrize("key_heads", [3, 1])
def test_attention_with_broadcasting(run_op, rng, mask_shape, key_heads):
    shapes = [(2, 29, 3, 20), (2, 37, key_heads, 20), (2, 37, key_heads, 35)]
    tensors = [rng.standard_normal(shape, np.float32) for shape in shapes]
    mask = None if mask_shape is None else np.asarray(rng.standard_normal(mask_shape), np.float32)
    y = run_op("Attention", *tensors, mask, scale=0.3, threads=2)
    np.testing.assert_allclose(y, attention(*tensors, mask, 0.3), atol=3e-6)


@pytest.mark.parametrize("nan_to_zero", [0, 1])
def test_masked_keys_have_no_weight_at_all(run_op, rng, nan_to_zero):
    query, key, value = rng.standard_normal((3, 1, 4, 1, 8), np.float32)
    value[0, 3] = 1e38
    mask = np.zeros((4, 4), np.float32)
    mask[:, 3], mask[1, 3], mask[2] = np.finfo(np.float32).min, -np.inf, -np.inf
    expected = attention(query, key, value, mask, 1)
    y = run_op("Attention", query, key, value, mask, nan_to_zero=nan_to_zero)
    np.testing.assert_allclose(y, np.nan_to_num(expected) if nan_to_zero else expected, atol=3e-6)


def test_attention_refuses_a_mask_of_another_length(run_op, rng):
    with pytest.raises(InferenceError, match="do not agree"):
        run_op("Attention", *rng.standard_normal((3, 1, 4, 1, 8), np.float32), np.zeros(5, np.float32))


@pytest.mark.parametrize("width", [1, 15, 48, 100])
@pytest.mark.parametrize("residual_rows", [None, (2, 5), (5,), (3, 2, 1)])
def test_layer_norm(run_op, rng, width, residual_rows):
    x = rng.standard_normal((2, 5, width), np.float32) + np.float32(100)
    x[0, 0] = 4
    scale, bias = rng.standard_normal((2, width), np.float32)
    residual = residual_rows and rng.standard_normal((*residual_rows, width), np.float32)
    total = (x if residual is None else x + residual).astype(float)
    expected = (total - total.mean(-1, keepdims=True)) / np.sqrt(
        total.var(-1, keepdims=True) + 1e-12
    ) * scale + bias
    np.testing.assert_allclose(
        run_op("LayerNorm", x, scale, bias, residual, epsilon=1e-12), expected, atol=1e-4
    )


@pytest.mark.parametrize("name", ["e4m3fnuz", "e4m3fn", "e5m2fnuz", "e5m2"])
@pytest.mark.parametrize("log2_scale", [-32, -3, 0, 5, 31])
def test_round_fp8_on_every_half(run_op, name, log2_scale):
    dtype = getattr(ml_dtypes, f"float8_{name}")
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        scaled = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
        expected = (
            np.where(np.isfinite(scaled), scaled.clip(-largest, largest), scaled).astype(dtype).astype(float)
        )
        x = scaled / np.float32(2.0**log2_scale)
    np.testing.assert_array_equal(
        run_op("RoundFp8", x, format=name, log2_scale=log2_scale), expected / 2.0**log2_scale
    )


@pytest.mark.parametrize("wanted", ["", "portable", "mmx"])
def test_the_override_chooses_a_path_or_names_those_there_are(wanted):
    code = "from lowbit.kernels.library import active_isa; print(active_isa())"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"LOWBIT_ISA": wanted}, capture_output=True, text=True
    )
    if wanted == "mmx":
        assert f"LOWBIT_ISA is 'mmx', but this CPU runs {supported_isas()}" in done.stderr
    else:
        assert done.stdout.strip() == (wanted or supported_isas()[0])
