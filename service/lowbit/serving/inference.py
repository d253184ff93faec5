"""The steps of an inference request, whatever its transport: admit, check, queue and record.

A transport only reads its own wire format between the steps:

    with Inference(model, model.request_timeout_seconds) as inference:
        ticket = inference.admit(declared_bytes)
        ...  # read the request, and call ticket.charge for its bytes
        inference.check(inputs, requested_outputs, parameters)
        ...  # decode the tensors
        outputs = await inference.run(feeds)
        ...  # encode the reply
"""

import asyncio
import math
import time
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from lowbit.bundle.signature import check_names, check_shapes
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.runtime.batching import Tensors
from lowbit.serving.datatypes import DATATYPES
from lowbit.serving.errors import InternalError
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.scheduling.admission import Ticket
from lowbit.serving.scheduling.batcher import Request
from lowbit.serving.scheduling.job_clock import JobClock
from lowbit.serving.telemetry import tracing
from lowbit.serving.telemetry.metrics import SUCCESS
from lowbit.serving.telemetry.stages import spans_of
from lowbit.tasks.inputs import Inputs

if TYPE_CHECKING:
    from lowbit.serving.telemetry.tracer import Tracer


class TensorHeader(Protocol):
    """An input's type and shape, which can be checked before its data is decoded."""

    dtype: np.dtype
    shape: tuple[int, ...]


class Inference:
    """One request to one model version. Leaving its ``with`` block frees its place and records its outcome.

    A job's requests are ``background``: they yield to the others, and stay out of the request metrics.
    """

    def __init__(self, model: ServedModel, timeout_seconds: float, *, background: bool = False) -> None:
        self.model = model
        self.outputs = model.output_names
        self.timeout_seconds = timeout_seconds
        self._background = background
        self._clock: JobClock | None = None
        self._ticket: Ticket | None = None
        self._request: Request | None = None
        self._started = time.monotonic()
        self._requests: list[Request] = []

    def __enter__(self) -> Self:
        try:
            self.model.check_ready()
        except LowbitError as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._ticket is not None:
            self._ticket.close()
        if not self._background:
            failure = error if isinstance(error, LowbitError) else InternalError
            outcome = SUCCESS if error is None else failure.code
            now = time.monotonic()
            self.model.metrics.record_request(outcome, now - self._started)
            if error is None:
                self.model.metrics.stages.add(self._started, self._requests, now)
            if tracing.tracer is not None:
                self._trace_end(tracing.tracer, outcome, now)
        self._requests.clear()  # a failed one's error refers back to this object

    def admit(self, declared_bytes: int = 0) -> Ticket:
        """Takes a place within the model's queue limits, or raises QueueFullError."""
        self._ticket = self.model.admission.admit(declared_bytes)
        return self._ticket

    def check(
        self, inputs: Mapping[str, TensorHeader], outputs: Collection[str], parameters: Mapping[str, Any]
    ) -> None:
        """Checks the request against the model, and adopts the outputs and the timeout that it asks for."""
        model, known = self.model, self.model.output_names
        if inputs.keys() != model.input_dtypes.keys():
            check_names(model.manifest.inputs, inputs)
        shapes = {}
        for name, dtype in model.input_dtypes.items():
            if inputs[name].dtype != dtype:
                raise InvalidInputError(
                    f"Input {name!r} has datatype {DATATYPES[inputs[name].dtype]}, but the model expects"
                    f" {DATATYPES[dtype]}."
                )
            shapes[name] = inputs[name].shape
        if shapes != model.last_accepted_shapes:
            check_shapes(model.manifest.inputs, shapes)
            model.last_accepted_shapes = shapes
        if parameters.get("sequence_id"):
            raise InvalidInputError(
                "lowbit keeps no state between requests; remove the parameter sequence_id."
            )
        for name in outputs:
            if name not in known:
                raise InvalidInputError(f"The model has no output {name!r}; its outputs are {list(known)}.")
        self.outputs = tuple(outputs) or known
        microseconds = parameters.get("timeout", 0)
        if type(microseconds) not in (int, float) or microseconds < 0:
            raise InvalidInputError(
                f"The parameter timeout must be a number of microseconds, not {microseconds!r}."
            )
        longest = self.timeout_seconds
        self.timeout_seconds = float(min(microseconds, longest * 1e6)) / 1e6 or longest

    def run(self, feeds: Tensors) -> asyncio.Future[Tensors]:
        """Queues checked feeds for a worker. Cancelling the future drops the work if it has not begun."""
        model, now = self.model, time.monotonic()
        model.check_ready()
        feeds = {name: feeds[name] for name in model.input_dtypes}  # in one order, for batching
        deadline = now + self.timeout_seconds
        request = Request(feeds, self.outputs, asyncio.Future(), now, deadline, self._background)
        return self._submit(request).reply

    def run_piece(self, piece: Inputs, tokens: int) -> Request:
        """Queues a piece of a task's call, of about ``tokens``. All its pieces have one deadline."""
        model, deadline = self.model, self._started + self.timeout_seconds
        model.check_ready()
        request = Request(
            {}, self.outputs, asyncio.Future(), time.monotonic(), deadline, self._background, piece
        )
        request.group = "pieces" if model.batching else None
        request.rows, request.tokens = len(piece.items), tokens
        return self._submit(request)

    def forget_pieces(self) -> None:
        """For a call that starts again. Its time so far then counts as preprocessing."""
        self._requests.clear()

    def reply_parameters(self) -> dict[str, str]:
        """Once the work is answered: the revision that it used of each of the model's variables."""
        request, self._request = self._request, None  # which frees its feeds
        if request is None:
            return {}
        revisions = self.model.variables.revisions(request.variables or {})
        return {f"variable.{name}": revision for name, revision in revisions.items()}

    def _submit(self, request: Request) -> Request:
        if self.model.variables.specs:
            self._request = request
        if self._background:
            request.deadline = math.inf
            request.clock = self._clock = self._clock or JobClock(self.timeout_seconds)
        else:
            self._requests.append(request)
        if (tracer := tracing.tracer) is not None:
            request.reply.add_done_callback(lambda _: tracer.add_stages(spans_of(request, time.monotonic())))
        self.model.dispatcher.submit(request)
        return request

    def _trace_end(self, tracer: "Tracer", outcome: str, now: float) -> None:
        tracer.annotate(model=self.model.name, version=self.model.version, outcome=outcome)
        stages = [("preprocess", self._started, self._requests[0].queued_at if self._requests else now)]
        if outcome == SUCCESS and self._requests:
            stages.append(("postprocess", max(request.ended_at for request in self._requests), now))
        tracer.add_stages(stages)
