"""How many CPUs and how much memory this process may use, which in a container is not what the host has."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_MEMORY_FILES = (  # the limit, the use, and the entries of memory.stat for cached files, in cgroup v2 and v1
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int
    """Includes cached files, which the kernel can drop."""


def cpu_quota(root: Path = Path("/")) -> int:
    """The least of the affinity mask and every enclosing cgroup's quota, in whole CPUs and at least one."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min([visible, *map(_folder_quota, _cgroup_folders(root, "cpu"))])))


def memory_quota(root: Path = Path("/")) -> Memory:
    """The least of the machine's memory and every enclosing cgroup's."""
    try:
        machine = _counters(root / "proc/meminfo")
        total, free = machine["MemTotal"] << 10, machine["MemAvailable"] << 10
    except (OSError, KeyError):  # not Linux
        total = free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    machine_bytes = total
    for folder in _cgroup_folders(root, "memory"):
        for limit_file, use_file, cached in _MEMORY_FILES:
            try:
                if (limit := int((folder / limit_file).read_text())) < machine_bytes:
                    total = min(total, limit)
                    stat, used = _counters(folder / "memory.stat"), int((folder / use_file).read_text())
                    free = min(free, limit - used + sum(stat.get(name, 0) for name in cached))
            except (OSError, ValueError):  # no such controller here, or the limit is "max"
                continue
    return Memory(total, max(0, min(free, total)))


def _counters(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"(?m)^(\w+):? +(\d+)", path.read_text())}


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mounts = {""}
        elif controller in controllers.split(","):
            mounts = {controllers, controller}
        else:
            continue
        # A container often sees its own group at the top of the mount, under the host's name for it.
        group = PurePosixPath(path.lstrip("/"))
        for mount in mounts:
            yield from (root / "sys/fs/cgroup" / mount / level for level in (group, *group.parents))


def _folder_quota(folder: Path) -> float:
    try:
        if (folder / "cpu.max").exists():
            quota_us, period_us = (folder / "cpu.max").read_text().split()
        else:
            quota_us = (folder / "cpu.cfs_quota_us").read_text()
            period_us = (folder / "cpu.cfs_period_us").read_text()
        return int(quota_us) / int(period_us) if int(quota_us) > 0 else math.inf
    except (OSError, ValueError):  # no such controller here, or the quota is "max"
        return math.inf
