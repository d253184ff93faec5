"""Names the CPU, for figures that depend on it."""

import platform
from contextlib import suppress
from pathlib import Path


def cpu_facts() -> dict[str, str]:
    """The fields of /proc/cpuinfo. Empty where there is none."""
    with suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        return {key.strip(): " ".join(value.split()) for key, _, value in lines}
    return {}


def cpu_name() -> str:
    return cpu_facts().get("model name") or platform.machine()
