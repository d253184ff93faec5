"""The product of two channels-last images, against NumPy."""

import itertools

import numpy as np
import pytest

from lowbit.errors import InferenceError


@pytest.mark.parametrize("shape", [(2, 3, 5, 19), (0, 3, 5, 19), (2, 3, 0, 19)])
def test_either_image_broadcasts_along_any_axes(run_op, rng, shape):
    for kept in itertools.product((False, True), repeat=4):
        whole = rng.standard_normal(shape, np.float32)
        part = rng.standard_normal(np.where(kept, shape, 1), np.float32)
        for a, b in ((whole, part), (part, whole)):
            np.testing.assert_array_equal(run_op("Mul", a, b), a * b, strict=True)


def test_tasks_cover_a_large_image_and_keep_nan_and_infinity(run_op, rng):
    x, gate = (rng.standard_normal(shape, np.float32) for shape in ((3, 37, 29, 33), (3, 1, 1, 33)))
    x[0, 0, 0, 0], gate[-1, 0, 0, -1] = np.nan, np.inf
    np.testing.assert_array_equal(run_op("Mul", x, gate, threads=3), x * gate)


@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (3, 1, 1, 19), (0, 1, 1, 19), (3, 5, 19)])
def test_shapes_that_do_not_broadcast_are_refused(run_op, shape):
    with pytest.raises(InferenceError, match=r"do not agree|4 dimensions"):
        run_op("Mul", np.ones((2, 3, 5, 19), np.float32), np.ones(shape, np.float32))
