"""Compares today's replies and answers with a release's."""

import numpy as np

# Of an output's L2 norm. Instruction sets differ by float32 rounding, up to about 2e-7. Rounding a
# product's inputs to 16-bit integers would cost about 2e-5, and to 12 bits 4e-4.
TOLERANCE = 2e-6


def assert_same_answers(now, then, where="", tolerance=TOLERANCE):
    assert now.keys() == then.keys(), where
    for name, expected in then.items():
        assert (now[name].dtype, now[name].shape) == (expected.dtype, expected.shape), f"{where} {name}"
        if expected.dtype.kind == "f":
            error = np.linalg.norm(now[name] - expected) / np.linalg.norm(expected)
            assert error < tolerance, f"{where} {name}"
        else:
            np.testing.assert_array_equal(now[name], expected, f"{where} {name}")


def assert_includes(now, then, where=""):
    """Everything in ``then`` is in ``now``, exactly. Objects may have gained fields, at any depth."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), where
        for key, value in then.items():
            assert_includes(now[key], value, f"{where}/{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, value in enumerate(then):
            assert_includes(now[index], value, f"{where}/{index}")
    elif isinstance(then, np.ndarray):
        np.testing.assert_array_equal(now, then, where, strict=True)
    else:
        assert now == then, where
