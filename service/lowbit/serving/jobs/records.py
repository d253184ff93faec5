"""The records of the job system. Times are seconds since 1970, by the database's clock."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Kind = Literal["infer", "compile", "embed", "rerank", "classify"]

UNFINISHED = ("queued", "running")


@dataclass(frozen=True)
class NewJob:
    """A job that is not stored yet."""

    id: str
    kind: Kind
    model_name: str
    model_version: int | None
    target: str
    """What a server must have to run it: a model's name and digest, or an upload."""
    size_bytes: int
    idempotency_key: str | None
    fingerprint: str
    """A hash of the request, to tell a repeat from another use of its idempotency key."""


@dataclass(frozen=True)
class Job:
    number: int
    """A serial number, which orders the jobs."""
    id: str
    kind: Kind
    state: State
    model_name: str
    model_version: int | None
    size_bytes: int
    """The size of its request until it finishes, and then of its stored result."""
    created_at: float
    started_at: float | None
    finished_at: float | None
    expires_at: float | None
    stage: str | None
    fraction: float | None
    error_code: str | None
    error_message: str | None


@dataclass(eq=False)
class Claim:
    """A job that this server has leased to run. Once the lease is lost, it cannot change the job."""

    job: Job
    lease: str
    payload: bytes
    trace: dict[str, str] | None = None
    """The headers that name the trace of its submission."""
    stage: str | None = None
    fraction: float | None = None


@dataclass(frozen=True)
class Outcome:
    state: State
    """``queued`` puts the job back in the queue."""
    result: bytes = b""
    model_version: int | None = None
    error_code: str | None = None
    error_message: str | None = None


@dataclass(frozen=True)
class JobHandler:
    """How a server runs one target's jobs. Handlers with the same name share their limits."""

    name: str
    max_jobs: int
    max_bytes: int
    run: Callable[[Claim], Awaitable[Outcome]]
    """Raising NotReadyError puts the job back in the queue; any other error fails it."""


@dataclass(frozen=True)
class Backlog:
    """The unfinished jobs of one target."""

    target: str
    model_name: str
    model_version: int | None
    queued: int
    running: int
