"""The benchmark's figures, stored in one file for each kind of CPU."""

import platform
import re
from pathlib import Path

import msgspec

from lowbit.kernels.library import active_isa
from lowbit.runtime.cpu import cpu_facts, cpu_name

FOLDER = Path(__file__).with_name("measured")


class Row(msgspec.Struct):
    engine: str
    speedups: dict[str, float]
    """Over ONNX Runtime fp32, by workload."""
    milliseconds: dict[str, float]
    score: str
    relative_error: float
    file_bytes: int

    @property
    def is_lowbit(self) -> bool:
        return self.engine.startswith("lowbit")


class Run(msgspec.Struct):
    """One model's figures from one run. The first row is the baseline."""

    title: str
    score_heading: str
    method: str
    rows: list[Row]

    @property
    def workloads(self) -> list[str]:
        return sorted(self.rows[0].speedups, key=lambda name: int(name.split()[0]))

    def best_peer(self, workload: str) -> Row:
        return max((row for row in self.rows if not row.is_lowbit), key=lambda row: row.speedups[workload])


class Machine(msgspec.Struct):
    name: str
    runs: dict[str, Run] = {}


def cpu_kind() -> str:
    """Such as `genuineintel-6-106-avx512`. Virtual machines give one name to several generations."""
    facts = cpu_facts()
    fields = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    parts = [facts[field] for field in fields if field in facts] or [platform.machine()]
    return re.sub(r"\W+", "-", " ".join([*parts, active_isa()]).lower())


def read_all(folder: Path = FOLDER) -> dict[str, Machine]:
    paths = sorted(folder.glob("*.json"))
    return {path.stem: msgspec.json.decode(path.read_bytes(), type=Machine) for path in paths}


def store(case: str, run: Run, name: str | None, folder: Path = FOLDER) -> None:
    """Replaces this model's figures for this kind of CPU, and no others."""
    machine = read_all(folder).get(cpu_kind()) or Machine(f"{cpu_name()}, {active_isa()} kernels")
    machine.name, machine.runs[case] = name or machine.name, run
    folder.mkdir(exist_ok=True)
    (folder / f"{cpu_kind()}.json").write_bytes(msgspec.json.format(msgspec.json.encode(machine)) + b"\n")
