"""``lowbit bench``."""


def bench() -> None:
    """Measure latency and throughput."""
