"""Admission control: limits a model's requests in progress, from their first byte until their reply."""

from lowbit.serving.errors import QueueFullError


class Admission:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.max_requests = max_requests
        self.max_bytes = max_bytes
        self.requests = 0
        self.held_bytes = 0

    def admit(self, expected_bytes: int = 0) -> "Ticket":
        """Takes a place. Bytes count only as they arrive, so a stalled client cannot reserve the queue."""
        if self.requests >= self.max_requests:
            raise QueueFullError(
                f"The model already has {self.requests} requests in progress; retry shortly, or raise"
                " --max-queue-requests."
            )
        self.check_room(self.held_bytes, expected_bytes)
        self.requests += 1
        return Ticket(self)

    def check_room(self, others_bytes: int, own_bytes: int) -> None:
        # A request on its own always fits: retrying it could never help.
        if others_bytes and others_bytes + own_bytes > self.max_bytes:
            raise QueueFullError(
                f"The model already has {others_bytes} bytes of requests in progress; retry shortly, or raise"
                " --max-queue-bytes."
            )


class Ticket:
    """One admitted request, until it is closed. A version that is being unloaded waits for its tickets."""

    __slots__ = ("_admission", "_held_bytes")

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._held_bytes = 0

    def charge(self, size_bytes: int) -> None:
        admission = self._admission
        admission.check_room(admission.held_bytes - self._held_bytes, self._held_bytes + size_bytes)
        admission.held_bytes += size_bytes
        self._held_bytes += size_bytes

    def close(self) -> None:
        self._admission.requests -= 1
        self._admission.held_bytes -= self._held_bytes
