import numpy as np
import pytest

from kernels.session import run_node


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def run_op():
    """tests/native runs each test that takes this again, under sanitizers."""
    return run_node
