"""How many CPUs this process may use, which in a container is not how many the host has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> int:
    """The least of the affinity mask and every enclosing cgroup's quota, in whole CPUs and at least one."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min([visible, *map(_folder_quota, _cgroup_folders(root))])))


def _cgroup_folders(root: Path) -> Iterator[Path]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mounts = {""}
        elif "cpu" in controllers.split(","):
            mounts = {controllers, "cpu"}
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
