import pytest

from deploy.isolation import only_loopback


@pytest.fixture(scope="module")
def private_network():
    """Every port is free here, so the tests use fixed ones."""
    with only_loopback():
        yield
