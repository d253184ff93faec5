import pytest


@pytest.fixture
def show(capsys):
    """Prints a test's figures, whether it passes or not."""

    def write(**figures):
        with capsys.disabled():
            print("\n   ", ", ".join(f"{name}={value}" for name, value in figures.items()), flush=True)

    return write
