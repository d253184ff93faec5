import pytest

from support import bundles
from support.server import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with default limits, for tests that leave it as they found it."""
    folder = tmp_path_factory.mktemp("shared")
    bundles.scale(folder / "models/scale.lowbit")
    bundles.echo(folder / "models/echo.lowbit")
    bundles.scale(folder / "models/versioned/2.lowbit", 2)
    bundles.scale(folder / "models/versioned/10.lowbit", 10)
    bundles.scale(folder / 'odd "näme" 1.lowbit', 3)
    (folder / "models/damaged.lowbit").write_bytes((folder / "models/scale.lowbit").read_bytes()[:5000])
    bundles.scale(folder / "models/unloadable.lowbit", graph=b"not a graph")
    bundles.scale(folder / "models/stats.lowbit")
    with Server(folder, "models", 'odd "näme" 1.lowbit', "--workers", 1, "--grpc-port", 0) as running:
        yield running
