import os

import pytest

from lowbit.runtime.quota import cpu_quota, memory_quota
from support.files import write_files


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/docker/1f",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_cpu_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    write_files(tmp_path, {"proc/self/cgroup": f"5:memory:/other\n{membership}\n"})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, (8192, 6144)),
        (
            "0::/pod/app",
            {
                "pod/memory.max": "2000",
                "pod/memory.current": "1500",
                "pod/memory.stat": "anon 900\nfile 600\nactive_file 100\ninactive_file 300\nshmem 200\n",
                "pod/app/memory.max": "max",
            },
            (2000, 900),
        ),
        (
            "4:memory:/docker/1f",
            {
                "memory/memory.limit_in_bytes": "4000\n",
                "memory/memory.usage_in_bytes": "1000\n",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
            },
            (4000, 3050),
        ),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, (8192, 6144)),
    ],
)
def test_memory_quota(tmp_path, membership, files, expected):
    meminfo = "MemTotal:       8 kB\nMemFree:        1 kB\nMemAvailable:   6 kB\n"
    write_files(tmp_path, {"proc/self/cgroup": f"{membership}\n", "proc/meminfo": meminfo})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert memory_quota(tmp_path) == expected
