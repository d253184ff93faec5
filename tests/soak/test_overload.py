"""More work than the server can do, and bodies far past its limits, which are all at their defaults.

The figures are ratios within one run, but they need a machine that is otherwise idle.
"""

import asyncio
import contextlib
import gzip
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
import pytest
import uvloop

from soak.crowd import Crowd
from support import bundles
from support.bundles import lookup_feeds
from support.server import Answer, Server, envelope

pytestmark = pytest.mark.slow

MIB = 1 << 20
TURNS = 5000
SECONDS = 8
ROUNDS = 8


@pytest.fixture
def server(tmp_path):
    """Batching is off, or the model's capacity would grow with the load."""
    model = bundles.slow_lookup(tmp_path / "lookup.lowbit", batchable=False)
    with Server(tmp_path, model, "--workers", 1) as running:
        yield running


def resident_mib(server):
    return sum(p.memory_info().rss for p in (psutil.Process(server.process.pid), *server.workers())) / MIB


def successes_a_second(outcomes, start, end):
    return sum(each.status == 200 and start <= each.ended_at < end for each in outcomes) / (end - start)


def median_ms(outcomes):
    return 1e3 * median(each.ended_at - each.sent_at for each in outcomes)


@pytest.mark.parametrize(
    ("patience_seconds", "parameters", "statuses"),
    [(None, {}, {200, 429}), (0.5, {}, {200, 429, None}), (None, {"timeout": 500_000}, {200, 429, 504})],
    ids=["callers wait", "callers hang up", "callers set a deadline"],
)
def test_five_times_capacity(server, show, patience_seconds, parameters, statuses):
    """A shared host's speed swings from second to second, so peak and flood take turns and are summed."""

    async def one_round(crowd):
        normal_ms = median_ms(await crowd.in_turn(1, 0.5))
        start = time.monotonic()
        peak = successes_a_second(await crowd.in_turn(16, 2), start, start + 2)

        start = time.monotonic()
        flood = asyncio.create_task(crowd.at_rate(5 * peak, SECONDS, patience_seconds))
        await asyncio.sleep(SECONDS / 2)
        midway_mib = resident_mib(server)
        outcomes = await flood
        ended, memory_mib = time.monotonic(), resident_mib(server)
        flooded = successes_a_second(outcomes, start + SECONDS / 4, ended)  # once the queue has filled

        await crowd.in_turn(1, 0.5)
        recovered = await crowd.in_turn(1, 0.4)
        show(
            peak_a_second=round(peak),
            flooded_a_second=round(flooded),
            offered=f"{5 * SECONDS / (ended - start):.1f}x",
            statuses=dict(Counter(each.status for each in outcomes)),
            memory_mib=f"{midway_mib:.1f} to {memory_mib:.1f}",
            latency_ms=f"{normal_ms:.1f} before and {median_ms(recovered):.1f} after",
        )
        assert ended - start < 1.1 * SECONDS, "the load fell behind its clock"
        assert {each.status for each in outcomes} <= statuses
        assert memory_mib - midway_mib < 3
        assert recovered[0].ended_at - ended < 1
        return peak, flooded, memory_mib, median_ms(recovered) / normal_ms

    async def main():
        body = envelope(lookup_feeds(1, TURNS), parameters=parameters)
        with contextlib.closing(Crowd(server, "lookup", body)) as crowd:
            return [await one_round(crowd) for _ in range(ROUNDS)]

    peaks, floods, memory_mib, slowdowns = zip(*uvloop.run(main()), strict=True)
    kept = sum(floods) / sum(peaks)
    show(kept=f"{kept:.0%}")
    assert kept > 0.8
    assert memory_mib[-1] - memory_mib[ROUNDS // 2] < 3
    assert max(slowdowns) < 2


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def gigabyte(frame=b"%b"):
    return [frame % bytes(MIB)] * 1024


@pytest.mark.skipif(not psutil.LINUX, reason="reads the peak of memory from /proc")
@pytest.mark.parametrize("kind", ["declared", "chunked", "gzip"])
def test_a_gigabyte_is_refused_within_a_second_with_memory_capped(server, show, kind):
    if kind == "declared":
        pieces, headers, limit_mib = gigabyte(), {"Content-Length": 1024 * MIB}, 0
    elif kind == "chunked":
        pieces, headers, limit_mib = gigabyte(b"100000\r\n%b\r\n"), {"Transfer-Encoding": "chunked"}, 64
    else:
        pieces, limit_mib = [gzip.compress(bytes(64 * MIB)) * 16], 64
        headers = {"Content-Length": len(pieces[0]), "Content-Encoding": "gzip"}

    def send(peer):
        with contextlib.suppress(OSError):
            for piece in pieces:
                peer.sendall(piece)

    before_mib, start = peak_mib(server), time.monotonic()
    connection = server.begin("POST", "/v2/models/lookup/infer", None, headers)
    with contextlib.closing(connection), connection.sock.dup() as peer, ThreadPoolExecutor(1) as sender:
        sender.submit(send, peer)
        answer, seconds = Answer.read(connection), time.monotonic() - start
    growth_mib = peak_mib(server) - before_mib
    show(refused_in_ms=round(seconds * 1e3), peak_growth_mib=round(growth_mib))
    answer.expect(413, "too_large", "--max-decompressed-bytes" if kind == "gzip" else "--max-body-bytes")
    assert seconds < 1
    assert growth_mib < 1.25 * limit_mib + 8
    assert server.infer("lookup", lookup_feeds(2))["y"] == bundles.TABLE[2]
