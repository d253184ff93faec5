"""The batcher: chooses what a free worker runs next from whatever is waiting. It has no timer and no I/O."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile

from lowbit.runtime.batching import Batching, Tensors
from lowbit.serving.scheduling.job_clock import JobClock
from lowbit.tasks.inputs import Inputs

BACKGROUND_TURN_EVERY = 8
"""While both kinds wait, one step in this many goes to background requests."""

OVERTAKES_FOR_A_LATE_ANSWER = 31
"""After an answer that came too late, this many of the newest requests go first; so 1 run in 32 is wasted."""

OVERTAKING_SHARE_OF_A_WAIT = 1 / 8
"""A step of those requests lasts at most this share of the late one's wait, so that its last is in time."""


@dataclass(slots=True, eq=False)
class Request:
    feeds: Tensors
    outputs: tuple[str, ...]
    reply: asyncio.Future[Tensors]
    """Done early when the caller has left or the deadline has passed."""
    queued_at: float
    deadline: float
    background: bool = False
    piece: Inputs | None = None
    """Raw inputs, in place of feeds. Their request arrives with its group, rows and tokens."""
    clock: JobClock | None = None
    """Shared by a job's requests, which have no deadline until it is up."""
    group: Hashable | None = None
    """Requests of one group can share a batch; None runs alone."""
    rows: int = 1
    tokens: int = 0
    deaths: int = 0
    overtook: bool = False
    overtakes_before: int = 0
    """How many requests had overtaken others when this one arrived."""
    started_at: float = 0.0
    """When a worker began its batch, which spent ``preprocess_seconds`` on raw inputs; or 0."""
    preprocess_seconds: float = 0.0
    ended_at: float = 0.0
    variables: Mapping[str, str] | None = None
    """The files of the written variables that its answer was computed with."""


class _Queue:
    """Requests in order of arrival, also indexed by group so that finding a batch needs no scan."""

    def __init__(self) -> None:
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self._groups: dict[Hashable, OrderedDict[Request, None]] = {}

    def add(self, request: Request) -> None:
        self.waiting[request] = None
        if request.group is not None:
            if request.group not in self._groups:
                self._groups[request.group] = OrderedDict()
            self._groups[request.group][request] = None

    def move_to_front(self, request: Request) -> None:
        self.waiting.move_to_end(request, last=False)
        if request.group is not None:
            self._groups[request.group].move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        del self.waiting[request]
        if request.group is not None:
            peers = self._groups[request.group]
            del peers[request]
            if not peers:
                del self._groups[request.group]

    def take_batch(self, max_rows: int, max_tokens: int, max_requests: int, newest: bool) -> list[Request]:
        """Removes the oldest or newest request and those that can join it, and drops abandoned ones."""
        first = next(reversed(self.waiting) if newest else iter(self.waiting))
        peers = {first: None} if first.group is None else self._groups[first.group]
        taken: list[Request] = []
        rows = tokens = 0
        for request in reversed(peers) if newest else peers:
            rows += request.rows
            tokens += request.tokens
            if taken and (rows > max_rows or tokens > max_tokens or len(taken) == max_requests):
                break
            taken.append(request)
        for request in taken:
            self.remove(request)
            request.overtook = newest
        return [request for request in taken if not request.reply.done()]


class Batcher:
    """One model's queue. Without a batching strategy, every request runs alone."""

    def __init__(
        self, batching: Batching | None, max_batch_rows: int, batches_per_step: int, max_overtakes: int = 256
    ) -> None:
        """Under overload, at most ``max_overtakes`` newer requests are moved ahead of any one request."""
        self._max_overtakes = max_overtakes
        self._batching = batching
        self._max_batch_tokens = batching.max_tokens if batching else 0
        self._max_batch_rows = max_batch_rows
        self._batches_per_step = batches_per_step
        self._retries = _Queue()
        self._foreground = _Queue()
        self._background = _Queue()
        self._background_passed_over = 0
        self._overtakes_due = 0
        self._overtakes_done = 0
        self._overtaking_batches = 1

    def __len__(self) -> int:
        return len(self._retries.waiting) + len(self._foreground.waiting) + len(self._background.waiting)

    def __iter__(self) -> Iterator[Request]:
        for queue in (self._retries, self._foreground, self._background):
            yield from queue.waiting

    def stop_batching(self) -> None:
        self._batching = None

    def add(self, request: Request) -> None:
        if (
            self._batching
            and request.piece is None
            and (key := self._batching.key(request.feeds)) is not None
        ):
            request.group = (request.outputs, key)
            request.rows, request.tokens = self._batching.cost(request.feeds)
        request.overtakes_before = self._overtakes_done
        (self._background if request.background else self._foreground).add(request)
        if request.clock and request.clock.seconds:
            # A job that has begun ends first. If all took turns, all would hold their outputs at once.
            self._background.move_to_front(request)

    def retry(self, request: Request) -> None:
        """Requeues a request whose worker died or stalled, to run first and alone, away from the cause."""
        request.group = None
        self._retries.add(request)

    def note_late_answer(self, request: Request, runs_waited: float) -> None:
        """Notes a request whose caller had gone, after a wait of ``runs_waited`` times its run.

        Under overload the next oldest would also be late, and nobody would ever be answered. So some of the
        newest, which still have time, go first.
        """
        if not request.background and not request.overtook and self._foreground.waiting:
            self._overtakes_due += OVERTAKES_FOR_A_LATE_ANSWER
            fitting = min(runs_waited * OVERTAKING_SHARE_OF_A_WAIT, self._batches_per_step)
            self._overtaking_batches = max(1, int(fitting))

    def drop_finished(self) -> None:
        for queue in (self._retries, self._foreground, self._background):
            for request in [request for request in queue.waiting if request.reply.done()]:
                queue.remove(request)

    def take_step(self, max_requests: int, background: bool = True) -> list[list[Request]]:
        """Removes a step: the batches for one message to a worker. Empty only when nothing can run.

        Without ``background``, those requests stay in the queue.
        """
        step: list[list[Request]] = []
        while not step and (queue := self._choose_queue(background)).waiting:
            newest, room = False, max_requests
            if queue is self._foreground and self._overtakes_due > 0:
                newest, room = self._plan_overtaking(max_requests)
            max_batches = self._overtaking_batches if newest else self._batches_per_step
            if queue is not self._foreground:
                max_batches = 1  # the most that a foreground request waits behind on a worker
            while queue.waiting and len(step) < max_batches and room > 0:
                if batch := queue.take_batch(self._max_batch_rows, self._max_batch_tokens, room, newest):
                    step.append(batch)
                    room -= len(batch)
            if newest:
                taken = sum(map(len, step))
                self._overtakes_done += taken
                self._overtakes_due = max(0, self._overtakes_due - taken) if queue.waiting else 0
        return step

    def _plan_overtaking(self, max_requests: int) -> tuple[bool, int]:
        """Whether the newest go next, and how many requests. Any that are overtaken to the limit go first."""
        waiting, limit = self._foreground.waiting, self._overtakes_done - self._max_overtakes
        if (room := next(iter(waiting)).overtakes_before - limit) > 0:
            return True, min(room, max_requests)
        overdue = takewhile(lambda request: request.overtakes_before <= limit, islice(waiting, max_requests))
        return False, len(list(overdue))

    def _choose_queue(self, background: bool) -> _Queue:
        if self._retries.waiting:
            return self._retries
        if not (background and self._background.waiting):
            return self._foreground
        self._background_passed_over += 1
        if self._foreground.waiting and self._background_passed_over < BACKGROUND_TURN_EVERY:
            return self._foreground
        self._background_passed_over = 0
        return self._background
