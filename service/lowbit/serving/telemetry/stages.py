"""The stages of an inference request, which together take all its time. Statistics and traces show them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol


class Timed(Protocol):
    """A request in a model's queue. Its times are by ``time.monotonic``, and 0 until they are known."""

    queued_at: float
    started_at: float
    preprocess_seconds: float
    ended_at: float


@dataclass(slots=True)
class StageTotals:
    """The seconds that a model version's successful requests have spent in each stage."""

    preprocess: float = 0.0
    """Reading, checking and decoding the request, and tokenizing or decoding images in the worker."""
    queue: float = 0.0
    run: float = 0.0
    """The run of the batch that held the request."""
    postprocess: float = 0.0
    """Moving tensors to and from the worker, and encoding the reply."""

    def add(self, began: float, pieces: Sequence[Timed], ended: float) -> None:
        """A request in several pieces runs from the start of the first until the last one ends."""
        if not pieces:
            self.preprocess += ended - began
            return
        first = pieces[0]
        run_ended = first.ended_at if len(pieces) == 1 else max(piece.ended_at for piece in pieces)
        self.preprocess += first.queued_at - began + first.preprocess_seconds
        self.queue += first.started_at - first.queued_at
        self.run += run_ended - first.started_at - first.preprocess_seconds
        self.postprocess += ended - run_ended


def spans_of(request: Timed, now: float) -> Iterator[tuple[str, float, float]]:
    """The name, start and end of each stage that a request has reached in the queue and the worker."""
    yield "queue", request.queued_at, request.started_at or now
    if request.started_at:
        run_began = request.started_at + request.preprocess_seconds
        if request.preprocess_seconds:
            yield "preprocess in worker", request.started_at, run_began
        yield "run", run_began, request.ended_at or now
