"""Pack, Unpack and attention over packed sequences, against NumPy."""

import numpy as np
import pytest

from kernels.test_float_operators import attention
from lowbit.errors import InferenceError

LENGTHS = np.array([5, 1, 19, 16])
IS_REAL = np.arange(19) < LENGTHS[:, None]
NONE = np.zeros(0, np.int64)


@pytest.mark.parametrize("shape", [(4, 19), (4, 19, 3, 7), (1, 19, 7), (4, 1, 7), (4, 19, 0)])
def test_unpacking_what_was_packed_zeroes_the_padding(run_op, rng, shape):
    x = rng.standard_normal(shape, np.float32)
    whole = np.broadcast_to(x, (4, 19, *shape[2:])).copy()
    packed = run_op("Pack", x, LENGTHS)
    np.testing.assert_array_equal(packed, whole[IS_REAL][None])
    whole[~IS_REAL] = 0
    np.testing.assert_array_equal(run_op("Unpack", packed, LENGTHS), whole)


@pytest.mark.parametrize("op_type", ["Pack", "Unpack"])
def test_without_lengths_nothing_changes(run_op, rng, op_type):
    x = rng.standard_normal((3, 4, 5), np.float32)
    np.testing.assert_array_equal(run_op(op_type, x, NONE), x)


@pytest.mark.parametrize("op_type", ["Pack", "Unpack"])
@pytest.mark.parametrize("lengths", [[4, 4], [5, 2, 1], [4, 0, 4], [4, -1, 4], [2**62, 2**62, 4]])
def test_lengths_that_do_not_fit_are_refused(run_op, op_type, lengths):
    with pytest.raises(InferenceError, match=r"does not hold|out of range"):
        run_op(op_type, np.zeros((3, 4, 5), np.float32), np.array(lengths))


@pytest.mark.parametrize("mask_shape", [None, (4, 1, 1, 19), (1, 3, 19, 19), (4, 1, 19, 19)])
def test_each_packed_sequence_attends_only_to_itself(run_op, rng, mask_shape):
    padded = rng.standard_normal((3, 4, 19, 3, 20), np.float32)
    mask = mask_shape and rng.standard_normal(mask_shape, np.float32)
    y = run_op("Attention", *padded[:, IS_REAL][:, None], mask, LENGTHS, scale=0.3, threads=2)
    for index, part in enumerate(np.split(y, LENGTHS.cumsum()[:-1], axis=1)):
        length = LENGTHS[index]
        own = [each[index : index + 1, :length] for each in padded]
        own_mask = mask_shape and mask[index % len(mask)][None, :, :length, :length].copy()
        np.testing.assert_allclose(part, attention(*own, own_mask, 0.3), atol=3e-6)
        np.testing.assert_array_equal(part, run_op("Attention", *own, own_mask, scale=0.3))


@pytest.mark.parametrize(("tokens", "mask_shape"), [(40, (19,)), (41, (41,)), (41, (3, 1, 1, 19))])
def test_packed_attention_refuses_other_shapes(run_op, tokens, mask_shape):
    with pytest.raises(InferenceError, match="do not agree"):
        run_op(
            "Attention",
            *np.zeros((3, 1, tokens, 2, 8), np.float32),
            np.zeros(mask_shape, np.float32),
            LENGTHS,
        )
