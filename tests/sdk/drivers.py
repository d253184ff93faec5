"""Lets one test drive both clients."""

import asyncio
import contextlib
import inspect

from lowbit_client import AsyncClient, AsyncJob, Client


class Awaited:
    """An ``AsyncClient`` or ``AsyncJob``, with each call run to its end on one event loop."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if not callable(member):
            return member
        assert inspect.iscoroutinefunction(member), name

        def call(*arguments, **keywords):
            result = self._loop.run(member(*arguments, **keywords))
            return Awaited(result, self._loop) if isinstance(result, AsyncJob) else result

        return call


@contextlib.contextmanager
def connected(style, url, *arguments, **options):
    if style == "sync":
        with Client(url, *arguments, **options) as client:
            yield client
        return
    with asyncio.Runner() as loop:
        client = AsyncClient(url, *arguments, **options)
        try:
            yield Awaited(client, loop)
        finally:
            loop.run(client.aclose())
