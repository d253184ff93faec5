"""The ways in which serving a request can fail."""

from lowbit.errors import InferenceError, LowbitError


class NotFoundError(LowbitError):
    code = "not_found"


class JobNotFoundError(NotFoundError):
    def __str__(self) -> str:
        return "There is no job with this id; a finished one is deleted after --job-ttl-seconds."


class ConflictError(LowbitError):
    """The request does not fit the present state."""

    code = "conflict"


class JobNotFinishedError(ConflictError):
    code = "job_not_finished"


class JobCancelledError(ConflictError):
    code = "job_cancelled"


class TooLargeError(LowbitError):
    code = "too_large"


class QueueFullError(LowbitError):
    code = "queue_full"


class NotReadyError(LowbitError):
    code = "not_ready"


class DeadlineError(LowbitError):
    code = "deadline_exceeded"


class StalledBodyError(LowbitError):
    code = "body_timeout"


class CallerGoneError(LowbitError):
    """The client disconnected. It is never sent, and appears only in logs and metrics."""

    code = "caller_gone"


class StorageError(LowbitError):
    """The data folder cannot be written, or what is there cannot be read."""

    code = "storage_failed"


class WorkerCrashError(InferenceError):
    """Two workers died while running this request, the second while running it alone."""

    code = "worker_crashed"


class InternalError(LowbitError):
    """A bug in lowbit."""

    code = "internal"
