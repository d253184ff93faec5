"""Turns an error into a gRPC status."""

from grpc import StatusCode

from lowbit.api.access import ForbiddenError, UnauthorizedError
from lowbit.api.protocol.request_log import describe
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving import errors

SERVER_FAULTS = (StatusCode.INTERNAL, StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED)
"""The statuses that stand for HTTP's 5xx."""

_MAX_DETAILS_BYTES = 2048  # escaping may triple it, and clients refuse trailers over 8 KiB
_STATUSES: dict[type, StatusCode] = {
    InvalidInputError: StatusCode.INVALID_ARGUMENT,
    UnauthorizedError: StatusCode.UNAUTHENTICATED,
    ForbiddenError: StatusCode.PERMISSION_DENIED,
    errors.NotFoundError: StatusCode.NOT_FOUND,
    errors.ConflictError: StatusCode.FAILED_PRECONDITION,
    errors.TooLargeError: StatusCode.RESOURCE_EXHAUSTED,
    errors.QueueFullError: StatusCode.RESOURCE_EXHAUSTED,
    errors.CallerGoneError: StatusCode.CANCELLED,
    errors.NotReadyError: StatusCode.UNAVAILABLE,
    errors.DeadlineError: StatusCode.DEADLINE_EXCEEDED,
    errors.StalledBodyError: StatusCode.DEADLINE_EXCEEDED,
}


def status_of(error: LowbitError) -> StatusCode:
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), StatusCode.INTERNAL)


def details_of(error: LowbitError) -> str:
    return describe(error).encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore")
