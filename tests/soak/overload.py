"""Floods and gigabyte bodies. The soak tests check their answers, and benchmarks/overload.py their timing."""

import asyncio
import contextlib
import gzip
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import psutil
import uvloop

from soak.crowd import Crowd
from support import bundles
from support.server import Answer, Server, envelope

MIB = 1 << 20
TURNS = 5000
SECONDS = 8
ROUNDS = 8
GIGABYTE_FORMS = ("declared", "chunked", "gzip")
CALLERS = {
    "wait": (None, {}, {200, 429}),
    "hang up": (0.5, {}, {200, 429, None}),
    "set a deadline": (None, {"timeout": 500_000}, {200, 429, 504}),
}
"""How long they wait, their request's parameters, and the statuses that they may get."""


@dataclass(frozen=True)
class Round:
    statuses: Counter
    midway_mib: float
    final_mib: float
    peak_a_second: float
    flooded_a_second: float
    flood_seconds: float
    recovery_seconds: float
    slowdown: float
    """Latency after the flood, over that before it."""


def slow_server(folder):
    """Batching is off, or the model's capacity would grow with the load."""
    return Server(folder, bundles.slow_lookup(folder / "lookup.lowbit", batchable=False), "--workers", 1)


def flood_rounds(server, patience_seconds, parameters):
    """A shared host's speed swings from second to second, so the peak and five times that take turns."""

    async def main():
        body = envelope(bundles.lookup_feeds(1, TURNS), parameters=parameters)
        with contextlib.closing(Crowd(server, "lookup", body)) as crowd:
            return [await _round(server, crowd, patience_seconds) for _ in range(ROUNDS)]

    return uvloop.run(main())


async def _round(server, crowd, patience_seconds):
    before = await crowd.in_turn(1, 0.5)
    start = time.monotonic()
    peak = _successes_a_second(await crowd.in_turn(16, 2), start, start + 2)

    start = time.monotonic()
    flood = asyncio.create_task(crowd.at_rate(5 * peak, SECONDS, patience_seconds))
    await asyncio.sleep(SECONDS / 2)
    midway_mib = _resident_mib(server)
    outcomes = await flood
    ended, final_mib = time.monotonic(), _resident_mib(server)

    await crowd.in_turn(1, 0.5)
    after = await crowd.in_turn(1, 0.4)
    return Round(
        Counter(each.status for each in outcomes),
        midway_mib,
        final_mib,
        peak,
        _successes_a_second(outcomes, start + SECONDS / 4, ended),  # once the queue has filled
        ended - start,
        after[0].ended_at - ended,
        _median_seconds(after) / _median_seconds(before),
    )


def _resident_mib(server):
    return sum(p.memory_info().rss for p in (psutil.Process(server.process.pid), *server.workers())) / MIB


def _successes_a_second(outcomes, start, end):
    return sum(each.status == 200 and start <= each.ended_at < end for each in outcomes) / (end - start)


def _median_seconds(outcomes):
    return median(each.ended_at - each.sent_at for each in outcomes)


def send_gigabyte(server, form):
    """Returns the answer, and the seconds that it took."""
    if form == "declared":
        pieces, headers = [bytes(MIB)] * 1024, {"Content-Length": 1024 * MIB}
    elif form == "chunked":
        pieces, headers = [b"100000\r\n%b\r\n" % bytes(MIB)] * 1024, {"Transfer-Encoding": "chunked"}
    else:
        pieces = [gzip.compress(bytes(64 * MIB)) * 16]
        headers = {"Content-Length": len(pieces[0]), "Content-Encoding": "gzip"}

    def send(peer):
        with contextlib.suppress(OSError):
            for piece in pieces:
                peer.sendall(piece)

    start = time.monotonic()
    connection = server.begin("POST", "/v2/models/lookup/infer", None, headers)
    with contextlib.closing(connection), connection.sock.dup() as peer, ThreadPoolExecutor(1) as sender:
        sender.submit(send, peer)
        return Answer.read(connection), time.monotonic() - start
