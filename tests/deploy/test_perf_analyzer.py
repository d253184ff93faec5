"""Triton's load generator completes over both protocols."""

import re

import pytest

from deploy.programs import run
from support import bundles
from support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_network")]

BREAKDOWN = re.compile(
    r"Avg request latency: (\d+) usec \(overhead (\d+) usec \+ queue (\d+) usec \+ compute input (\d+) usec"
    r" \+ compute infer (\d+) usec \+ compute output (\d+) usec\)"
)


@pytest.fixture(scope="module")
def server(private_network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("perf")
    with Server(folder, bundles.scale(folder / "scale.lowbit"), "--grpc-port=0") as running:
        yield running


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_breakdown_adds_up(server, protocol):
    address = server.grpc_address if protocol == "grpc" else server.address
    options = ["--concurrency-range=4", "--measurement-interval=500", "--stability-percentage=900", "-b2"]
    report = run("perf_analyzer", "-m", "scale", "-i", protocol, "-u", address, *options, timeout=120)
    total, overhead, *stages = map(int, BREAKDOWN.search(report).groups())
    assert min(stages) > 0
    assert overhead <= len(stages)  # each is rounded down to a microsecond
    assert sum(stages) == pytest.approx(total, abs=len(stages))
    assert total <= int(re.search(r"Avg latency: (\d+) usec", report)[1])  # as the client saw it
