"""The ways in which serving a request can fail."""

from lowbit.errors import InferenceError, LowbitError


class NotFoundError(LowbitError):
    code = "not_found"


class TooLargeError(LowbitError):
    code = "too_large"


class QueueFullError(LowbitError):
    code = "queue_full"


class NotReadyError(LowbitError):
    code = "not_ready"


class DeadlineError(LowbitError):
    code = "deadline_exceeded"


class StorageError(LowbitError):
    """The data folder cannot be written."""

    code = "storage_failed"


class WorkerCrashError(InferenceError):
    """Two workers died while running this request, the second with nothing else to blame."""

    code = "worker_crashed"


class InternalError(LowbitError):
    """A bug in lowbit."""

    code = "internal"
