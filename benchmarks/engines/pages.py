"""Puts the stored figures into docs/benchmarks.md and the README, as tables and charts."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks import tables
from benchmarks.engines.cases import CASES
from benchmarks.engines.chart import speed_against_accuracy
from benchmarks.engines.results import Machine, Row, Run


def describe(run: Run) -> str:
    def cells(row: Row) -> dict[str, str]:
        return {
            "Engine": row.engine,
            **{each: f"{row.speedups[each]:.2f} ({row.milliseconds[each]:.1f} ms)" for each in run.workloads},
            run.score_heading: row.score,
            "Relative error": f"{row.relative_error:.4f}",
            "File": f"{row.file_bytes / 1e6:.1f} MB ({row.file_bytes / run.rows[0].file_bytes:.1%})",
        }

    return f"#### {run.title}\n\n{tables.table([cells(row) for row in run.rows])}\n\n{run.method}"


def summary(runs: list[Run]) -> str:
    """A line for each model and workload, with the fastest peer beside lowbit."""

    def cells(run: Run, workload: str) -> dict[str, str]:
        best = run.best_peer(workload)
        ours = {row.engine.split()[-1]: row for row in run.rows if row.is_lowbit}
        return {
            "Model": f"{run.title}, {workload}",
            **{name: f"{row.speedups[workload]:.2f} ({row.score})" for name, row in ours.items()},
            "Fastest peer": f"{best.speedups[workload]:.2f} ({best.score}), {best.engine}",
        }

    return tables.table([cells(run, workload) for run in runs for workload in run.workloads])


def write_pages(machines: Mapping[str, Machine], page: Path = tables.PAGE) -> None:
    details, summaries = [], []
    for kind, machine in machines.items():
        runs = [machine.runs[case] for case in CASES if case in machine.runs]
        chart, title = f"benchmarks-{kind}.svg", f"Speed against accuracy on one thread: {machine.name}"
        page.with_name(chart).write_text(speed_against_accuracy(title, runs), encoding="utf-8")
        details += [f"### {machine.name}", f"![{title}]({chart})", *map(describe, runs)]
        summaries += [f"**{machine.name}** ([chart]({page.parent.name}/{chart}))", summary(runs)]
    tables.write_section("engines", "\n\n".join(details), page)
    tables.write_section("engines", "\n\n".join(summaries), page.parent.with_name("README.md"))
