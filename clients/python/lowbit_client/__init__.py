"""The Python SDK for a lowbit server. The names in ``__all__`` are public, and every other is private."""

from lowbit_client.client import AsyncClient, Client
from lowbit_client.errors import (
    AccessError,
    ConflictError,
    DeadlineError,
    InvalidInputError,
    JobCancelledError,
    LowbitError,
    NotFoundError,
    NotReadyError,
    OverloadedError,
    ServerError,
    TooLargeError,
    UnreachableError,
)
from lowbit_client.jobs import AsyncJob, Job
from lowbit_client.replies import Tensors
from lowbit_client.task_codec import Classification

__all__ = [
    "AccessError",
    "AsyncClient",
    "AsyncJob",
    "Classification",
    "Client",
    "ConflictError",
    "DeadlineError",
    "InvalidInputError",
    "Job",
    "JobCancelledError",
    "LowbitError",
    "NotFoundError",
    "NotReadyError",
    "OverloadedError",
    "ServerError",
    "Tensors",
    "TooLargeError",
    "UnreachableError",
]
