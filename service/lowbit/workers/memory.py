"""Bounds a child process's private, writable memory, which does not include the shared, mapped weights.

Past the bound an allocation fails, and so does the one piece of work that asked for it. Only Linux has it.
"""

import contextlib
import ctypes
import mmap
import resource
from pathlib import Path

from lowbit.runtime.quota import memory_quota

_STATM = Path("/proc/self/statm")
_DATA_PAGES = 5  # its field


def largest_share_bytes() -> int:
    """The default bound for one compile or one run: half of all memory, and two thirds of what is free."""
    memory = memory_quota()
    return min(memory.total_bytes // 2, memory.free_bytes * 2 // 3)


class MemoryLimit:
    def __init__(self, max_bytes: int | None) -> None:
        """``max_bytes`` bounds the whole process, whatever is allowed later."""
        with contextlib.suppress(OSError):  # should memory run out, Linux is to kill us and not the server
            Path("/proc/self/oom_score_adj").write_text("1000")
        inherited, self._hard = resource.getrlimit(resource.RLIMIT_DATA)
        bounds = [each for each in (inherited, max_bytes) if each not in (None, resource.RLIM_INFINITY)]
        self._ceiling: int = min(filter(None, bounds), default=0)
        self.held_bytes = 0
        """At the last ``measure``; 0 where that cannot be told."""
        self.measure()
        self.lift()

    def measure(self) -> int:
        with contextlib.suppress(OSError):
            self.held_bytes = int(_STATM.read_bytes().split()[_DATA_PAGES]) * mmap.PAGESIZE
        return self.held_bytes

    def allow(self, more_bytes: int) -> None:
        """Lets the process grow by this much from its measured size, and no further until ``lift``."""
        limit = self.held_bytes + more_bytes
        if self.held_bytes and not 0 < self._ceiling <= limit:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, self._hard))

    def lift(self) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (self._ceiling or resource.RLIM_INFINITY, self._hard))


def trim_heap() -> None:
    """Returns freed memory to the system, where the C library keeps it otherwise."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
