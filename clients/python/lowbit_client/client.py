"""The two clients. They differ only in how they wait."""

from collections.abc import Sequence
from typing import Any, Self

import httpx2

from lowbit_client.jobs import AsyncJob, Job
from lowbit_client.operation import Awaiting, Blocking
from lowbit_client.routes.calling import Calling
from lowbit_client.routes.describing import Describing
from lowbit_client.routes.repository import Repository
from lowbit_client.routes.tasks import Tasks
from lowbit_client.routes.weights import Weights
from lowbit_client.session import Session

# Each job that is waited on holds a connection, so a cap would let waiting starve other calls.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=64)


class _Methods(Describing, Calling, Tasks, Repository, Weights):
    _http_type: type[httpx2.Client | httpx2.AsyncClient]

    def __init__(
        self,
        url: str | Sequence[str],
        api_key: str | None = None,
        *,
        timeout: float = 90.0,
        retry_seconds: float = 30.0,
        binary: bool = True,
        **http_options: Any,
    ) -> None:
        """``url`` is a server's, or a list of replicas' to fall back through. ``api_key`` is either key.

        ``timeout`` is how many seconds of silence end an attempt, and ``retry_seconds`` how long a call goes
        on trying after its first failure. ``binary=False`` sends tensors as JSON. Other keywords, such as
        ``verify`` and ``headers``, go to the httpx2 client.
        """
        self._session = Session(url, api_key, timeout, retry_seconds)
        self._binary = binary
        self._inputs_by_path = {}
        self._http = self._http_type(**{"limits": _LIMITS, **http_options})


class Client(_Methods, Blocking):
    """A lowbit server, with NumPy arrays in and out. Threads can share one."""

    _http_type = httpx2.Client
    _handle_type = Job

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Methods, Awaiting):
    """``Client`` for asyncio: the same methods, awaited."""

    _http_type = httpx2.AsyncClient
    _handle_type = AsyncJob

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
