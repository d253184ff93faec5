"""Calling models, at once or as jobs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from lowbit_client.convert import convert
from lowbit_client.errors import InvalidInputError
from lowbit_client.jobs import Handle, JobOperation, idempotency_header, job_path
from lowbit_client.operation import Operation, Steps
from lowbit_client.replies import Array, JobState, JobStatus, TensorMetadata, Tensors
from lowbit_client.routes.base import Routes, Version, model_path
from lowbit_client.session import Call, deadline_in

T = TypeVar("T")
Feeds = Mapping[str, ArrayLike]

_PAGE_JOBS = 1000


class Calling(Routes):
    @Operation
    def infer(
        self,
        model: str,
        feeds: Feeds,
        *,
        version: Version = None,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> Steps[Tensors]:
        """Runs the model, and returns all of its outputs or the named ones.

        ``timeout`` is in seconds, for the whole call with its retries. The server drops the work then too.
        """
        path, deadline = model_path(model, version), deadline_in(timeout)
        options = {"timeout": max(1, round(timeout * 1e6))} if timeout and math.isfinite(timeout) else {}

        def send(arrays: Mapping[str, Array]) -> Steps[Tensors]:
            call = self._tensor_call("POST", f"{path}/infer", arrays, options, outputs=_requested(outputs))
            call.deadline = deadline
            return self._fetch_tensors(call)

        return self._with_converted(path, feeds, send, deadline)

    @JobOperation
    def submit(
        self,
        model: str,
        feeds: Feeds,
        *,
        version: Version = None,
        outputs: Sequence[str] | None = None,
        idempotency_key: str | None = None,
    ) -> Steps[Handle[Tensors]]:
        """Returns once the job is on the server's disk.

        Retries never duplicate it. Give an ``idempotency_key`` to extend that to your own repeats.
        """
        path, key = model_path(model, version), idempotency_header(idempotency_key)

        def send(arrays: Mapping[str, Array]) -> Steps[Handle[Tensors]]:
            call = self._tensor_call("POST", f"{path}/jobs", arrays, {}, outputs=_requested(outputs))
            call.headers = {**call.headers, **key}
            return self._start_job(call)

        return self._with_converted(path, feeds, send, math.inf)

    @JobOperation
    def job(self, job_id: str) -> Steps[Handle[Any]]:
        """A handle on a job that was made earlier."""
        return self._start_job(Call("GET", job_path(job_id)))

    @Operation
    def jobs(
        self, model: str | None = None, *, state: JobState | None = None, limit: int | None = None
    ) -> Steps[list[JobStatus]]:
        """The newest ``limit`` jobs, or all, newest first. Needs the admin key."""
        found: list[JobStatus] = []
        after = None
        while limit is None or len(found) < limit:
            count = _PAGE_JOBS if limit is None else min(_PAGE_JOBS, limit - len(found))
            page = yield from self._get(
                "/v2/jobs", "jobs", model=model, state=state, limit=count, after=after
            )
            found += page["jobs"]
            if (after := page["next"]) is None:
                break
        return found

    def _with_converted(
        self, path: str, feeds: Feeds, send: Callable[[Mapping[str, Array]], Steps[T]], deadline: float
    ) -> Steps[T]:
        """The model's inputs are asked for once, and again after a refusal, in case its version changed."""
        if not isinstance(feeds, Mapping):
            raise InvalidInputError(
                f"feeds is a {type(feeds).__name__}; pass a dict of arrays by input name."
            )
        remembered, refusal = self._inputs_by_path.get(path), None
        if remembered is not None:
            try:
                return (yield from send(_convert_feeds(feeds, remembered)))
            except InvalidInputError as error:
                if error.code != InvalidInputError.code:
                    raise
                refusal = error
        metadata = yield from self._session.json(Call("GET", path, deadline=deadline), having="inputs")
        inputs = self._inputs_by_path[path] = metadata["inputs"]
        if refusal is not None and inputs == remembered:
            raise refusal
        return (yield from send(_convert_feeds(feeds, inputs)))


def _convert_feeds(feeds: Feeds, inputs: list[TensorMetadata]) -> dict[str, Array]:
    datatypes = {spec["name"]: spec["datatype"] for spec in inputs}
    for name in feeds:
        if name not in datatypes:
            raise InvalidInputError(f"The model has no input {name!r}; its inputs are {list(datatypes)}.")
    return {name: convert(name, value, datatypes[name]) for name, value in feeds.items()}


def _requested(outputs: Sequence[str] | None) -> list[dict[str, str]]:
    return [{"name": name} for name in ([outputs] if isinstance(outputs, str) else outputs or ())]
