import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def libraries():
    """The Python of an environment that has lowbit's torch extra and the libraries to compare with."""
    if not os.environ.get("LOWBIT_TEST_LIBRARIES"):
        pytest.skip("LOWBIT_TEST_LIBRARIES is not set")
    return Path(os.environ["LOWBIT_TEST_LIBRARIES"], "bin/python").absolute()
