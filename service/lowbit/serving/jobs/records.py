"""What the store takes and gives. Times are seconds since 1970, by the database's clock."""

from dataclasses import dataclass
from typing import Literal

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Kind = Literal["infer", "compile"]

UNFINISHED = ("queued", "running")


@dataclass(frozen=True)
class Order:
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
    """Equal for equal requests."""


@dataclass(frozen=True)
class Job:
    number: int
    """Rises with each job, and is never used again."""
    id: str
    kind: Kind
    state: State
    model_name: str
    model_version: int | None
    size_bytes: int
    """Of its request until it finishes, then of all that is kept."""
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
    """The right to run a job. A server that has lost the lease can no longer change the job."""

    job: Job
    lease: str
    payload: bytes
    stage: str | None = None
    fraction: float | None = None


@dataclass(frozen=True)
class Outcome:
    state: State
    """``queued`` hands the job back."""
    result: bytes = b""
    model_version: int | None = None
    error_code: str | None = None
    error_message: str | None = None


@dataclass(frozen=True)
class Backlog:
    """The unfinished jobs of one target."""

    target: str
    model_name: str
    queued: int
    running: int
