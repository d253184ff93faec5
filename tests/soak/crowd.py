"""An open-loop load: requests leave on a clock, however the server is doing. Threads could not keep up."""

import asyncio
import json
import re
import time
from dataclasses import dataclass

_LENGTH = re.compile(rb"content-length: (\d+)")


@dataclass(frozen=True)
class Outcome:
    status: int | None
    """None when the caller gave up."""
    sent_at: float
    ended_at: float


class Crowd:
    def __init__(self, server, model, body):
        host, port = server.address.rsplit(":", 1)
        text = json.dumps(body)
        head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(text)}"
        self._address = host, int(port)
        self._request = f"{head}\r\n\r\n{text}".encode()
        self._idle = []

    async def call(self, patience_seconds=None):
        sent_at = time.monotonic()
        reader, writer = self._idle.pop() if self._idle else await asyncio.open_connection(*self._address)
        try:
            async with asyncio.timeout(patience_seconds):
                writer.write(self._request)
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(_LENGTH.search(head)[1]))
        except TimeoutError:
            writer.close()
            return Outcome(None, sent_at, time.monotonic())
        except asyncio.CancelledError:
            writer.close()
            raise
        self._idle.append((reader, writer))
        status = int(head.split()[1])
        assert status != 429 or b"retry-after" in head
        return Outcome(status, sent_at, time.monotonic())

    async def in_turn(self, clients, seconds):
        """Each client waits for its answer before it asks again."""
        outcomes, end = [], time.monotonic() + seconds

        async def repeat():
            while time.monotonic() < end:
                outcomes.append(await self.call())

        await asyncio.gather(*(repeat() for _ in range(clients)))
        return outcomes

    async def at_rate(self, per_second, seconds, patience_seconds=None):
        """At the end, whoever is still waiting hangs up."""
        start, calls = time.monotonic(), []
        for number in range(int(per_second * seconds)):
            await asyncio.sleep(max(0, start + number / per_second - time.monotonic()))
            calls.append(asyncio.create_task(self.call(patience_seconds)))
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        return [call.result() for call in calls if not call.cancelled()]

    def close(self):
        for _, writer in self._idle:
            writer.close()
