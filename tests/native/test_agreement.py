"""What the instruction sets share."""

import numpy as np
import pytest

from kernels.oracle import INT8, convolve, decoded, describe, error, normal, tolerance, window
from kernels.session import run_node
from kernels.test_integers import worst_cases
from lowbit.kernels.library import active_isa, supported_isas

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_int8_agrees_with_the_installed_library(host, rng):
    """To the bit, except that the portable path has no fused multiply-add."""
    x = np.concatenate([normal(rng, 42, 320), worst_cases(rng, 320)])
    image, geometry = x.reshape(1, len(x), 5, 64), window((2, 2), pads=(1, 0, 0, 1))
    dense, taps = INT8.quantize(normal(rng, 70, 320)), INT8.quantize(normal(rng, 70, 256))
    for op_type, rows, matrix, attributes, expected in [
        ("MatMul", x, dense, {}, x @ decoded(dense).T),
        ("Conv", image, taps, geometry, convolve(image, taps, **geometry)),
    ]:
        ours, theirs = (
            run(op_type, rows, matrix.pack(), **attributes, **describe(matrix))
            for run in (host.run, run_node)
        )
        assert error(ours, expected) == pytest.approx(error(theirs, expected), rel=0.01)
        if "portable" not in (host.isa, active_isa()):
            np.testing.assert_array_equal(ours, theirs)


def test_an_arm_cpu_without_dot_products_takes_the_portable_path(start_host, rng):
    if "neon" in supported_isas():
        pytest.skip("this CPU has them")
    host, matrix, x = (
        start_host("neon", "cortex-a53"),
        INT8.quantize(normal(rng, 40, 200)),
        normal(rng, 9, 200),
    )
    y = host.run("MatMul", x, matrix.pack(), **describe(matrix))
    host.close()
    assert host.isa == "portable"
    assert error(y, x @ decoded(matrix).T) < tolerance(INT8)
