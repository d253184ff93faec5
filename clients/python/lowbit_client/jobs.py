"""Handles on jobs. A job lives on the server: dropping its handle neither cancels nor loses it."""

import math
import re
import time
import uuid
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeVar, cast, overload

import httpx2

from lowbit_client.codec import decode_reply
from lowbit_client.errors import DeadlineError, InvalidInputError, make_error
from lowbit_client.operation import Awaiting, Blocking, Operation, P, Sleep, Steps, Twins
from lowbit_client.replies import JobStatus
from lowbit_client.session import Call, Session, deadline_in, read_json, segment
from lowbit_client.task_codec import read_answer

Result = TypeVar("Result")

_UNFINISHED = ("queued", "running")
_POLL_SECONDS = 25.0  # under the idle timeout of common proxies
_EARLY_REPLY_PAUSE_SECONDS = 0.05
_FETCH_SECONDS = 10.0  # for a result that is ready, however little of the timeout is left


class Handle(Generic[Result]):
    def __init__(self, http: Any, session: Session, status: JobStatus) -> None:
        self._http, self._session, self._status = http, session, status
        self.id = status["id"]
        """``client.job(id)`` gives another handle on the job, in any process."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} on {self._status['model_name']!r}>"

    @Operation
    def status(self, wait: float = 0.0) -> Steps[JobStatus]:
        """The job as it is once it has finished, or after ``wait`` seconds."""
        return self._wait(deadline_in(wait), math.inf)

    @Operation
    def result(self, timeout: float | None = None) -> Steps[Result]:
        """Waits for the job, and returns its result or raises its error.

        After ``timeout`` seconds this raises ``DeadlineError``, and the job goes on.
        """
        deadline = deadline_in(timeout)
        status = self._status
        if status["state"] in _UNFINISHED:
            status = yield from self._wait(deadline, deadline)
        if status["state"] in _UNFINISHED:
            raise DeadlineError(
                f"Job {self.id} is still {status['state']} after {timeout:g} s; wait again or cancel it."
            )
        if status["state"] == "failed" and (failure := status["error"]):
            raise make_error(failure["error"], failure["status"], failure["code"])
        deadline = max(deadline, time.monotonic() + _FETCH_SECONDS)
        response = yield from self._session.send(
            Call("GET", f"{job_path(self.id)}/result", deadline=deadline)
        )
        if status["kind"] == "infer":
            return cast(Result, decode_reply(response.content, response.headers))
        is_compile = status["kind"] == "compile"
        return cast(Result, read_json(response) if is_compile else read_answer(status["kind"], response))

    @Operation
    def cancel(self) -> Steps[JobStatus]:
        """A job that has already finished is left as it is."""
        return self._refresh(Call("DELETE", job_path(self.id)))

    @Operation
    def delete_result(self) -> Steps[JobStatus]:
        """Frees a finished job's result on the server, which otherwise keeps it until the job expires."""
        return self._refresh(Call("DELETE", f"{job_path(self.id)}/result"))

    def _refresh(self, call: Call) -> Steps[JobStatus]:
        status: JobStatus = yield from self._session.json(call, having="state")
        self._status = status
        return status

    def _wait(self, until: float, deadline: float) -> Steps[JobStatus]:
        while True:
            asked_at = time.monotonic()
            seconds = round(min(max(until - asked_at, 0), _POLL_SECONDS), 3)
            call = Call("GET", job_path(self.id), {"wait": seconds}, deadline=deadline, extra_seconds=seconds)
            status = yield from self._refresh(call)
            if status["state"] not in _UNFINISHED or time.monotonic() >= until:
                return status
            if time.monotonic() - asked_at < _EARLY_REPLY_PAUSE_SECONDS:  # as from a server that is draining
                yield Sleep(_EARLY_REPLY_PAUSE_SECONDS)


class Job(Handle[Result], Blocking):
    """A job of a ``Client``."""

    _http: httpx2.Client


class AsyncJob(Handle[Result], Awaiting):
    """A job of an ``AsyncClient``; await its methods."""

    _http: httpx2.AsyncClient


class JobOperation(Twins[P, Handle[Result]]):
    """An ``Operation`` that returns a handle, which waits in the same way as its client."""

    @overload
    def __get__(self, owner: None, kind: type) -> Self: ...
    @overload
    def __get__(self, owner: Blocking, kind: type) -> Callable[P, Job[Result]]: ...
    @overload
    def __get__(self, owner: Awaiting, kind: type) -> Callable[P, Coroutine[Any, Any, AsyncJob[Result]]]: ...
    def __get__(self, owner: object, kind: type) -> object:
        return self._bind(owner, kind)


def job_path(job_id: str) -> str:
    return f"/v2/jobs/{segment(job_id)}"


def idempotency_header(key: str | None) -> dict[str, str]:
    """Made once for all of a call's attempts, so that a retry finds the job that an earlier one made."""
    if key is not None and not re.fullmatch(r"[!-~]([ -~]{0,198}[!-~])?", key):
        raise InvalidInputError("idempotency_key must be 1 to 200 printable ASCII characters.")
    return {"Idempotency-Key": key or uuid.uuid4().hex}
