"""Overload and huge bodies, at the default limits. benchmarks/overload.py times them."""

from pathlib import Path

import psutil
import pytest

from soak.overload import CALLERS, GIGABYTE_FORMS, flood_rounds, send_gigabyte, slow_server
from support import bundles
from support.bundles import lookup_feeds

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path):
    with slow_server(tmp_path) as running:
        yield running


@pytest.mark.parametrize("callers", CALLERS)
def test_five_times_capacity_gets_only_the_expected_errors_with_memory_flat(server, show, callers):
    patience_seconds, parameters, statuses = CALLERS[callers]
    rounds = flood_rounds(server, patience_seconds, parameters)
    for each in rounds:
        show(statuses=dict(each.statuses), memory_mib=f"{each.midway_mib:.1f} to {each.final_mib:.1f}")
        assert set(each.statuses) <= statuses
        assert each.final_mib - each.midway_mib < 3
    assert rounds[-1].final_mib - rounds[len(rounds) // 2].final_mib < 3


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@pytest.mark.skipif(not psutil.LINUX, reason="reads the peak of memory from /proc")
@pytest.mark.parametrize("kind", GIGABYTE_FORMS)
def test_a_gigabyte_is_refused_with_memory_capped(server, show, kind):
    before_mib, limit_mib = peak_mib(server), 0 if kind == "declared" else 64
    answer, _ = send_gigabyte(server, kind)
    growth_mib = peak_mib(server) - before_mib
    show(peak_growth_mib=round(growth_mib))
    answer.expect(413, "too_large", "--max-decompressed-bytes" if kind == "gzip" else "--max-body-bytes")
    assert growth_mib < 1.25 * limit_mib + 8
    assert server.infer("lookup", lookup_feeds(2))["y"] == bundles.TABLE[2]
